"""Setting the alias `candidate` asks for a promotion. It is polled, as webhooks need a server."""

from collections.abc import Callable

from trainrelay.store.mlflow.registered_model import RegisteredModel

CANDIDATE = "candidate"

_SEEN_TAG = "trainrelay.candidate"


def poll_candidate(model: RegisteredModel, ask: Callable[[int], object]) -> None:
    """Call `ask` with the candidate, once for each time that the alias is seen to have moved."""
    aliases, tags = model.aliases_and_tags()
    version = aliases.get(CANDIDATE)
    if tags.get(_SEEN_TAG, "none") != (seen := str(version or "none")):
        # In this order, a kill in between asks twice and never loses the request.
        if version is not None:
            ask(version)
        model.set_model_tag(_SEEN_TAG, seen)
