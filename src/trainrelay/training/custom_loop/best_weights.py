"""The weights in a function's best checkpoints, which compete with those that it returns."""

import logging
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from torch import nn

from trainrelay.checkpoint.format.manifest import Checkpoint, CheckpointInfo, finite
from trainrelay.checkpoint.protocol import policy
from trainrelay.checkpoint.protocol.attempt import Attempt
from trainrelay.checkpoint.protocol.history import read_manifest
from trainrelay.checkpoint.restore import load_state, read_weights
from trainrelay.errors import Damaged, StateError
from trainrelay.evaluation.evaluator import Evaluator
from trainrelay.store.base import Files
from trainrelay.training.custom_loop.handle import MODEL

log = logging.getLogger(__name__)

# The function's own measure of a model may differ from trainrelay's by this share.
_AGREEMENT = 0.02


class SavedWeights(NamedTuple):
    step: int
    weights: Any
    metrics: dict[str, float]


def find_better_weights(
    attempt: Attempt,
    returned: CheckpointInfo,
    model: nn.Module,
    evaluator: Evaluator,
    returned_own: bool,
) -> SavedWeights | None:
    """The saved weights that beat `returned` by the most. Each is loaded into `model` in turn.

    The function's figures only say which checkpoints to look at. `returned_own` is whether it
    returned `run.model`, which shows that it trained that one.
    """
    leader, winner = returned, None
    own = [each for each in attempt.candidates if each.stage == returned.stage]
    for checkpoint in policy.top(own, attempt.keep):
        for weights, is_trained in _weights_in(attempt.run.files, checkpoint, model, returned_own):
            try:
                load_state({"model": model}, {"model": weights}, checkpoint.step)
            except StateError:
                continue
            metrics = evaluator.evaluate(model)
            found = replace(returned, metrics=finite(metrics))
            if found.score is None or (leader.score is not None and found.score <= leader.score):
                continue
            # Another module that fits may be a teacher, unless it scores what was reported.
            if is_trained or math.isclose(found.score, checkpoint.score or 0, rel_tol=_AGREEMENT):
                leader, winner = found, SavedWeights(checkpoint.step, weights, metrics)
    return winner


def _weights_in(
    files: Files, checkpoint: Checkpoint, model: nn.Module, returned_own: bool
) -> Iterator[tuple[Any, bool]]:
    """Each state that has the keys of `model`, and whether it is surely the one that trained."""
    keys = list(model.state_dict())
    try:
        manifest = read_manifest(files, checkpoint.position)
        for name, tagged in manifest["state"].items():
            if isinstance(tagged, dict) and "$module" in tagged:
                is_trained = name == manifest["weights"] or (name == MODEL and returned_own)
                state = read_weights(files, checkpoint, name)
                yield from ((each, is_trained) for each in _parts_with(keys, state))
    except Damaged as damage:
        log.warning("step %d cannot compete, since it is damaged: %s", checkpoint.step, damage)


def _parts_with(keys: list[str], state: Mapping[str, Any]) -> Iterator[Any]:
    """A wrapper such as `AveragedModel` holds the model under a prefix."""
    for prefix in [key.removesuffix(first) for first in keys[:1] for key in state]:
        if all(prefix + key in state for key in keys):
            yield {key: state[prefix + key] for key in keys} if prefix else state
