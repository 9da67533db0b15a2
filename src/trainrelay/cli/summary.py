"""Runs and promotions as text for the terminal."""

import os
import shlex
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from trainrelay.checkpoint.protocol.deletion import describe_unused
from trainrelay.recipe.export_formats import FORMATS
from trainrelay.secrets import without_credentials


def format_run(run: dict[str, Any], in_full: bool = False) -> str:
    checkpoints = run["checkpoints"]
    best = next((each["step"] for each in checkpoints if each["best"]), None)
    figures = ", ".join(f"{name} {_number(value)}" for name, value in run["metrics"].items())
    rows = [("run", f"{run['run_id']} (id {run['id']})")]
    if figures:
        stages = {each["step"]: each["stage"] for each in checkpoints}
        stage = f" (stage {stages[best] + 1})" if best in stages and any(stages.values()) else ""
        rows.append(("best", f"step {best}{stage}: {figures}"))
    if in_full or len(run["attempts"]) > 1:
        rows.append(("attempts", ", ".join(map(_attempt, run["attempts"])) or "none"))
    if in_full:
        kept = [f"step {each['step']} ({each['bytes'] / 1e6:.3g} MB)" for each in checkpoints]
        rows.append(("checkpoints", ", ".join(kept) or "none"))
    if run["unfreed"]:
        files = describe_unused(run["unfreed"])
        rows.append(("not freed", f"{files}, which the store did not delete"))
    for export in run["exports"]:
        verdict = f"validated on {export['provider']}" if export["passed"] else "refused"
        rows.append((export["format"], f"step {export['step']}, {verdict}"))
    if run["version"] is not None:
        rows.append(("registry", format_promotion(run)))
    if run["error"]:
        rows.append(("error", run["error"]["message"]))
    lines = [f"{run['name']}: {run['status']} at step {run['step']}"]
    lines += [f"  {label:<12} {text}" for label, text in rows]
    return "\n".join(lines + _how_to_load(run, best))


def format_runs(runs: Sequence[dict[str, Any]]) -> str:
    rows = [("run", "name", "started", "status", "version", "id")] if runs else []
    for run in runs:
        started = f"{datetime.fromisoformat(run['started']).astimezone():%Y-%m-%d %H:%M}"
        version = str(run["version"] or "")
        rows.append((run["run_id"], run["name"], started, run["status"], version, run["id"]))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def format_promotion(outcome: dict[str, Any]) -> str:
    version = f"{outcome['model']} version {outcome['version']}"
    if outcome["reason"] is None:
        return f"{version}, not yet scored"
    verdict = f"promoted to {outcome['alias']}" if outcome["promoted"] else "not promoted"
    return f"{version}, {verdict}: {outcome['reason']}"


def _how_to_load(run: dict[str, Any], best: int | None) -> list[str]:
    lines = []
    if run["version"] is not None:
        from trainrelay.store.mlflow.client import Connection

        uri = without_credentials(Connection.from_environment().uri)
        which = f"@{run['alias']}" if run["promoted"] else f"/{run['version']}"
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
    if run["checkpoints"]:
        text += ["", "Get its weights:"]
        text += [f"  trainrelay weights {run['run_id']} -o weights.safetensors"]
    return text


def _attempt(attempt: dict[str, Any]) -> str:
    step = attempt["resumed_from"]
    return f"{attempt['attempt']}" + ("" if step is None else f" (resumed from step {step})")


def _number(value: float | None) -> str:
    return "not finite" if value is None else f"{value:.4g}"
