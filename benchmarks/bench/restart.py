"""From a SIGKILL of the trainer, through Prefect's retry, to the end of its next step."""

import inspect
import logging
import subprocess
import sys
import time
from functools import partial

import torch

from benchmarks.bench.results import OURS, Result, Target, interleaved
from benchmarks.bench.states import state_of
from benchmarks.bench.workloads import Images, KillOnce, bare_loop, recipe
from trainrelay import flows
from trainrelay.flows.server import embedded_prefect, hosted_flow
from trainrelay.model_zoo.digits import SmallCnn

BARE = """
import sys, time, torch
from torch import nn

{model}
model = SmallCnn()
optimizer = torch.optim.AdamW(model.parameters())
state = torch.load(sys.argv[1])
model.load_state_dict(state["model"])
optimizer.load_state_dict(state["optimizer"])
nn.functional.cross_entropy(model(torch.rand(64, 1, 8, 8)), torch.arange(64) % 10).backward()
optimizer.step()
print(time.time())
"""


def measure(scratch, quick):
    per_epoch, clock, state = 40 if quick else 2000, scratch / "clock", scratch / "state.pt"
    model = SmallCnn()
    torch.save(state_of({"model": model, "optimizer": bare_loop(model, Images(64), 1)}), state)
    # The class's text, because its module imports scikit-learn.
    script = BARE.format(model=f"from torch import Tensor\n{inspect.getsource(SmallCnn)}")

    def bare():
        started = time.time()
        return float(subprocess.check_output([sys.executable, "-c", script, state])) - started

    def ours(saved):
        hook = {"step": saved + per_epoch // 40, "file": str(clock)}
        hooks = [{"target": f"{KillOnce.__module__}:KillOnce", "args": hook}]
        file = recipe(
            scratch,
            (SmallCnn, {}),
            (Images, {"count": 64 * per_epoch}),
            train={"epochs": 1, "device": "cpu", "hooks": hooks},
            checkpoint={"every": {"steps": saved // 2}},
        )
        assert flows.run(file)["attempts"][1]["resumed_from"] >= saved // 2
        return float(clock.read_text())

    early, late = f"{OURS}, early in the epoch", f"{OURS}, late in the epoch"
    contestants = {
        "bare process": bare,
        early: partial(ours, per_epoch // 20),
        late: partial(ours, per_epoch // 20 * 19),
    }
    with embedded_prefect.prefect_server() as server:
        server.wait_until_ready()
        logging.disable()
        with hosted_flow.connected_to(server.url, server.token):
            samples = interleaved(contestants, 1 if quick else 5, warm_up=not quick)
        logging.disable(logging.NOTSET)
    targets = [Target("bare process", 0.5, name) for name in (early, late)]
    yield Result("From a kill to the next step", "ms", samples, targets, True)
