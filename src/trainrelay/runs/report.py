"""A run as the JSON object that commands print. Everything in it is read from the store."""

import json
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

from trainrelay.checkpoint import records
from trainrelay.checkpoint.history import read_history
from trainrelay.checkpoint.manifest import Checkpoint
from trainrelay.runs import exports
from trainrelay.runs.exports import Export
from trainrelay.store.interface import ID_TAG, Run, RunInfo
from trainrelay.store.status import read_status

PROMOTION_TAG = "trainrelay.promotion"


def blank() -> dict[str, Any]:
    """The report where there is no run, with every key that one has."""
    names = "run_id id name started status step model version alias reason error"
    empty: dict[str, Any] = {"metrics": {}, "attempts": [], "checkpoints": [], "exports": []}
    return dict.fromkeys(names.split()) | empty | {"promoted": False}


def headline(info: RunInfo) -> dict[str, Any]:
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


def describe(run: Run, only: Sequence[Export] | None = None) -> dict[str, Any]:
    info, history = run.info(), read_history(run)
    points = records.resume_points(info.records)
    dropped = records.dropped_groups(info.records)
    best = next((each for each in history.live if each.step == history.best), None)

    def checkpoint(each: Checkpoint) -> dict[str, Any]:
        return {
            "step": each.step,
            "best": each is best,
            "bytes": sum(shard.bytes for shard in each.shards if shard.group not in dropped),
            "uploaded_bytes": each.uploaded_bytes,
        }

    return {
        **blank(),
        **headline(info),
        "step": history.live[-1].step if history.live else 0,
        "metrics": dict(best.metrics) if best else {},
        "attempts": [
            {
                "attempt": number,
                "resumed_from": point.step if (point := points.get(number)) else None,
            }
            for number in range(1, records.newest_claim(info.records) + 1)
        ],
        "checkpoints": [checkpoint(each) for each in history.live],
        "exports": [_export(run, each) for each in (exports.noted(info) if only is None else only)],
    }


def _export(run: Run, export: Export) -> dict[str, Any]:
    path = None
    if export.file:
        # An ONNX file over 2 GB loads only with its data beside it.
        local = {name: run.files.local(name) for name in run.files.list(export.folder)}
        path = local.get(f"{export.folder}/{export.file}")
    facts = {key: getattr(export, key) for key in ("format", "step", "passed", "provider")}
    return facts | {"path": path and str(path)}
