"""`trainrelay show`, `logs`, `weights` and `verify` read a run, and never run its code."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from trainrelay.checkpoint.protocol.history import read_history, verify_checkpoints
from trainrelay.cli.options import Json, RunName
from trainrelay.cli.result import CommandResult
from trainrelay.cli.summary import format_run, format_runs
from trainrelay.errors import Damaged, UsageError
from trainrelay.export.launch import verify_exports
from trainrelay.registry.standing import add_standing
from trainrelay.runs import report
from trainrelay.runs.context import verify_stored
from trainrelay.runs.journal.log import read_log
from trainrelay.store.lookup import default_store, find_checkpoint_run, find_run
from trainrelay.store.mlflow.client import Connection


def show(run: RunName | None = None, /, *, json: Json = False) -> CommandResult:
    store = default_store()
    if run is None:
        add_standing(Connection.from_environment(), runs := report.list_runs(store))
        return CommandResult({"runs": runs}, format_runs(runs) or f"There are no runs in {store}.")
    data = report.describe(find_run(store, run), download=False)
    add_standing(Connection.from_environment(), [data])
    return CommandResult(data, format_run(data, in_full=True))


def logs(run: RunName, /, *, json: Json = False) -> CommandResult:
    found = find_run(default_store(), run)
    text = read_log(found)
    shown = text.removesuffix("\n") or f"Run {found.run_id} has no stored log."
    return CommandResult({"run_id": found.run_id, "log": text}, shown)


def weights(
    run: Annotated[str, Parameter(help="RUN, RUN@best, RUN@latest or RUN@STEP.")],
    /,
    *,
    output: Annotated[Path, Parameter(alias="-o", help="The file to write.")],
    json: Json = False,
) -> CommandResult:
    found, which = find_checkpoint_run(default_store(), run)
    checkpoint = read_history(found).choose(which)
    from trainrelay.checkpoint.weights import write_weights  # it imports torch

    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        count = write_weights(found.files, checkpoint, output.resolve())
    except OSError as error:
        raise UsageError(f"cannot write {output}: {error.strerror}") from None
    data = {"run_id": found.run_id, "step": checkpoint.step, "path": str(output.resolve())}
    return CommandResult(data, f"Wrote the {count} tensors of step {checkpoint.step} to {output}")


def verify(run: RunName, /, *, json: Json = False) -> CommandResult:
    found = find_run(default_store(), run)
    steps = verify_checkpoints(found)
    damage = [f"step {each['step']}: {how}" for each in steps for how in each["damage"]]
    damage += [*verify_stored(found), *verify_exports(found)]
    data = {"run_id": found.run_id, "intact": not damage, "checkpoints": steps, "damage": damage}
    intact = ", ".join(str(each["step"]) for each in steps if not each["damage"]) or "none"
    if damage:
        error = Damaged("\n  ".join([f"run {found.run_id} is damaged:", *damage]))
        return CommandResult(data, f"Intact checkpoints: {intact}", error)
    return CommandResult(data, f"Everything matches its digest. Checkpoints: {intact}")
