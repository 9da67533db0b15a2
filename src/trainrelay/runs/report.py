"""A run as the JSON object that commands print. Everything in it is read from the store."""

import json
import time
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from trainrelay.checkpoint.format.manifest import Checkpoint
from trainrelay.checkpoint.protocol import freeing, records, tags
from trainrelay.checkpoint.protocol.history import read_history
from trainrelay.errors import TrainrelayError
from trainrelay.process.events import Throughput
from trainrelay.runs.exports import ExportRecord, locate, recorded_exports
from trainrelay.runs.journal.attempts import AttemptNote, read_attempts
from trainrelay.runs.journal.best import best_metric, has_noted_metric, metric_of, noted_metric
from trainrelay.runs.journal.duration import seconds_taken
from trainrelay.store.base import ID_TAG, Run, RunInfo, Store, display_name
from trainrelay.store.status import read_status

PROMOTION_TAG = "trainrelay.promotion"

_MOST_HISTORIES, _HISTORY_SECONDS = 30, 5
# Below either, the wait for data is not worth a user's attention.
_BOTTLENECK_SHARE, _BOTTLENECK_SECONDS = 0.5, 0.5


def empty_report() -> dict[str, Any]:
    """The report of a command that has opened no run. It has every key of a full one."""
    names = "run_id id name started status step model version alias reason error"
    names += " display_name seconds metric throughput stored_bytes gain gain_interval rows slices"
    empty: dict[str, Any] = {"metrics": {}, "attempts": [], "checkpoints": [], "exports": []}
    flags = dict.fromkeys(("promoted", "awaits_approval", "skipped"), False)
    flags |= dict.fromkeys(("freed", "version_freed"), False)
    return dict.fromkeys(names.split()) | empty | flags | {"unfreed": []}


def summarize(info: RunInfo) -> dict[str, Any]:
    """What the tracking database alone says of a run."""
    status, error = read_status(info)
    promotion = json.loads(info.tags.get(PROMOTION_TAG, "{}"))
    freed = {each[:2] for each in freeing.freed_versions(info.records).values()}
    return {
        "run_id": info.run_id,
        "id": info.tags.get(ID_TAG),
        "name": info.name,
        "display_name": display_name(info),
        "started": _as_date(info.started),
        "seconds": seconds_taken(info, status == "running"),
        "status": status,
        "metric": noted_metric(info),
        **{key: promotion.get(key) for key in ("model", "version", "alias", "reason")},
        **{key: promotion.get(key) for key in ("gain", "gain_interval", "rows", "slices")},
        "promoted": promotion.get("promoted", False),
        "awaits_approval": "awaits_approval" in promotion,
        "freed": freeing.is_freed(info.records),
        "version_freed": (promotion.get("model"), promotion.get("version")) in freed,
        "error": error,
    }


def list_runs(store: Store) -> list[dict[str, Any]]:
    """Newest first. A run that has not noted its metric is read, but only if it is a recent one."""
    runs = [(info, summarize(info)) for info in store.search()]
    deadline = time.monotonic() + _HISTORY_SECONDS
    for info, summary in [run for run in runs if not has_noted_metric(run[0])][:_MOST_HISTORIES]:
        if time.monotonic() > deadline:
            break
        with suppress(TrainrelayError):  # `show RUN` says what is wrong with its files.
            summary["metric"] = best_metric(read_history(store.run(info)))
    return [summary for _, summary in runs]


def describe(
    run: Run, only: Sequence[ExportRecord] | None = None, *, download: bool = True
) -> dict[str, Any]:
    """Without `download`, an export in a remote store has a path only if it is cached."""
    info, history = run.info(), read_history(run)
    resumed = {n: point.step for n, point in records.resume_points(info.records).items() if point}
    attempts = read_attempts(info)
    recorded = recorded_exports(info)
    dropped = records.dropped_groups(info.records)
    best_step = history.best
    best = next((each for each in history.live if each.step == best_step), None)
    # Until a run has finished, files that no checkpoint names may be those of a save under way.
    is_final = read_status(info)[0] == "finished" and history.live and not history.unreadable
    has_unfreed = is_final and tags.deletes_refused(info.tags)

    metrics = shipped_metrics(best, [*(only or ()), *recorded]) if best else {}

    def checkpoint(each: Checkpoint) -> dict[str, Any]:
        return {
            "step": each.step,
            "stage": each.stage,
            "best": each is best,
            "bytes": sum(shard.bytes for shard in each.shards if shard.group not in dropped),
            "uploaded_bytes": each.uploaded_bytes,
        }

    def export(each: ExportRecord) -> dict[str, Any]:
        path, uri = (None, None) if history.is_freed else locate(run, each, download)
        keys = "format", "step", "passed", "provider", "optimized"
        facts = {key: getattr(each, key) for key in keys}
        return facts | {"path": path and str(path), "uri": uri}

    return {
        **empty_report(),
        **summarize(info),
        "step": history.live[-1].step if history.live else 0,
        "metric": metric_of(best, metrics) if best else noted_metric(info),
        "metrics": metrics,
        "attempts": [_attempt(n, note, resumed.get(n)) for n, note in attempts.items()],
        "throughput": _throughput(
            [note.throughput for note in attempts.values() if note.throughput]
        ),
        "stored_bytes": sum(run.files.sizes("").values()),
        "checkpoints": [checkpoint(each) for each in history.live],
        "unfreed": history.unused(history.live) if has_unfreed else [],
        "exports": [export(each) for each in (recorded if only is None else only)],
    }


def shipped_metrics(best: Checkpoint, made: Sequence[ExportRecord]) -> dict[str, float | None]:
    """The shipped file's own metrics if it has any, and otherwise those of training."""
    shipped = next((each for each in made if each.passed and each.checkpoint == best.sha256), None)
    return dict(best.metrics if shipped is None or shipped.metrics is None else shipped.metrics)


def _attempt(number: int, note: AttemptNote, resumed_from: int | None) -> dict[str, Any]:
    return {
        "attempt": number,
        "stage": note.stage,
        "stage_name": note.stage_name,
        "resumed_from": resumed_from,
        "started": note.started and _as_date(note.started),
        "seconds": note.seconds,
        "ended": note.ended,
    }


def _throughput(attempts: Sequence[Throughput]) -> dict[str, Any] | None:
    if not attempts:
        return None
    total = sum(attempts[1:], attempts[0])
    share = total.wait_seconds / total.seconds
    return {
        "samples_per_second": total.samples / total.seconds,
        "data_wait_share": share,
        "data_bound": share >= _BOTTLENECK_SHARE and total.wait_seconds >= _BOTTLENECK_SECONDS,
        "peak_memory_bytes": total.peak_bytes,
        "peak_gpu_memory_bytes": total.peak_gpu_bytes,
    }


def _as_date(timestamp: float) -> str:
    return datetime.fromtimestamp(timestamp, UTC).isoformat(timespec="seconds")
