"""`warm_start`: the weights that a run begins with, the same in every attempt."""

import json
import logging
from typing import Any

import safetensors.torch
from torch import nn

from trainrelay.checkpoint.non_persistent import as_weights
from trainrelay.checkpoint.protocol.history import read_by_digest, read_history
from trainrelay.checkpoint.protocol.records import dropped_groups
from trainrelay.checkpoint.restore import read_state, read_weights
from trainrelay.checkpoint.weights import non_persistent_in
from trainrelay.errors import DataError, RecipeError, UsageError
from trainrelay.recipe.sections.warm_start import WarmStartConfig, version_address
from trainrelay.runs.context import WARM_START, RunContext
from trainrelay.runs.exports import REPORT, WEIGHTS
from trainrelay.store.lookup import default_store, find_checkpoint_run, find_run
from trainrelay.warm_start import sources
from trainrelay.warm_start.buffers import load_buffers
from trainrelay.warm_start.load import load_into
from trainrelay.warm_start.readers import read
from trainrelay.warm_start.report import LoadReport
from trainrelay.warm_start.weights import Weights

log = logging.getLogger(__name__)

_RUN, _REGISTRY = "run:", "models:/"


def warm_start(
    context: RunContext, settings: WarmStartConfig, model: nn.Module, leads: bool = True
) -> tuple[Weights, LoadReport]:
    """Fills `model`. An optional source that does not exist leaves it as it is."""
    if settings.source.startswith(_RUN):
        pin, fetch = _pin_run, _from_run
    elif settings.source.startswith(_REGISTRY):
        pin, fetch = _pin_version, _from_version
    else:
        pin, fetch = sources.pin, _from_file
    pinned = context.once(WARM_START, lambda: context.outage_retry(pin, settings))
    if not pinned:
        log.warning(
            "%s named no version when this run began, so it starts from the model's initial values",
            settings.source,
        )
        return Weights({}), LoadReport({}, {}, list(model.state_dict()), [], [], [], None)
    if settings.sha256 and settings.sha256.lower() != pinned["sha256"]:
        raise DataError(f"warm_start.from has sha256 {pinned['sha256']}, not {settings.sha256}")
    if leads:
        context.run.set_tags({f"warm_start.{key}": str(value) for key, value in pinned.items()})
    weights = context.outage_retry(fetch, settings, pinned)
    report = load_into(model, weights, settings)
    shown = load_buffers(model, weights, report)
    log.info("%s", shown)
    if leads:
        context.run.files.put("warm_start/report.txt", f"{shown}\n".encode())
    return weights, report


def _from_file(settings: WarmStartConfig, pinned: dict[str, Any]) -> Weights:
    return read(sources.fetch(settings, pinned), settings)


def _pin_run(settings: WarmStartConfig) -> dict[str, Any]:
    try:
        run, which = find_checkpoint_run(default_store(), settings.source.removeprefix(_RUN))
        checkpoint = read_history(run).choose(which)
    except UsageError as error:
        raise UsageError(f"warm_start.from: {error}") from None
    return {"run_id": run.run_id, "step": checkpoint.step, "sha256": checkpoint.sha256}


def _from_run(settings: WarmStartConfig, pinned: dict[str, Any]) -> Weights:
    run = find_run(default_store(), pinned["run_id"])
    history = read_history(run)
    checkpoint = next((each for each in history.live if each.sha256 == pinned["sha256"]), None)
    if checkpoint is None:
        raise UsageError(
            f"warm_start: run {run.run_id} no longer has the checkpoint at step {pinned['step']} "
            "that this run began with; start a new run"
        )
    if not settings.state:
        tensors = read_weights(run.files, checkpoint)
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


def _pin_version(settings: WarmStartConfig) -> dict[str, Any]:
    """Nothing, if the source is optional and there is no such version."""
    address = version_address(settings.source)
    assert address is not None
    name, alias, number = address
    model = _model(name)
    try:
        if (version := int(number) if number else model.aliased(alias)) is None:
            raise UsageError(f"the model {name} has no alias {alias}")
        files = model.files(version)
    except UsageError as error:
        if settings.optional:
            return {}
        hint = "; to train from scratch until it exists, set warm_start.optional: true"
        raise UsageError(f"warm_start.from: {error}{hint if alias else ''}") from None
    digests = json.loads(files.get(REPORT) or "{}").get("files", {})
    if WEIGHTS not in digests:
        raise UsageError(f"warm_start.from: version {version} of {name} has no {WEIGHTS}")
    return {"model": name, "version": version, "sha256": digests[WEIGHTS]}


def _from_version(settings: WarmStartConfig, pinned: dict[str, Any]) -> Weights:
    files = _model(pinned["model"]).files(pinned["version"])
    content = read_by_digest(files, WEIGHTS, pinned["sha256"])
    tensors = safetensors.torch.load(content)
    return Weights(tensors, buffers=non_persistent_in(content, tensors))


def _model(name: str) -> Any:
    # Imported here, so that training works where MLflow is not installed.
    from trainrelay.store.mlflow.client import Connection
    from trainrelay.store.mlflow.registered_model import RegisteredModel

    return RegisteredModel(Connection.from_environment(), name)
