import pytest

from trainrelay.check.launch import rehearse
from trainrelay.check.verdict import StageEndState, judge_resume
from trainrelay.recipe.load import load

CODE = """
import time
import numpy as np, torch, tiny

calls = 0

class LateCounter(tiny.Net):
    steps = 0
    def forward(self, x):
        self.steps += self.training
        return super().forward(x) * (2 if self.steps > 1000 else 1)

class GlobalCounter(tiny.Net):
    def forward(self, x):
        global calls
        calls += self.training
        return super().forward(x)

class Harmless(tiny.Net):
    def __init__(self):
        super().__init__()
        self.register_buffer("steps", torch.zeros(()))
        self.cache_hits = 0
    def forward(self, x):
        if self.training:
            self.steps += 1
            self.cache_hits += 1
            self.clock, self.last = time.time(), x.detach()
        return super().forward(x)

class NoisyNet(tiny.Net):
    def __init__(self, seed=0):
        super().__init__()
        self.rng = np.random.default_rng(seed)
    def forward(self, x):
        return super().forward(x + self.rng.normal() if self.training else x)

class LateNoise(tiny.Net):
    rng = None
    def forward(self, x):
        self.rng = self.rng or np.random.default_rng(0)
        return super().forward(x + self.rng.normal() if self.training else x)

class Noisy(tiny.Points):
    def __init__(self):
        super().__init__()
        self.rng = np.random.default_rng()
    def __getitem__(self, index):
        return self.points[index] + self.rng.normal(), self.labels[index]

class History:
    def __init__(self):
        self.seen = []
    def after_validation(self, training):
        self.seen.append(training.metrics["loss"])

def loop(run, seeded=True):
    optimizer = torch.optim.SGD(run.model.parameters(), lr=0.1)
    checkpointer = run.checkpointer({"model": run.model, "optimizer": optimizer})
    for step in range(checkpointer.restore(), 10**9):
        if seeded:
            checkpointer.reseed(step)
        run.model(torch.randn(4, 6)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        if run.save_is_due(step + 1):
            checkpointer.save(step + 1)

def in_folder(run):
    for step in range(run.step + 1, 10**9):
        (run.folder / "clock").write_text(str(time.time()))
        run.commit(step)

def never_saves(run):
    return run.model
"""


@pytest.fixture
def check(project):
    project.write("mine.py", CODE)
    return lambda *overrides: rehearse(load(project.recipe, ["export.formats=[]", *overrides]))


@pytest.mark.parametrize(
    ("override", "lost", "says"),
    [
        ("model.target=mine:LateCounter", "model.steps", "6 without a stop, 3 after the resume"),
        ("model.target=mine:GlobalCounter", "mine.calls", "the weights agree so far"),
        ("model.target=mine:LateNoise", "model.rng", "a generator that starts again"),
        ("model={target: mine:NoisyNet, args: {seed: null}}", "model.rng", "with no seed"),
        ("train.hooks=[{target: mine:History}]", "len(train.hooks.0.seen)", "3 without a stop"),
    ],
)
def test_state_that_a_resume_would_lose_is_named(check, override, lost, says):
    verdict = check(override).resumes["train"]
    assert verdict.exact is False
    assert lost in verdict.lost
    assert says in verdict.text


def test_sound_code_raises_no_alarm(check):
    found = check(
        "model.target=mine:Harmless",
        "data.train.target=mine:Noisy",
        "data.workers=2",
        "train.ema=true",
        "train.epochs=1000000",
        "train.scheduler={target: torch.optim.lr_scheduler:ReduceLROnPlateau}",
        "stages=[{name: head, train: {freeze: body}}, {name: short, train: {steps: 2}}]",
    )
    assert {name: each.exact for name, each in found.resumes.items()} == {
        "head": True,
        "short": True,
    }


@pytest.mark.parametrize(
    ("function", "exact"),
    [
        ("{target: mine:loop}", True),
        ("{target: mine:loop, args: {seeded: false}}", False),
        ("{target: mine:in_folder}", None),
        ("{target: mine:never_saves}", None),
    ],
)
def test_a_function_is_stopped_at_its_own_checkpoints(check, function, exact):
    found = check("train.epochs=null", "train.optimizer=null", f"train.function={function}")
    assert found.resumes["train"].exact is exact


def test_it_exports_and_leaves_nothing(check, project):
    before = set(project.root.rglob("*"))
    found = check("export={formats: [onnx], output: out, checkpoints: [20]}", "promote={}")
    assert [report["passed"] for report in found.exports] == [True]
    assert set(project.root.rglob("*")) == before


def test_runs_that_need_not_agree_are_no_failure():
    runs = [StageEndState(True, 6, {"model/w": digest}, {}) for digest in "abc"]
    assert judge_resume(*runs, repeatable=False).exact is None
    assert judge_resume(*runs, repeatable=True).exact is False
