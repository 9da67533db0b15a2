"""What a run's tags say of its checkpoints. Unlike records, a resume may change them."""

import json
from collections.abc import Mapping
from typing import NamedTuple

from trainrelay.checkpoint.format.manifest import KeptSteps, parse_json
from trainrelay.store.base import Run

Tags = Mapping[str, str]

_EARLIER_BEST, _KEPT = "trainrelay.rival", "trainrelay.kept"
_DELETES_REFUSED = "trainrelay.deletes_refused"
_MOST_CHARACTERS = 5000


class EarlierBest(NamedTuple):
    """The best checkpoint of the earlier stages that a stage competes with."""

    first_stage: int
    step: int
    score: float
    monitor: Mapping[str, str] | None


def set_earlier_best(run: Run, stage: int, found: EarlierBest | None) -> None:
    run.set_tags({f"{_EARLIER_BEST}.{stage:04d}": json.dumps(found and found._asdict())})


def earlier_best(tags: Tags, stage: int) -> EarlierBest | None:
    key = f"{_EARLIER_BEST}.{stage:04d}"
    found = parse_json(tags.get(key, "null"), f"the run's tag {key}")
    return EarlierBest(**found) if found else None


def set_kept(run: Run, found: KeptSteps) -> None:
    """For a finished run, whose last manifest may name more than is kept in the end."""
    # A tag can hold no more. Without it, the manifest's longer list stays in force.
    if len(text := json.dumps(vars(found))) <= _MOST_CHARACTERS:
        run.set_tags({_KEPT: text})


def kept(tags: Tags) -> KeptSteps | None:
    found = parse_json(tags.get(_KEPT, "null"), f"the run's tag {_KEPT}")
    return KeptSteps(found["since"], found["every"], tuple(found["steps"])) if found else None


def set_deletes_refused(run: Run) -> None:
    run.set_tags({_DELETES_REFUSED: "true"})


def deletes_refused(tags: Tags) -> bool:
    return _DELETES_REFUSED in tags
