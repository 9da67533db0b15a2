"""The run's list of its exports: for each step and format, the newest that passed, if any."""

import json
import logging
import shutil
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

from trainrelay.artifact.model_artifact import ModelArtifact
from trainrelay.artifact.schema import REPORT, Optimized
from trainrelay.checkpoint.format.manifest import Checkpoint
from trainrelay.disk import cache
from trainrelay.disk.checksum import file_sha256
from trainrelay.recipe.schema import ExportConfig
from trainrelay.store.base import Run, RunInfo
from trainrelay.store.local_files import LocalFiles
from trainrelay.store.outage_retry import without_retry

log = logging.getLogger(__name__)

MARKDOWN_REPORT = "report.md"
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
    optimized: Optimized | None = None


def record_export(run: Run, export: ExportRecord) -> None:
    """A refusal does not take the place of a file of the same checkpoint that has passed."""
    good = [] if export.passed else [each for each in recorded_exports(run.info()) if each.passed]
    if (export.checkpoint, export.format) in [(each.checkpoint, each.format) for each in good]:
        return
    run.set_tags({f"{_TAG}{export.step:08d}.{export.format}": json.dumps(asdict(export))})


def recorded_exports(info: RunInfo) -> list[ExportRecord]:
    keys = sorted(key for key in info.tags if key.startswith(_TAG))
    return [ExportRecord(**json.loads(info.tags[key])) for key in keys]


def is_local(run: Run) -> bool:
    """Whether the run's files lie in a folder of this machine."""
    return isinstance(without_retry(run).files, LocalFiles)


def locate(run: Run, export: ExportRecord, download: bool) -> tuple[Path | None, str | None]:
    """The path of the export's file on this machine, and its URI. A refused export has neither.

    Without `download`, a file in a remote store has a path only if it is cached.
    """
    files = run.files
    if not export.file or not (artifact := ModelArtifact.find(files, export.folder)):
        return None, None
    folder = artifact.report.get("stored_in", export.folder)
    file, stored = f"{folder}/{export.file}", set(files.list(folder))
    # An ONNX file over 2 GB loads only with its data beside it.
    digests = {f"{folder}/{name}": digest for name, digest in artifact.digests.items()}
    digests = {path: digest for path, digest in digests.items() if path in stored}
    if is_local(run) and folder != export.folder:
        is_whole = len(digests) == len(artifact.digests)
        copy = _copy_out(run, export, artifact, check=download) if is_whole else None
        return copy, files.address(file)
    if download and not is_local(run):
        for path, digest in digests.items():
            if not (copy := files.cached(path)) or file_sha256(copy) != digest:
                files.local(path)
        reports = {f"{export.folder}/{name}" for name in (REPORT, MARKDOWN_REPORT)}
        for report in map(files.local, reports.intersection(files.list(export.folder))):
            files.keep_copy(f"{folder}/{report.name}", report)
    is_here = file in digests and all(map(files.cached, digests))
    return files.cached(file) if is_here else None, files.address(file)


def _copy_out(run: Run, export: ExportRecord, artifact: ModelArtifact, check: bool) -> Path | None:
    """A path is handed to the user, and an edit of a version's own file would reach a champion.

    With `check`, an earlier copy is made again if it has been edited.
    """
    folder, copies = artifact.report["stored_in"], {}
    sources = {name: artifact.path_of(name) for name in artifact.digests}
    reports = {f"{export.folder}/{name}": name for name in (REPORT, MARKDOWN_REPORT)}
    sources |= {reports[path]: path for path in run.files.list(export.folder) if path in reports}
    for name, source in sources.items():
        place = run.run_id, f"{folder}/{name}"
        copy = cache.find("exports", *place)
        if not copy or (check and file_sha256(copy) != artifact.digests.get(name)):
            try:
                copy = cache.fill("exports", *place, partial(_copy_into, run.files.local(source)))
            except OSError as error:
                log.warning("the export has no path, as the cache cannot take its copy: %s", error)
                return None
        copies[name] = copy
    return copies.get(export.file or "")


def _copy_into(file: Path, folder: Path) -> Path:
    return shutil.copyfile(file, folder / file.name)


def awaited_steps(run: Run, settings: ExportConfig, checkpoints: Sequence[Checkpoint]) -> set[int]:
    """The steps that retention must keep for an export."""
    steps = {choice for choice in settings.checkpoints if isinstance(choice, int)}
    if "every" in settings.checkpoints:
        done = {(each.checkpoint, each.format) for each in recorded_exports(run.info())}
        steps |= {
            c.step for c in checkpoints for f in settings.formats if (c.sha256, f) not in done
        }
    return steps
