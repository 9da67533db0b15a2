"""Weights from a checkpoint of another run."""

from typing import Any

from trainrelay.checkpoint.non_persistent import as_weights
from trainrelay.checkpoint.protocol import freeing
from trainrelay.checkpoint.protocol.history import read_history
from trainrelay.checkpoint.protocol.records import dropped_groups
from trainrelay.checkpoint.restore import read_state, read_weights
from trainrelay.distributed.deferred import Recorder
from trainrelay.errors import RecipeError, UsageError
from trainrelay.recipe.sections.warm_start import WarmStartConfig
from trainrelay.store.lookup import default_store, find_checkpoint_run, find_run
from trainrelay.warm_start.weights import Weights

PREFIX = "run:"


def pin(settings: WarmStartConfig) -> dict[str, Any]:
    try:
        run, which = find_checkpoint_run(default_store(), settings.source.removeprefix(PREFIX))
        checkpoint = read_history(run).choose(which)
    except UsageError as error:
        raise UsageError(f"warm_start.from: {error}") from None
    return {"run_id": run.run_id, "step": checkpoint.step, "sha256": checkpoint.sha256}


def load(
    settings: WarmStartConfig, pinned: dict[str, Any], recorder: Recorder | None = None
) -> Weights:
    run = find_run(default_store(), pinned["run_id"])
    if freeing.RUN in freeing.veto(run, freeing.RUN):
        raise freeing.Freed(
            f"warm_start: the checkpoints of run {run.run_id} were freed by `prune` or "
            "`retention`; start a new run from another source"
        )
    history = read_history(run)
    checkpoint = next((each for each in history.live if each.sha256 == pinned["sha256"]), None)
    if checkpoint is None:
        raise UsageError(
            f"warm_start: run {run.run_id} no longer has the checkpoint at step {pinned['step']} "
            "that this run began with; start a new run"
        )
    if not settings.state:
        tensors = read_weights(run.files, checkpoint, recorder=recorder)
        return Weights(tensors, ordered=True, buffers=as_weights(tensors))
    if dropped_groups(history.records):
        raise RecipeError(
            f"warm_start.state: run {run.run_id} dropped its optimizer's state when it finished; "
            "remove warm_start.state to take only the weights"
        )
    state = read_state(run.files, checkpoint, ("model", "optimizer", "ema", "ranking", "loop"))
    if "model" not in state:
        raise RecipeError(f"warm_start.state: run {run.run_id} has no object named model")
    top = state.get("ranking", {}).get("top")
    monitor: Any = checkpoint.monitor or {}
    return Weights(
        state["model"],
        optimizer=state.get("optimizer"),
        ema=state.get("ema"),
        step=checkpoint.step,
        epoch=state.get("loop", {}).get("place", {}).get("epoch"),
        best=top[0][0] if top else None,
        best_mode=monitor.get("mode"),
        best_metric=monitor.get("metric"),
        ordered=True,
        buffers=as_weights(state["model"]),
    )
