"""When each attempt ran, how fast it trained, and why it ended. Each has a tag of the run."""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, fields, replace
from typing import Literal

from trainrelay.checkpoint.protocol import records
from trainrelay.errors import Outage, Superseded
from trainrelay.process.events import Throughput
from trainrelay.recipe.load import Stage
from trainrelay.runs.context import RunContext
from trainrelay.store.base import RunInfo
from trainrelay.store.outage_retry import without_retry
from trainrelay.store.status import ErrorJson, RunOutcome, read_status

Ending = Literal["finished"] | ErrorJson

_TAG = "trainrelay.attempt.{:04d}"
# A tag holds 5,000 characters, and JSON may spend twelve on one. The log has the whole message.
_MESSAGE_CHARACTERS = 350
_VANISHED = ErrorJson(kind="killed", message="it was killed or cut off before it could say why")
_UNRECORDED = ErrorJson(kind="unknown", message="why it ended was not recorded")


@dataclass
class AttemptNote:
    stage: int
    stage_name: str | None = None
    """None in a run that has only one stage."""
    started: float | None = None
    seconds: float | None = None
    ended: Ending | None = None
    throughput: Throughput | None = None

    def encode(self) -> str:
        return json.dumps(asdict(self))

    @staticmethod
    def decode(text: str) -> "AttemptNote":
        found = json.loads(text)  # a later release may add keys
        note = AttemptNote(**{each.name: found[each.name] for each in fields(AttemptNote)})
        if totals := found["throughput"]:
            note.throughput = Throughput(*(totals[each.name] for each in fields(Throughput)))
        return note


@contextmanager
def noting_attempt(context: RunContext, stage: Stage) -> Iterator[AttemptNote]:
    """The block is the attempt that `context` has just claimed."""
    assert context.attempt is not None
    run, tag, started = context.run, _TAG.format(context.attempt), time.time()
    note = AttemptNote(stage.index, stage.name if len(context.loaded.stages) > 1 else None, started)
    # The curves tell how long the last attempt lived, but only until this one adds to them.
    info, last = run.info(), _TAG.format(context.attempt - 1)
    if last in info.tags and not (cut_off := AttemptNote.decode(info.tags[last])).ended:
        run.set_tags({last: _closed(cut_off, info, _VANISHED).encode()})
    run.set_tags({tag: note.encode()})
    try:
        yield note
        note.ended = "finished"
    except BaseException as error:
        note.ended = _brief(RunOutcome.of(error).error or _VANISHED)
        raise
    finally:
        note.seconds = round(time.time() - started, 1)
        with suppress(Outage, Superseded):
            context.check_newest(without_retry(run))
            without_retry(run).set_tags({tag: note.encode()})


def read_attempts(info: RunInfo) -> dict[int, AttemptNote]:
    """Every attempt by its number. One that is still running has no `ended`."""
    newest, outcome = records.newest_claim(info.records), read_status(info)
    notes: dict[int, AttemptNote] = {}
    for number in range(1, newest + 1):
        text = info.tags.get(_TAG.format(number))
        note = AttemptNote.decode(text) if text else AttemptNote(_stage_of(info, number))
        notes[number] = note
    for number, note in notes.items():
        if note.ended:
            continue
        is_last_of_stage = number == newest or notes[number + 1].stage > note.stage
        if is_last_of_stage and note.stage in records.results(info.records):
            note.ended = "finished"
        if number < newest:
            note.ended = note.ended or (_VANISHED if note.started else _UNRECORDED)
        elif note.ended or outcome.status != "running":
            ended = note.ended or (_brief(outcome.error) if outcome.error else "finished")
            notes[number] = _closed(note, info, ended)
        elif note.started:
            note.seconds = round(time.time() - note.started, 1)
    return notes


def _closed(note: AttemptNote, info: RunInfo, ended: Ending) -> AttemptNote:
    """An attempt that could not note its own end. It may have finished its stage all the same."""
    has_finished = note.stage in records.results(info.records)
    seconds = note.started and round(max(0.0, info.logged_at - note.started), 1)
    return replace(note, seconds=seconds, ended="finished" if has_finished else ended)


def _stage_of(info: RunInfo, attempt: int) -> int:
    """For an attempt without a note: the number of stages that had ended where it resumed."""
    points = [point for n, point in records.resume_points(info.records).items() if n <= attempt]
    resumed = points[-1] if points else None
    ends = [result.step for result in records.results(info.records).values()]
    passed = sum(end <= resumed.step for end in ends) if resumed else 0
    # An attempt may also have resumed from the last stage's end, and only recorded its result.
    return min(passed, len(ends) - 1) if ends and read_status(info).status == "finished" else passed


def _brief(error: ErrorJson) -> ErrorJson:
    message = error["message"].partition("\n")[0][:_MESSAGE_CHARACTERS]
    return {"kind": error["kind"], "message": message}
