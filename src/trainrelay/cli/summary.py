"""Runs and promotions as text for the terminal."""

import os
import shlex
from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

from rich import filesize
from rich.cells import cell_len, set_cell_size

from trainrelay.checkpoint.protocol.deletion import describe_unused
from trainrelay.evaluation.comparison.result import shorten
from trainrelay.export.report_text import describe_optimized
from trainrelay.recipe.export_formats import FORMATS
from trainrelay.secrets import without_credentials

_LONGEST_CELL = 200
_BELOW = "\n" + " " * 15
"""Starts another line of the same row."""


def format_run(run: dict[str, Any], in_full: bool = False) -> str:
    checkpoints = run["checkpoints"]
    best = next((each["step"] for each in checkpoints if each["best"]), None)
    figures = ", ".join(f"{name} {_number(value)}" for name, value in run["metrics"].items())
    named = "" if run["display_name"] == run["id"] else f"{run['display_name']}, "
    rows = [("run", f"{run['run_id']} ({named}id {run['id']})")]
    if in_full:
        rows.append(("started", f"{_local_time(run['started'])}, took {_duration(run['seconds'])}"))
    if figures:
        stages = {each["step"]: each["stage"] for each in checkpoints}
        stage = f" (stage {stages[best] + 1})" if best in stages and any(stages.values()) else ""
        rows.append(("best", f"step {best}{stage}: {figures}"))
    if run["throughput"]:
        rows.append(("speed", _BELOW.join(_speed_lines(run["throughput"]))))
    if in_full or any(each["ended"] != "finished" for each in run["attempts"]):
        rows.append(("attempts", _BELOW.join(_attempt_lines(run["attempts"])) or "none"))
    if in_full:
        kept = [f"step {each['step']} ({each['bytes'] / 1e6:.3g} MB)" for each in checkpoints]
        rows.append(("checkpoints", "freed" if run["freed"] else ", ".join(kept) or "none"))
        rows.append(("stored", filesize.decimal(run["stored_bytes"])))
    if run["unfreed"]:
        files = describe_unused(run["unfreed"])
        rows.append(("not freed", f"{files}, which the store did not delete"))
    freed = ", and freed since" if run["freed"] else ""
    for export in run["exports"]:
        verdict = f"validated on {export['provider']}" if export["passed"] else "refused"
        if export["optimized"]:
            verdict += f", {describe_optimized(export['optimized'])}"
        rows.append((export["format"], f"step {export['step']}, {verdict}{freed}"))
    if run["version"] is not None:
        rows.append(("registry", format_promotion(run)))
    if aliases := _aliases(run):
        rows.append(("now", aliases))
    elif run["version_freed"]:
        rows.append(("now", "freed, and no longer in the registry"))
    elif run["promoted"] and "aliases" in run:
        rows.append(("now", "rolled back" if run["rolled_back"] else f"not the {run['alias']}"))
    if run["error"]:
        rows.append(("error", run["error"]["message"]))
    lines = [f"{run['name']}: {run['status']} at step {run['step']}"]
    lines += [f"  {label:<12} {text}" for label, text in rows]
    return "\n".join(lines + _how_to_load(run, best))


def format_runs(runs: Sequence[dict[str, Any]]) -> str:
    """The outcome comes last, since it may be long."""
    heads = ("run", "name", "recipe", "started", "took", "metric", "version", "outcome")
    rows = [heads, *map(_list_row, runs)] if runs else []
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(set_cell_size, row, widths)).rstrip() for row in rows)


def format_promotion(outcome: dict[str, Any]) -> str:
    version = f"{outcome['model']} version {outcome['version']}"
    if outcome["reason"] is None:
        return f"{version}, not yet scored"
    verdict = f"promoted to {outcome['alias']}" if outcome["promoted"] else "not promoted"
    return f"{version}, {verdict}: {outcome['reason']}"


