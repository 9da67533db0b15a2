"""What a run's jobs ask of Slurm, and whether the cluster's nodes can use the run's store."""

import logging
import os
import re
import shutil
import socket
from pathlib import Path
from urllib.parse import urlsplit

from trainrelay.disk import dirs
from trainrelay.errors import Preempted, UsageError
from trainrelay.process.job import Job, R, Resources, SlurmAllocation
from trainrelay.process.launchers.slurm import commands
from trainrelay.process.launchers.slurm.submit import try_submitting
from trainrelay.recipe.load import LoadedRecipe
from trainrelay.recipe.schema import Recipe
from trainrelay.runs.context import RunContext
from trainrelay.store.outage_retry import without_retry

log = logging.getLogger(__name__)

_LOOPBACK = re.compile(r"localhost|127(\.\d+){3}|::1|0\.0\.0\.0")
_CPU_OPTIONS = {"cpus-per-task", "cpus-per-gpu"}


def has_slurm() -> bool:
    return shutil.which("sbatch") is not None


def training_resources(context: RunContext, recipe: Recipe) -> Resources:
    """The job of the attempt that `context` has claimed. It ends those of earlier attempts."""
    assert context.attempt is not None
    *earlier, name = (_name(context, f"attempt-{n + 1}") for n in range(context.attempt))
    allocation = _allocation(context.loaded, recipe, name, trains=True)
    _get_ready(context, recipe)
    train = recipe.train
    return Resources(
        "slurm", train.processes, train.device, allocation._replace(supersedes=earlier)
    )


def run_device_job(context: RunContext, job: Job[R], what: str, stored: bool = False) -> R:
    """Run a quiet job that may need a GPU: on one node under Slurm, and otherwise here.

    With `stored` the user cannot override the recipe, so a machine without Slurm runs it itself.
    """
    recipe = context.recipe
    if recipe.train.engine != "slurm":
        return context.run_quiet_job(job, what)
    if stored and not has_slurm():
        log.info("the run trained under Slurm, and there is no sbatch here, so it is scored here")
        return context.run_quiet_job(job, what)
    allocation = _allocation(context.loaded, recipe, _name(context, job.name), trains=False)
    _get_ready(context, recipe)
    while True:
        try:
            return context.run_quiet_job(job, what, Resources("slurm", slurm=allocation))
        except Preempted as error:
            log.info("%s; submitting it again", error)


def try_allocation(loaded: LoadedRecipe, recipe: Recipe) -> None:
    """Raise what the first attempt would be refused for, and submit nothing."""
    _check_cluster(recipe, store_uri_here())
    try_submitting(_allocation(loaded, recipe, "check", trains=True))


def store_uri_here() -> str:
    return os.environ.get("MLFLOW_TRACKING_URI") or "sqlite://"


def why_unshared(store_uri: str) -> str | None:
    """Why no other machine can use the MLflow store at this address."""
    if store_uri.startswith("sqlite"):
        return "is an SQLite file, which several machines cannot safely write to"
    if _LOOPBACK.fullmatch(urlsplit(store_uri).hostname or ""):
        return "has an address that only this machine can reach"
    return None


def _get_ready(context: RunContext, recipe: Recipe) -> None:
    connection = getattr(without_retry(context.run), "connection", None)
    _check_cluster(recipe, connection.uri if connection else "")  # The folder store has none.
    if not recipe.train.slurm.folder:
        dirs.make_home()


def _check_cluster(recipe: Recipe, store_uri: str) -> None:
    if not (has_slurm() and shutil.which("srun")):
        raise UsageError(
            "train.engine is slurm, but sbatch and srun are not on the PATH; run trainrelay on a "
            "login node of the cluster, or set train.engine=torchrun"
        )
    if problem := why_unshared(store_uri):
        hosts = {_short(host) for host in commands.hosts(recipe.train.slurm.partition)}
        if others := sorted(hosts - {_short(socket.gethostname()), "localhost"}):
            raise UsageError(
                f"a Slurm job may run on {others[0]}, and the store {problem}; "
                "set MLFLOW_TRACKING_URI to a server that every node can reach"
            )


def _allocation(loaded: LoadedRecipe, recipe: Recipe, name: str, trains: bool) -> SlurmAllocation:
    """A job that does not train gets one node, and one process's share of its GPUs and CPUs."""
    slurm, processes = recipe.train.slurm, recipe.train.processes if trains else 1
    nodes = slurm.nodes_for(processes) if trains else 1
    gpus = slurm.gpus_per_node if trains else min(slurm.gpus_per_node, 1)
    cpus = (slurm.cpus_per_process or 1 + recipe.data.workers) * processes // nodes
    asked = {
        "partition": slurm.partition,
        "time": slurm.minutes,
        "gpus-per-node": gpus and (f"{slurm.gpu_type}:{gpus}" if slurm.gpu_type else gpus),
        "cpus-per-task": None if _CPU_OPTIONS & slurm.options.keys() else cpus,
    }
    options = {key: value for key, value in asked.items() if value} | slurm.options
    if not trains and nodes < slurm.nodes_for(recipe.train.processes):
        options.pop("nodelist", None)  # A job must use every node that it names.
    chosen = slurm.folder and loaded.folders[0] / Path(slurm.folder).expanduser()
    folder = chosen or dirs.home() / "slurm"
    return SlurmAllocation(name, folder, nodes, slurm.seconds_to_save, options)


def _name(context: RunContext, purpose: str) -> str:
    recipe = re.sub(r"[^A-Za-z0-9_-]", "_", context.recipe.name)[:40]
    return f"{recipe}.{purpose}.{context.run.run_id}."


def _short(host: str) -> str:
    return host.partition(".")[0]
