"""Ranks on a Ray cluster. `launch` is the driver, and Ray Train places each `run_worker`.

A worker supervises one rank. The rank is a child of its own, because it needs a main thread for
signals, a fixed hash seed, and a process that can fork loader workers.
"""

import logging
import os
import pickle
import time
from collections import deque
from contextlib import ExitStack, nullcontext
from functools import partial
from threading import Event, Thread
from typing import Any, NamedTuple

from trainrelay import __version__, extras
from trainrelay.disk.scratch import scratch_folder
from trainrelay.distributed.communicator import RankInfo
from trainrelay.errors import Interrupted, Killed, RankLost, TrainrelayError, UsageError
from trainrelay.process import child, fork_server
from trainrelay.process.job import Job, Resources
from trainrelay.process.launchers.rank_reports import (
    POLL_SECONDS,
    RankMessage,
    RankReports,
    catch_stop_signals,
)
from trainrelay.process.supervise import Supervisor

log = logging.getLogger(__name__)


def launch(job: Job[Any], resources: Resources) -> Any:
    """The workers belong to this process's Ray job, so Ray ends them when it ends."""
    with ExitStack() as stack:
        ray = _connect(resources, stack)
        node = ray.get_runtime_context().get_node_id()
        here = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(node, soft=False)
        mailbox = ray.remote(Mailbox).options(num_cpus=0, scheduling_strategy=here).remote()
        environment = {k: v for k, v in os.environ.items() if k.startswith("MLFLOW_")}
        request = WorkerRequest(pickle.dumps(job), job.module, environment, node, __version__)
        trainer = _trainer(ray, resources, partial(run_worker, request, mailbox), stack)
        reports = RankReports(resources.processes, RankLost("a Ray worker ended without a word"))
        stop_signals = catch_stop_signals()
        fit = Thread(target=_fit, args=(trainer, reports), daemon=True)
        fit.start()
        has_begun = has_ended = False
        while not (reports.complete or has_ended):
            time.sleep(POLL_SECONDS)
            has_ended = not fit.is_alive()
            for rank, message in ray.get(mailbox.take_all.remote(bool(stop_signals))):
                has_begun = True
                reports.add(rank, message)
            if stop_signals and not has_begun:
                raise Interrupted(stop_signals[0])
        return reports.result()


def without_dashboard() -> Any:
    """A context for the start of a head node.

    With the dashboard off, Ray still starts its process, only for usage statistics. That asks the
    clouds' metadata addresses which cloud it is on, even with the statistics off too.
    """
    from unittest import mock

    return mock.patch("ray._private.node.Node.start_api_server")


def _connect(resources: Resources, stack: ExitStack) -> Any:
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
        options |= {"num_cpus": resources.processes, "object_store_memory": 128 << 20}
    try:
        ray.init(address, **options)
    except (ConnectionError, ValueError) as error:
        raise TrainrelayError(f"cannot join the Ray cluster at {address}: {error}") from None
    stack.callback(ray.shutdown)
    gpus = int(ray.cluster_resources().get("GPU", 0))
    if address == "local" and _uses_gpus(ray, resources) and gpus < resources.processes:
        raise UsageError(
            f"train.processes is {resources.processes}, but Ray sees {gpus} GPUs here; "
            "set RAY_ADDRESS to a cluster that has enough, or train.device to cpu"
        )
    return ray


def _uses_gpus(ray: Any, resources: Resources) -> bool:
    if resources.device == "auto":
        return bool(ray.cluster_resources().get("GPU"))
    return resources.device != "cpu"


