"""How `prune` and the users of a run agree on whether its files may go.

A subject is the run's checkpoints and exports, or one of its versions. Each has a numbered row of
write-once records on the run:

- `prune` proposes, then looks again at what is in use, and then commits in the next record.
- A user first shows its use where `prune` looks, and then vetoes any open proposal in that record.

So either `prune` sees the use, or the two want the same record and one of them gets it.
"""

import json
import re
from typing import NamedTuple

from trainrelay.checkpoint.protocol.records import Records
from trainrelay.errors import UsageError
from trainrelay.store.base import Run

RUN = "run"
"""The subject that stands for the checkpoints and exports. It commits the digest of `SUMMARY`."""
SUMMARY = "freed/{}.json"
"""What the manifests said of the checkpoints that a freed run had."""

_PROPOSED, _VETOED = "proposed", "vetoed"
_KEY = re.compile(r"prune\.(.+)\.(\d+)")


class Freed(UsageError):
    """What was asked for needs files that `prune` or `retention` has removed."""


class FreedVersion(NamedTuple):
    """What a version's subject commits, since MLflow hides where a deleted version's files are."""

    model: str
    number: int
    folder: str


def version_subject(number: int, created: int) -> str:
    """The time of creation tells apart the models, and survives the renaming of one."""
    return f"version-{number}-{created}"


def freed(records: Records) -> dict[str, str]:
    """What was committed, by subject. It is final, though the files may not all be gone yet."""
    newest = _newest(records).items()
    return {subject: value for subject, (_, value) in newest if value not in (_PROPOSED, _VETOED)}


def is_freed(records: Records) -> bool:
    """Whether the run's checkpoints and exports have been freed."""
    return RUN in freed(records)


def freed_versions(records: Records) -> dict[str, FreedVersion]:
    found = freed(records).items()
    return {subject: FreedVersion(**json.loads(text)) for subject, text in found if subject != RUN}


def propose(run: Run, subject: str) -> int:
    """Returns the number of the record that decides. An open proposal serves every `prune`."""
    number, value = _newest(run.info().records).get(subject, (0, _VETOED))
    if value == _VETOED:
        value = run.record(_key(subject, number := number + 1), _PROPOSED)
    return number + (value == _PROPOSED)


def commit(run: Run, subject: str, number: int, value: str) -> bool:
    """Whether the subject is freed now, by this call or by another."""
    return run.record(_key(subject, number), value) != _VETOED


def veto(run: Run, only: str | None = None) -> dict[str, str]:
    """Veto the open proposals, or that of the subject `only`. Returns what is `freed` already."""
    records = dict(run.info().records)
    for subject, (number, value) in _newest(records).items():
        if value == _PROPOSED and only in (None, subject):
            key = _key(subject, number + 1)
            records[key] = run.record(key, _VETOED)
    return freed(records)


def _newest(records: Records) -> dict[str, tuple[int, str]]:
    matches = filter(None, map(_KEY.fullmatch, records))
    rows = sorted((match[1], int(match[2]), records[match[0]]) for match in matches)
    return {subject: (number, value) for subject, number, value in rows}


def _key(subject: str, number: int) -> str:
    return f"prune.{subject}.{number:04d}"
