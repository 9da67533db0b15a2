"""Keeps `prune` from a version that is about to be used. See checkpoint/protocol/freeing.py."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from trainrelay.checkpoint.protocol import freeing
from trainrelay.store.mlflow.client import ignore_codes
from trainrelay.store.mlflow.registered_model import RegisteredModel
from trainrelay.store.mlflow.runs import MlflowStore

_MOVING = "trainrelay.moving."


def keep_from_prune(model: RegisteredModel, version: int) -> None:
    """Call this once `prune` can see the use. It raises if `prune` was first."""
    found, store = model.version(version), MlflowStore(model.connection)
    subject = freeing.version_subject(version, found.creation_timestamp)
    for info in store.search(found.run_id) if found.run_id else ():
        # One that got an alias by hand after a `prune` was killed stays whole.
        if subject in freeing.veto(store.run(info), subject) and not found.aliases:
            raise freeing.Freed(
                f"version {version} of {model.name} is being freed by `prune` or `retention`"
            )


@contextmanager
def moving_to(model: RegisteredModel, version: int, alias: str, number: int) -> Iterator[None]:
    """Keep a version while the alias's move `number` is entered, which then keeps it in turn.

    The tag that a kill leaves behind means nothing once any move has that number.
    """
    model.set_tag(version, key := f"{_MOVING}{alias}.{number}", "true")
    keep_from_prune(model, version)
    yield
    absent = ignore_codes("RESOURCE_DOES_NOT_EXIST")
    with model.connection.to("remove a version's tag") as client, absent:
        client.delete_model_version_tag(model.name, str(version), key)


def announced_moves(tags: Mapping[str, str]) -> dict[str, int]:
    """By alias, the number of the latest move that `moving_to` has put in a version's tags."""
    moves = [key.removeprefix(_MOVING).rpartition(".") for key in tags if key.startswith(_MOVING)]
    return dict(sorted((alias, int(number)) for alias, _, number in moves))
