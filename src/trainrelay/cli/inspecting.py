"""The commands that read a run. None of them runs its code."""

from pathlib import Path

from trainrelay.checkpoint.protocol.history import read_history
from trainrelay.checkpoint.protocol.verify import verify_checkpoints
from trainrelay.cli import summary
from trainrelay.cli.result import CommandResult
from trainrelay.errors import Damaged, UsageError
from trainrelay.export.launch import verify_exports
from trainrelay.runs import report
from trainrelay.runs.context import verify_stored
from trainrelay.store.lookup import default_store, find_checkpoint_run, find_run


def show(reference: str) -> CommandResult:
    data = report.describe(find_run(default_store(), reference), download=False)
    return CommandResult(data, summary.format_run(data, in_full=True))


def show_all() -> CommandResult:
    store = default_store()
    runs = [report.summarize(info) for info in store.search()]
    return CommandResult(
        {"runs": runs}, summary.format_runs(runs) or f"There are no runs in {store}."
    )


def weights(reference: str, output: Path) -> CommandResult:
    run, which = find_checkpoint_run(default_store(), reference)
    checkpoint = read_history(run).choose(which)
    from trainrelay.checkpoint.weights import write_weights

    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        count = write_weights(run.files, checkpoint, output.resolve())
    except OSError as error:
        raise UsageError(f"cannot write {output}: {error.strerror}") from None
    data = {"run_id": run.run_id, "step": checkpoint.step, "path": str(output.resolve())}
    return CommandResult(data, f"Wrote the {count} tensors of step {checkpoint.step} to {output}")


def verify(reference: str) -> CommandResult:
    run = find_run(default_store(), reference)
    checkpoints = verify_checkpoints(run)
    damage = [f"step {each['step']}: {how}" for each in checkpoints for how in each["damage"]]
    damage += [*verify_stored(run), *verify_exports(run)]
    data = {
        "run_id": run.run_id,
        "intact": not damage,
        "checkpoints": checkpoints,
        "damage": damage,
    }
    intact = ", ".join(str(each["step"]) for each in checkpoints if not each["damage"]) or "none"
    if damage:
        error = Damaged("\n  ".join([f"run {run.run_id} is damaged:", *damage]))
        return CommandResult(data, f"Intact checkpoints: {intact}", error)
    return CommandResult(data, f"Everything matches its digest. Checkpoints: {intact}")
