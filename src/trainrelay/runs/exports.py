"""The run's list of its exports: for each step and format, the newest that passed, if any."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass

from trainrelay.checkpoint.format.manifest import Checkpoint
from trainrelay.recipe.schema import ExportConfig
from trainrelay.store.base import Run, RunInfo

_TAG = "trainrelay.export."


@dataclass(frozen=True)
class ExportRecord:
    format: str
    step: int
    checkpoint: str
    """The digest of the checkpoint's manifest."""
    passed: bool
    provider: str
    folder: str
    """A folder of the run's files. It holds the report, and the export itself if it passed."""
    file: str | None
    metrics: dict[str, float | None] | None = None
    """The exported file's own metrics, if those of training may not hold for it."""


def record_export(run: Run, export: ExportRecord) -> None:
    """A refusal does not take the place of a file of the same checkpoint that has passed."""
    good = [] if export.passed else [each for each in recorded_exports(run.info()) if each.passed]
    if (export.checkpoint, export.format) in [(each.checkpoint, each.format) for each in good]:
        return
    run.set_tags({f"{_TAG}{export.step:08d}.{export.format}": json.dumps(asdict(export))})


def recorded_exports(info: RunInfo) -> list[ExportRecord]:
    keys = sorted(key for key in info.tags if key.startswith(_TAG))
    return [ExportRecord(**json.loads(info.tags[key])) for key in keys]


def awaited_steps(run: Run, settings: ExportConfig, checkpoints: Sequence[Checkpoint]) -> set[int]:
    """The steps that retention must keep for an export."""
    steps = {choice for choice in settings.checkpoints if isinstance(choice, int)}
    if "every" in settings.checkpoints:
        done = {(each.checkpoint, each.format) for each in recorded_exports(run.info())}
        steps |= {
            c.step for c in checkpoints for f in settings.formats if (c.sha256, f) not in done
        }
    return steps
