"""Kills runs at seeded random times, and compares each with a run that was left alone.

docs/failures.md has the method and the result. Exits with 1 unless every kill was harmless.
"""

import argparse
import json
import logging
import multiprocessing
import os
import random
import shutil
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import psutil

from trainrelay import telemetry
from trainrelay.errors import Killed
from trainrelay.flows.pipeline import run_pipeline
from trainrelay.flows.task_set import PLAIN_TASKS
from trainrelay.process import fork_server
from trainrelay.process.job import Job
from trainrelay.process.launch import run_job
from trainrelay.recipe.load import load
from trainrelay.runs import lifecycle
from trainrelay.store.lookup import default_store

BASE = """\
name: soak
model: {target: soak_code:Net}
data:
  train: {target: soak_code:Images}
  val: {target: soak_code:Images, args: {count: 24, seed: 1}}
  batch_size: 8
train:
  epochs: 5
  optimizer: {target: torch.optim:AdamW, args: {lr: 0.01}}
checkpoint:
  every: {steps: 3}
export: {formats: []}
"""
SCHEDULERS = "torch.optim.lr_scheduler"
RECIPES = {
    "one cycle": [
        f"train.scheduler={{target: {SCHEDULERS}:OneCycleLR, "
        "args: {max_lr: 0.02, total_steps: $total_steps}}",
        "checkpoint.keep.last=1",
    ],
    "workers and EMA": [
        "data.workers=1",
        "train={accumulate: 2, clip_norm: 1, ema: 0.9}",
        "checkpoint.every={steps: null, overhead: 0.5}",
    ],
    "fp16 and plateau": [
        "train={precision: fp16, channels_last: true}",
        f"train.scheduler={{target: {SCHEDULERS}:ReduceLROnPlateau, args: {{patience: 0}}}}",
        "monitor={every: {steps: 6}, patience: 6}",
    ],
    "two stages": ["stages=[{train: {epochs: 2, freeze: [body]}}, {train: {epochs: 3}}]"],
    "stream and hook": [
        "data.train={target: soak_code:Stream}",
        "train.hooks=[{target: soak_code:Cooling}]",
    ],
    "several threads": ["model={target: soak_code:Wide}", "train.optimizer.args.lr=0.001"],
}
VICTIMS = ("trainer", "flow", "all")
MOST_KILLS_A_RUN = 4
GAVE_UP = 75


def train(recipe, overrides, id):
    """What `trainrelay run` does, without Prefect."""
    try:
        run_pipeline(lifecycle.open_run(default_store(), load(recipe, overrides), id), PLAIN_TASKS)
    except Killed:
        sys.exit(GAVE_UP)


class Soak:
    def __init__(self, recipe):
        self.recipe = recipe
        fork_server.start()
        (self.server,) = psutil.Process().children()
        self.victims, self.resumes = Counter(), Counter()

    def start(self, name, id):
        arguments = self.recipe, RECIPES[name], id
        flow = multiprocessing.get_context("fork").Process(target=train, args=arguments)
        flow.start()
        return flow

    def left_alone(self, name, id):
        """The run's outcome, and the seconds that it took."""
        started, flow = time.monotonic(), self.start(name, id)
        flow.join()
        if flow.exitcode:
            sys.exit(f"the recipe {name} fails with no kill")
        seconds = time.monotonic() - started
        return outcome(id)[0], seconds

    def killed(self, name, id, plan):
        """Returns the number of kills that came before the run's end, and what went wrong."""
        flow, kills = self.start(name, id), 0
        for delay, victim in plan:
            flow.join(delay)
            if flow.exitcode not in (None, GAVE_UP):
                break
            if flow.exitcode is None:
                self.kill(flow, victim)
                kills += 1
            if flow.exitcode in (GAVE_UP, -9):
                flow = self.start(name, id)
        flow.join()
        if flow.exitcode == GAVE_UP:
            flow = self.start(name, id)
            flow.join()
        _, left = psutil.wait_procs(self.server.children(recursive=True), timeout=60)
        if flow.exitcode or left:
            return kills, {"exit code": flow.exitcode, "processes left": len(left)}
        facts, resumed_from = outcome(id)
        self.resumes.update("a checkpoint" if step else "step 0" for step in resumed_from[1:])
        return kills, facts

    def kill(self, flow, victim):
        keepers, everyone = (
            self.server.children(),
            self.server.children(recursive=True),
        )
        trainers = [each for each in everyone if _parent(each) in keepers]
        if victim == "trainer" and not trainers:
            victim = "flow"
        if victim != "trainer":
            flow.kill()
        for process in {"trainer": trainers, "flow": [], "all": everyone}[victim]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        if victim != "trainer":
            flow.join()
        self.victims[victim] += 1


def _parent(process):
    with suppress(psutil.NoSuchProcess):
        return process.parent()
    return None


def outcome(id):
    # In a child, because an open SQLite connection must not be inherited by the forks.
    # The function is only named here, so that this process never imports torch.
    function = SimpleNamespace(__module__="soak_code", __qualname__="outcome")
    return run_job(Job(function, id), what="the comparison")


def soak(folder, total, seed):
    shutil.copy(Path(__file__).with_name("soak_code.py"), folder)
    (folder / "soak.yaml").write_text(BASE)
    runs, chance, harmless = Soak(folder / "soak.yaml"), random.Random(seed), 0
    runs.left_alone("one cycle", "warm-up")
    for index, name in enumerate(RECIPES):
        expected, seconds = runs.left_alone(name, name)
        left, number = len(range(index, total, len(RECIPES))), 0
        while left:
            id = f"{name} {(number := number + 1)}"
            plan = [
                (chance.uniform(0, seconds), chance.choice(VICTIMS))
                for _ in range(min(left, MOST_KILLS_A_RUN))
            ]
            kills, found = runs.killed(name, id, plan)
            left -= kills
            if found != expected and not kills:
                sys.exit(f"{id} differs with no kill: {found}, not {expected}")
            harmless += kills * (found == expected)
            verdict = "same" if found == expected else f"DIFFERS: {found}, not {expected}"
            print(f"{id}: {kills} kills, {verdict}", flush=True)
            # The machine's load may change. This keeps the kills spread over the whole run.
            seconds *= {0: 0.8, MOST_KILLS_A_RUN: 1.25}.get(kills, 1)
    print(json.dumps({"killed": runs.victims, "later attempts began at": runs.resumes}))
    print(f"{harmless} of {total} kills changed nothing")
    return harmless == total


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    folder = Path(tempfile.mkdtemp(prefix="trainrelay-soak-"))
    for name in [name for name in os.environ if name.startswith("MLFLOW_")]:
        del os.environ[name]
    os.environ.update(telemetry.OFF, TRAINRELAY_HOME=str(folder / "home"), OMP_NUM_THREADS="2")
    logging.getLogger("trainrelay").setLevel(logging.ERROR)
    import mlflow.store.model_registry.sqlalchemy_store
    import mlflow.store.tracking.sqlalchemy_store  # noqa: F401  (once, and not in every fork)

    if not soak(folder, options.kills, options.seed):
        sys.exit(f"the runs are kept in {folder}")
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
