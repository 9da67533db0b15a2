"""Exports as the flow's process sees them. Nothing here imports torch."""

import json
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from trainrelay.checkpoint.history import read_history
from trainrelay.checkpoint.manifest import Checkpoint
from trainrelay.download import file_sha256
from trainrelay.errors import Damaged, Refused, UsageError
from trainrelay.export import reporting
from trainrelay.process import supervise
from trainrelay.runs import exports
from trainrelay.runs.context import RunContext
from trainrelay.runs.exports import REPORT, Export
from trainrelay.store.interface import Files, Run, key_of
from trainrelay.store.local_files import write_durably

log = logging.getLogger(__name__)

# These say which files to make and where to copy them, and change no file.
_NOT_IN_KEY = {"checkpoints", "formats", "output"}


def chosen(context: RunContext) -> list[Checkpoint]:
    """The checkpoints that `export.checkpoints` means."""
    history, choices = read_history(context.run), context.recipe.export.checkpoints
    if "every" in choices:
        for position, damage in history.unreadable.items():
            log.warning("step %d cannot be exported: %s", position.step, damage)
        choices = [*choices, "latest"]  # an error if there is none
    named = [history.choose(choice) for choice in choices if choice != "every"]
    found = {each.step: each for each in (history.live if "every" in choices else []) + named}
    return [found[step] for step in sorted(found)]


def export(
    context: RunContext, checkpoint: Checkpoint, format: str, again: bool = False
) -> tuple[Export, dict[str, Any]]:
    """Export and validate, unless that has been done. Returns the export and the gate's report."""
    settings = context.recipe.export.model_dump_json(exclude=_NOT_IN_KEY, exclude_defaults=True)
    key = key_of(checkpoint.sha256 + settings)[:12]
    folder = f"exports/step-{checkpoint.step:08d}-{format}-{key}"
    context.check_newest()
    if again or (report := _passed_before(context.run.files, folder)) is None:
        log.info("exporting step %d as %s", checkpoint.step, format)
        report = supervise.call(
            "trainrelay.export.job:export",
            context,
            checkpoint,
            format,
            folder,
            what=f"the {format} export's process",
            hang_timeout=max(context.recipe.train.hang_timeout, 1800),
            output_level=logging.DEBUG,
        )
        context.check_newest()
    facts = {key: report[key] for key in ("format", "step", "passed", "provider", "file")}
    made = Export(checkpoint=checkpoint.sha256, folder=folder, **facts)
    if made.passed:
        log.info("%s", reporting.summary(report))
        _copy_out(context, made, report["files"])
    exports.note(context.run, made)
    return made, report


def require_passed(context: RunContext, made: Sequence[Export]) -> None:
    refused = [reporting.summary(read_report(context.run.files, e)) for e in made if not e.passed]
    if refused:
        raise Refused("\n".join(refused))


def read_report(files: Files, export: Export) -> dict[str, Any]:
    if (content := files.get(f"{export.folder}/{REPORT}")) is None:
        raise Damaged(f"{export.folder}/{REPORT} is missing")
    return dict(json.loads(content))


def verified_files(files: Files, folder: str, digests: dict[str, str]) -> dict[str, Path]:
    """Local copies of the very bytes that passed the gate."""
    present = set(files.list(folder))
    local = {
        name: files.local(f"{folder}/{name}") for name in digests if f"{folder}/{name}" in present
    }
    for name, digest in digests.items():
        if name not in local or file_sha256(local[name]) != digest:
            raise Damaged(f"{folder}/{name} is missing, or is not the file that was validated")
    return local


def verify_exports(run: Run) -> Iterator[str]:
    """The damage to the files of every export that passed, and of every version."""
    for path in [*run.files.list("exports"), *run.files.list("versions")]:
        folder, _, name = path.rpartition("/")
        if folder.count("/") == 1 and name == REPORT:
            try:
                verified_files(run.files, folder, json.loads(run.files.get(path) or "")["files"])
            except Damaged as damage:
                yield str(damage)
            except (ValueError, KeyError):
                yield f"{path} cannot be read"


def _passed_before(files: Files, folder: str) -> dict[str, Any] | None:
    try:
        report: dict[str, Any] = json.loads(files.get(f"{folder}/{REPORT}") or "{}")
        verified_files(files, folder, report.get("files", {}))
    except (Damaged, ValueError) as damage:
        log.warning("an earlier export is damaged, and is made again: %s", damage)
        return None
    return report if report.get("passed") else None


def _copy_out(context: RunContext, made: Export, digests: dict[str, str]) -> None:
    if (output := context.recipe.export.output) is None:
        return
    name = output.name.format(
        name=context.recipe.name, run=context.run.run_id, step=made.step, format=made.format
    )
    folder = context.source.folders[0] / Path(output.folder).expanduser() / name
    try:
        # Formats may share a folder, and the first one's metadata then keeps the plain name.
        shared = _format_described(folder / exports.METADATA) not in (None, made.format)
        for file, local in verified_files(context.run.files, made.folder, digests).items():
            renamed = shared and file == exports.METADATA
            write_durably(folder / (f"metadata.{made.format}.json" if renamed else file), local)
    except OSError as error:
        raise UsageError(f"export.output: cannot write to {folder}: {error.strerror}") from None
    log.info("copied it to %s", folder)


def _format_described(metadata: Path) -> str | None:
    try:
        return str(json.loads(metadata.read_bytes())["format"])
    except FileNotFoundError:
        return None
    except (ValueError, KeyError, TypeError):
        return "the user's own"