def _trainer(ray: Any, resources: Resources, function: Any, stack: ExitStack) -> Any:
    use_gpu = _uses_gpus(ray, resources)
    kind = "GPU" if use_gpu else "CPU"
    free = ray.available_resources().get(kind, 0)
    if free < resources.processes:
        log.info("waiting for Ray to have %d %ss free; it has %d", resources.processes, kind, free)
    return ray.train.torch.TorchTrainer(
        lambda: function(),  # Ray Train looks at its parameters and its name
        torch_config=_supervising_config(ray),
        scaling_config=ray.train.ScalingConfig(num_workers=resources.processes, use_gpu=use_gpu),
        run_config=ray.train.RunConfig(
            # Ray stores no checkpoint there, so the nodes need not share it.
            storage_path=str(stack.enter_context(scratch_folder("ray"))),
            # The flow owns retries. A restart here would go on under the same attempt's number.
            failure_config=ray.train.FailureConfig(max_failures=0, max_preemption_failures=0),
        ),
    )


def _supervising_config(ray: Any) -> Any:
    """The ranks are the workers' children, and only they need a process group and a GPU."""

    class SupervisingConfig(ray.train.torch.TorchConfig):  # type: ignore[misc]
        # Ray's own sets the worker's device, and the context for that takes memory from the rank.
        train_func_context = nullcontext

    return SupervisingConfig(backend="gloo")


def _fit(trainer: Any, reports: RankReports) -> None:
    try:
        trainer.fit()
    except Exception as error:
        reports.launcher_error = Killed(f"a Ray worker was lost\n{error}")


class WorkerRequest(NamedTuple):
    job: bytes
    job_module: str
    environment: dict[str, str]
    """Not in Ray's runtime environment, which its dashboard shows: it may hold a password."""
    driver_node: str
    version: str


class Mailbox:
    """A Ray actor that carries messages to the driver, and its request to stop to the workers."""

    def __init__(self) -> None:
        self._messages: list[RankMessage] = []
        self._stop = False

    def put(self, messages: list[RankMessage]) -> bool:
        """Returns whether the run has been asked to stop."""
        self._messages += messages
        return self._stop

    def take_all(self, stop: bool) -> list[RankMessage]:
        messages, self._messages, self._stop = self._messages, [], stop
        return messages


def run_worker(request: WorkerRequest, mailbox: Any) -> None:
    import ray.train.torch

    rank = RankInfo.from_environment(gpu=ray.train.torch.get_device().index or 0)
    outbox: deque[RankMessage] = deque()
    child.connect(lambda message: outbox.append((rank.global_rank, message)))
    child.heartbeat()
    stop, node = Event(), ray.get_runtime_context().get_node_id()
    supervisor = Thread(target=_supervise_rank, args=(request, rank, node, stop))
    supervisor.start()
    while supervisor.is_alive() or outbox:
        supervisor.join(POLL_SECONDS)
        if ray.get(mailbox.put.remote([outbox.popleft() for _ in range(len(outbox))])):
            stop.set()


def _supervise_rank(request: WorkerRequest, rank: RankInfo, node: str, stop: Event) -> None:
    try:
        _check_node(request, rank, node)
        os.environ.update(request.environment)
        fork_server.start(import_ahead=())
        supervisor = Supervisor(f"the training process of rank {rank.global_rank}", stop=stop)
        result = supervisor.run(Job(_run_rank, request.job, rank), preload=request.job_module)
        child.send(child.JobResult(result))
    except BaseException as error:
        child.send(child.as_failure(error))
    fork_server.stop()
    child.send(child.Exited())


def _check_node(request: WorkerRequest, rank: RankInfo, node: str) -> None:
    if request.version != __version__:
        raise UsageError(
            f"the Ray node of rank {rank.global_rank} has trainrelay {__version__}, and the run "
            f"was started with {request.version}; install the same release on every node"
        )
    store = request.environment.get("MLFLOW_TRACKING_URI", "sqlite")
    if node != request.driver_node and store.startswith("sqlite"):
        raise UsageError(
            f"rank {rank.global_rank} is on another Ray node, which cannot use a store that is "
            "a file on this one; set MLFLOW_TRACKING_URI to a server that every node can reach"
        )


def _run_rank(job: bytes, rank: RankInfo) -> Any:
    child.rank = rank
    return pickle.loads(job).run()
