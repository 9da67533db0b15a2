"""A run as the JSON object that commands print. Everything in it is read from the store."""

import json
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

from trainrelay.checkpoint.format.manifest import Checkpoint
from trainrelay.checkpoint.protocol import records, tags
from trainrelay.checkpoint.protocol.history import read_history
from trainrelay.runs.exports import ExportRecord, recorded_exports
from trainrelay.store.base import ID_TAG, Run, RunInfo
from trainrelay.store.status import read_status

PROMOTION_TAG = "trainrelay.promotion"


def empty_report() -> dict[str, Any]:
    """The report of a command that has opened no run. It has every key of a full one."""
    names = "run_id id name started status step model version alias reason error"
    empty: dict[str, Any] = {"metrics": {}, "attempts": [], "checkpoints": [], "exports": []}
    return (
        dict.fromkeys(names.split()) | empty | {"promoted": False, "skipped": False, "unfreed": []}
    )


def summarize(info: RunInfo) -> dict[str, Any]:
    """What the tracking database alone says of a run."""
    status, error = read_status(info)
    promotion = json.loads(info.tags.get(PROMOTION_TAG, "{}"))
    return {
        "run_id": info.run_id,
        "id": info.tags.get(ID_TAG),
        "name": info.name,
        "started": datetime.fromtimestamp(info.started, UTC).isoformat(timespec="seconds"),
        "status": status,
        **{key: promotion.get(key) for key in ("model", "version", "alias", "reason")},
        "promoted": promotion.get("promoted", False),
        "error": error,
    }


def describe(
    run: Run, only: Sequence[ExportRecord] | None = None, *, download: bool = True
) -> dict[str, Any]:
    """Without `download`, an export in a remote store has a path only if it is cached."""
    info, history = run.info(), read_history(run)
    resumed = {n: point.step for n, point in records.resume_points(info.records).items() if point}
    attempts = range(1, records.newest_claim(info.records) + 1)
    recorded = recorded_exports(info)
    dropped = records.dropped_groups(info.records)
    best_step = history.best
    best = next((each for each in history.live if each.step == best_step), None)
    # Until a run has finished, files that no checkpoint names may be those of a save under way.
    is_final = read_status(info)[0] == "finished" and history.live and not history.unreadable
    has_unfreed = is_final and tags.deletes_refused(info.tags)

    def checkpoint(each: Checkpoint) -> dict[str, Any]:
        return {
            "step": each.step,
            "stage": each.stage,
            "best": each is best,
            "bytes": sum(shard.bytes for shard in each.shards if shard.group not in dropped),
            "uploaded_bytes": each.uploaded_bytes,
        }

    return {
        **empty_report(),
        **summarize(info),
        "step": history.live[-1].step if history.live else 0,
        "metrics": _metrics(best, [*(only or ()), *recorded]) if best else {},
        "attempts": [{"attempt": each, "resumed_from": resumed.get(each)} for each in attempts],
        "checkpoints": [checkpoint(each) for each in history.live],
        "unfreed": history.unused(history.live) if has_unfreed else [],
        "exports": [_export(run, each, download) for each in (recorded if only is None else only)],
    }


def _metrics(best: Checkpoint, made: Sequence[ExportRecord]) -> dict[str, float | None]:
    """The shipped file's own metrics if it has any, and otherwise those of training."""
    shipped = next((each for each in made if each.passed and each.checkpoint == best.sha256), None)
    return dict(best.metrics if shipped is None or shipped.metrics is None else shipped.metrics)


def _export(run: Run, export: ExportRecord, download: bool) -> dict[str, Any]:
    path = uri = None
    if export.file:
        file = f"{export.folder}/{export.file}"
        find = run.files.local if download else run.files.cached
        # An ONNX file over 2 GB loads only with its data beside it.
        local = {name: find(name) for name in run.files.list(export.folder)}
        path, uri = local.get(file) if all(local.values()) else None, run.files.address(file)
    facts = {key: getattr(export, key) for key in ("format", "step", "passed", "provider")}
    return facts | {"path": path and str(path), "uri": uri}
