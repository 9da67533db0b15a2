"""The write-once records through which a run's attempts agree."""

import json
import uuid
from collections.abc import Mapping
from typing import Any, NamedTuple

from trainrelay.checkpoint.format.manifest import Position, parse_json
from trainrelay.errors import Superseded
from trainrelay.store.base import Run

Records = Mapping[str, str]

_DROPPED = "optimizer_dropped"


class StageResult(NamedTuple):
    """The steps of a finished stage's last and best checkpoints."""

    step: int
    best: int


def claim(run: Run, after: int | None = None) -> int:
    """Take the next attempt number. `after` is the caller's last, which must be the newest."""
    token = uuid.uuid4().hex
    number = after or newest_claim(run.info().records)
    while run.record(f"claim.{(number := number + 1):04d}", token) != token:
        if after:
            raise _superseded(after, number)
    return number


def newest_claim(records: Records) -> int:
    return max(_numbered(records, "claim"), default=0)


def check_newest(run: Run, attempt: int) -> None:
    if (newest := newest_claim(run.info().records)) > attempt:
        raise _superseded(attempt, newest)


def record_resume(run: Run, attempt: int, point: Position | None) -> None:
    run.record(f"resume.{attempt:04d}", json.dumps(point and point.as_json()))


def resume_points(records: Records) -> dict[int, Position | None]:
    return {n: point and Position(**point) for n, point in _parsed(records, "resume").items()}


def chain(records: Records) -> dict[int, Position | None]:
    """The attempts whose checkpoints are live, newest first, each up to a point or to its end."""
    points = resume_points(records)
    if not points:
        return {}
    limits: dict[int, Position | None] = {max(points): None}
    point = points[max(points)]
    while point:
        limits[point.attempt] = point
        point = points[point.attempt]
    return limits


def record_commit(run: Run, attempt: int) -> None:
    run.record(f"commit.{attempt:04d}", "true")


def has_committed(records: Records) -> bool:
    """Whether there must be a live checkpoint. An abandoned attempt's commit does not count."""
    live = chain(records)
    return len(live) > 1 or bool(live.keys() & _numbered(records, "commit").keys())


def record_result(run: Run, stage: int, result: StageResult) -> StageResult:
    return StageResult(**json.loads(run.record(f"stage.{stage:04d}", json.dumps(result._asdict()))))


def results(records: Records) -> dict[int, StageResult]:
    return {stage: StageResult(**found) for stage, found in _parsed(records, "stage").items()}


def record_shared(run: Run, attempt: int, digest: str) -> None:
    run.record(f"shared.{attempt:04d}", digest)


def shared(records: Records) -> list[str]:
    """The digests of the lists of shards that others stand in for, oldest first."""
    return [digest for _, digest in sorted(_numbered(records, "shared").items())]


def record_optimizer_dropped(run: Run) -> None:
    run.record(_DROPPED, "true")


def dropped_groups(records: Records) -> set[str]:
    """The groups of shards that were removed on purpose."""
    return {"optimizer"} if _DROPPED in records else set()


def _numbered(records: Records, kind: str) -> dict[int, str]:
    prefix = f"{kind}."
    return {int(k.removeprefix(prefix)): v for k, v in records.items() if k.startswith(prefix)}


def _parsed(records: Records, kind: str) -> dict[int, Any]:
    texts = sorted(_numbered(records, kind).items())
    return {n: parse_json(text, f"the run's record {kind}.{n:04d}") for n, text in texts}


def _superseded(attempt: int, newer: int) -> Superseded:
    return Superseded(f"attempt {newer} has taken over this run, so attempt {attempt} stops")
