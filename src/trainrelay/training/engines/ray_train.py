"""Ranks on a Ray cluster, placed by Ray Train. This is the driver's side."""

import logging
import os
import pickle
import signal
import threading
import time
from contextlib import ExitStack
from functools import partial
from typing import Any
from unittest import mock

from trainrelay import __version__, extras
from trainrelay.disk.scratch import scratch_folder
from trainrelay.errors import Interrupted, Killed, RankLost, TrainrelayError, UsageError
from trainrelay.recipe.schema import TrainConfig
from trainrelay.runs.context import RunContext
from trainrelay.training.engines.ray_worker import TICK, Mailbox, Order, work
from trainrelay.training.engines.reports import Reports

log = logging.getLogger(__name__)


def launch(job: str, context: RunContext, index: int, *more: Any) -> Any:
    """Each rank calls `job` with these arguments and its `Rank`. Gives the lead's result.

    The workers belong to this process's job, so Ray ends them when it ends.
    """
    settings = context.loaded.stages[index].recipe.train
    with ExitStack() as stack:
        ray = _connect(settings, stack)
        node = ray.get_runtime_context().get_node_id()
        here = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(node, soft=False)
        mailbox = ray.remote(Mailbox).options(num_cpus=0, scheduling_strategy=here).remote()
        environment = {k: v for k, v in os.environ.items() if k.startswith("MLFLOW_")}
        order = Order(job, pickle.dumps((context, index, *more)), environment, node, __version__)
        fit = _Fit(_trainer(ray, settings, partial(work, order, mailbox), stack))
        signals: list[int] = []
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda number, _: signals.append(number))
        fit.start()
        reports, has_begun, has_ended = Reports(settings.processes), False, False
        while not (reports.are_in or has_ended):
            time.sleep(TICK)
            has_ended = not fit.is_alive()
            for message in ray.get(mailbox.empty.remote(bool(signals))):
                has_begun = True
                reports.take(*message)
            if signals and not has_begun:
                raise Interrupted(signals[0])
        return reports.outcome(fit.failure)


def without_dashboard() -> Any:
    """Around the start of a head node.

    With the dashboard off, Ray still starts its process, only for usage statistics. That asks the
    clouds' metadata addresses which cloud it is on, even with the statistics off too.
    """
    return mock.patch("ray._private.node.Node.start_api_server")


def _connect(settings: TrainConfig, stack: ExitStack) -> Any:
    address = os.environ.get("RAY_ADDRESS") or "local"
    if "://" in address:
        raise UsageError(
            f"RAY_ADDRESS is {address}, but training must start on a node of the cluster: "
            "run trainrelay on one, with RAY_ADDRESS set to auto or to the head's HOST:PORT"
        )
    if address == "local":  # its name misleads: on any system, this keeps Ray on loopback
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    ray = extras.require("ray", "ray")
    extras.require("ray.train.torch", "ray")
    options: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
    if address == "local":
        stack.enter_context(without_dashboard())
        # Ray would hold a third of the memory for objects, and none are used.
        options |= {"num_cpus": settings.processes, "object_store_memory": 128 << 20}
    try:
        ray.init(address, **options)
    except (ConnectionError, ValueError) as error:
        raise TrainrelayError(f"cannot join the Ray cluster at {address}: {error}") from None
    stack.callback(ray.shutdown)
    gpus = int(ray.cluster_resources().get("GPU", 0))
    if address == "local" and _uses_gpus(ray, settings) and gpus < settings.processes:
        raise UsageError(
            f"train.processes is {settings.processes}, but Ray sees {gpus} GPUs here; "
            "set RAY_ADDRESS to a cluster that has enough, or train.device to cpu"
        )
    return ray


def _uses_gpus(ray: Any, settings: TrainConfig) -> bool:
    if settings.device == "auto":
        return bool(ray.cluster_resources().get("GPU"))
    return settings.device != "cpu"


def _trainer(ray: Any, settings: TrainConfig, function: Any, stack: ExitStack) -> Any:
    use_gpu = _uses_gpus(ray, settings)
    kind = "GPU" if use_gpu else "CPU"
    free = ray.available_resources().get(kind, 0)
    if free < settings.processes:
        log.info("waiting for Ray to have %d %ss free; it has %d", settings.processes, kind, free)
    return ray.train.torch.TorchTrainer(
        lambda: function(),  # Ray Train looks at its parameters and its name
        # Ray's own process group is unused: the ranks are its workers' children, and make theirs.
        torch_config=ray.train.torch.TorchConfig(backend="gloo"),
        scaling_config=ray.train.ScalingConfig(num_workers=settings.processes, use_gpu=use_gpu),
        run_config=ray.train.RunConfig(
            # Ray stores no checkpoint there, so the nodes need not share it.
            storage_path=str(stack.enter_context(scratch_folder("ray"))),
            # The flow owns retries. A restart here would go on under the same attempt's number.
            failure_config=ray.train.FailureConfig(max_failures=0, max_preemption_failures=0),
        ),
    )


class _Fit(threading.Thread):
    def __init__(self, trainer: Any) -> None:
        super().__init__(name="trainrelay-ray", daemon=True)
        self.trainer = trainer
        self.failure: TrainrelayError = RankLost("a Ray worker ended without a word")

    def run(self) -> None:
        try:
            self.trainer.fit()
        except Exception as error:
            self.failure = Killed(f"a Ray worker was lost\n{error}")
