"""`trainrelay prune`, which needs no flow and runs none of the user's code."""

from collections.abc import Mapping
from typing import Annotated, Any

from cyclopts import Parameter

from trainrelay.cli.options import Json
from trainrelay.cli.result import CommandResult
from trainrelay.errors import Outage, UsageError, suggestion
from trainrelay.recipe.sections.retention import RetentionConfig
from trainrelay.retention.inventory import unfinished_runs
from trainrelay.retention.plan import FinishedRun, OwnVersion
from trainrelay.retention.prune import Pruner, PruneResult
from trainrelay.store.mlflow.client import Connection
from trainrelay.store.mlflow.runs import MlflowStore

_MOST_LINES = 20


def prune(
    name: Annotated[str | None, Parameter(help="A recipe's name. By default every recipe.")] = None,
    /,
    *,
    keep_runs: Annotated[
        int | None, Parameter(help="How many finished runs keep their checkpoints and exports.")
    ] = None,
    keep_versions: Annotated[
        int | None, Parameter(help="How many versions stay registered.")
    ] = None,
    dry_run: Annotated[bool, Parameter(help="Say what would go, and change nothing.")] = False,
    json: Json = False,
) -> CommandResult:
    for option, count in (("--keep-runs", keep_runs), ("--keep-versions", keep_versions)):
        if count is not None and count < 0:
            raise UsageError(f"{option} is 0 or more, not {count}")
    limits = RetentionConfig(runs=keep_runs, versions=keep_versions)
    store = MlflowStore(Connection.from_environment())
    names = store.names()
    if name is not None and name not in names:
        raise UsageError(f"there is no recipe named {name} in {store}{suggestion(name, names)}")
    results = {
        each: Pruner(store, each, limits, with_scripts=name is not None).prune(dry_run)
        for each in (names if name is None else [name])
    }
    unfinished = [info.run_id for info in unfinished_runs(store, name)]
    data = _as_json(results) | {"unfinished": unfinished, "dry_run": dry_run}
    if keep_runs is None and keep_versions is None:
        return CommandResult(
            data, "Nothing was freed. Give --keep-runs N, --keep-versions N or both."
        )
    problems = [f"run {k}: {v}" for each in results.values() for k, v in each.problems.items()]
    error = Outage("\n  ".join(["not everything could be freed:", *problems[:_MOST_LINES]]))
    advice = "Run it again once that is mended."
    return CommandResult(data, _as_text(data), error if problems else None, advice)


def _as_json(results: Mapping[str, PruneResult]) -> dict[str, Any]:
    def about(name: str, item: FinishedRun | OwnVersion) -> dict[str, Any]:
        if isinstance(item, FinishedRun):
            return {"name": name, "run_id": item.run_id, "id": item.id}
        return {"name": name, "model": item.model, "version": item.number}

    found = results.items()
    return {
        "freed_bytes": sum(each.freed_bytes for each in results.values()),
        "runs": [about(name, run) for name, each in found for run in each.runs],
        "versions": [about(name, version) for name, each in found for version in each.versions],
        "kept": [
            about(name, item) | {"reason": reason}
            for name, each in found
            for item, reason in each.kept.items()
        ],
    }


def _as_text(data: Mapping[str, Any]) -> str:
    def label(item: Mapping[str, Any]) -> str:
        if "version" in item:
            return f"version {item['version']} of {item['model']}"
        return f"run {item['run_id']} of {item['name']} (id {item['id']})"

    verb = "Would free" if data["dry_run"] else "Freed"
    freed = [f"  {label(each)}" for each in (*data["runs"], *data["versions"])]
    lines = [f"{verb} {data['freed_bytes'] / 1e6:,.2f} MB:", *freed] if freed else []
    if not freed:
        left = f"{verb} {data['freed_bytes'] / 1e6:,.2f} MB that an earlier prune had left."
        lines.append(left if data["freed_bytes"] else "There is nothing to free.")
    if data["kept"]:
        lines += ["Kept, although past the limit:"]
        lines += [f"  {label(each)}: {each['reason']}" for each in data["kept"]]
    if count := len(data["unfinished"]):
        lines.append(f"Unfinished runs, which keep their files: {count}. See `trainrelay show`.")
    return "\n".join(lines)