def _how_to_load(run: dict[str, Any], best: int | None) -> list[str]:
    lines = []
    if run["version"] is not None and not run["version_freed"]:
        from trainrelay.store.mlflow.client import Connection

        uri = without_credentials(Connection.from_environment().uri)
        holds = (
            run["aliases"].get(run["alias"]) == run["version"]
            if "aliases" in run
            else run["promoted"]
        )
        which = f"@{run['alias']}" if holds else f"/{run['version']}"
        model = f"models:/{run['model']}{which}"
        lines += [f"mlflow.set_tracking_uri({uri!r})", f"mlflow.pyfunc.load_model({model!r})"]
    made = [each for each in run["exports"] if each["path"]]
    shown = [each for each in made if each["step"] == best] or made
    for export in {each["format"]: each for each in shown}.values():
        path = Path(export["path"])
        short = os.path.relpath(path) if path.is_relative_to(Path.cwd()) else str(path)
        lines.append(FORMATS[export["format"]].load_example.format(short))
    text = ["", "Load it in Python:", *(f"  {line}" for line in lines)] if lines else []
    remote = [each for each in run["exports"] if each["uri"] and not each["path"]]
    for export in [each for each in remote if each["step"] == best] or remote[-1:]:
        folder = shlex.quote(export["uri"].rpartition("/")[0])
        text += ["", f"Download the {export['format']} export:"]
        text += [f"  mlflow artifacts download -u {folder} -d ."]
    if run["checkpoints"] and not run["freed"]:
        text += ["", "Get its weights:"]
        text += [f"  trainrelay weights {run['run_id']} -o weights.safetensors"]
    return text


def _list_row(run: dict[str, Any]) -> tuple[str, ...]:
    metric = run["metric"] and f"{run['metric']['name']} {_number(run['metric']['value'])}"
    version = f"{run['version'] or ''} {_aliases(run)}".strip()
    figures = _local_time(run["started"]), _duration(run["seconds"]), metric or "", version
    return run["run_id"], *map(_line, (run["display_name"], run["name"], *figures, _outcome(run)))


def _outcome(run: dict[str, Any]) -> str:
    if run["error"]:
        return f"{run['status']}: {run['error']['message']}"
    if run["status"] != "finished" or run["reason"] is None:
        return str(run["status"])
    if run["rolled_back"]:
        return "rolled back"
    if run["awaits_approval"]:
        return "awaits approval"
    return f"{'promoted' if run['promoted'] else 'declined'}: {run['reason']}"


def _aliases(run: dict[str, Any]) -> str:
    """Those that the run's versions hold now. It may have registered several."""
    return " ".join(
        f"@{alias}" + ("" if version == run["version"] else f" ({version})")
        for alias, version in sorted(run.get("aliases", {}).items())
    )


def _attempt_lines(attempts: Sequence[dict[str, Any]]) -> Iterator[str]:
    has_stages = any(each["stage"] or each["stage_name"] for each in attempts)
    for before, attempt in zip([None, *attempts], attempts, strict=False):
        facts, ended = [str(attempt["attempt"])], attempt["ended"]
        if has_stages:
            facts.append(f"stage {attempt['stage_name'] or attempt['stage'] + 1}")
        # A stage's first attempt also loads a checkpoint, but nothing has gone wrong.
        if before and before["stage"] == attempt["stage"] and attempt["resumed_from"] is not None:
            facts.append(f"resumed from step {attempt['resumed_from']}")
        if attempt["started"]:
            facts.append(f"at {_local_time(attempt['started'])}")
        if attempt["seconds"] is not None:
            facts[-1] += f" for {_duration(attempt['seconds'])}"
        how = ended["message"] if isinstance(ended, dict) else ended or "running"
        yield f"{', '.join(facts)}: {how}"


def _speed_lines(speed: dict[str, Any]) -> Iterator[str]:
    rate, wait = speed["samples_per_second"], f"{speed['data_wait_share']:.0%}"
    memory = f"peak memory {filesize.decimal(speed['peak_memory_bytes'])}"
    if on_gpu := speed["peak_gpu_memory_bytes"]:
        memory += f", and {filesize.decimal(on_gpu)} on the GPU"
    yield f"{rate:{',.0f' if rate >= 100 else '.3g'}} samples/s, {wait} waiting for data, {memory}"
    if speed["data_bound"]:
        yield "data is the bottleneck: raise data.workers, or make a sample cheaper to read"


def _line(text: str) -> str:
    """The first line, cut to suit a table, and with nothing that a terminal obeys."""
    return shorten(text.partition("\n")[0], _LONGEST_CELL)


def _local_time(date: str) -> str:
    return f"{datetime.fromisoformat(date).astimezone():%Y-%m-%d %H:%M}"


def _duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


def _number(value: float | None) -> str:
    return "not finite" if value is None else f"{value:.4g}"
