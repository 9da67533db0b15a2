"""The examples of docs/own-code.md, as they are written."""

import runpy

import onnx
import pytest
import torch

from tests.harness import pages
from tests.harness.project import assert_same_state, state_of
from trainrelay.checkpoint.protocol.history import read_history
from trainrelay.cli.commands.init import init
from trainrelay.runs.report import describe

DYING = """
import os, signal, sys
import my_code

class Net(my_code.Net):
    calls = 0

    def forward(self, x):
        self.calls += self.training
        if self.calls == 130 and not os.path.exists("died"):
            open("died", "w").close()
            os.kill(os.getpid(), getattr(signal, os.environ.get("SIGNAL", "SIGKILL")))
        return super().forward(x)
"""
CRASHING = ["model.target=dying:Net", "checkpoint.every.steps=20"]


@pytest.fixture
def examples(project):
    project.recipe.unlink()
    init(project.folder)
    for name, text in (pages.files("own-code.md") | {"dying.py": DYING}).items():
        project.write(name, text)
    return project


def function(kind):
    return [f"train.function.target={kind}:train", "train.function.args.steps=200"]


@pytest.mark.parametrize("kind", ["plain", "with_lightning", "with_trainer"])
@pytest.mark.slow
def test_each_kind_goes_through_kill_resume_export_and_promotion(examples, kind):
    examples.recipe = examples.folder / "plain.yaml"
    report = examples.flow(*CRASHING, *function(kind))
    assert [each["resumed_from"] for each in report["attempts"]] in ([None, 120], [None, 100])
    assert report["step"] == 201
    assert report["metrics"]["accuracy"] > 0.9
    assert [each["passed"] for each in report["exports"]] == [True]
    assert (report["version"], report["promoted"]) == (1, True)
    assert examples.run().logged()["loss"] == 200
    if kind == "plain":
        assert_same_state(examples.run(), examples.train(*function(kind), id="whole").run)
    if kind == "with_trainer":
        names = state_of(examples.run(), 200)["folder"]
        assert {name.partition("/")[0] for name in names} == {"checkpoint-200"}


@pytest.mark.parametrize("kind", ["with_lightning", "with_trainer"])
@pytest.mark.slow
def test_a_trainer_saves_when_it_is_told_to_stop(examples, kind, monkeypatch):
    from trainrelay.errors import Interrupted

    monkeypatch.setenv("SIGNAL", "SIGTERM")
    examples.recipe = examples.folder / "plain.yaml"
    with pytest.raises(Interrupted):
        examples.train(*CRASHING, *function(kind))
    assert describe(examples.run())["step"] == 130


@pytest.mark.parametrize(
    ("kind", "mistake", "message"),
    [
        ("with_lightning", ", ckpt_path=commit.checkpoint", "pass ckpt_path"),
        ("with_trainer", "resume_from_checkpoint=commit.checkpoint", "pass resume_from_checkpoint"),
    ],
)
@pytest.mark.slow
def test_a_trainer_that_would_start_again_is_stopped(examples, kind, mistake, message):
    from trainrelay.errors import CodeError

    examples.write(f"{kind}.py", pages.files("own-code.md")[f"{kind}.py"].replace(mistake, ""))
    examples.recipe = examples.folder / "plain.yaml"
    with pytest.raises(CodeError, match=message):
        examples.train(*CRASHING, *function(kind), "train.retries=1")


@pytest.mark.slow
def test_the_sweep_promotes_only_the_winner_and_lora_adapts_it(examples, monkeypatch):
    flows = examples.flows
    monkeypatch.chdir(examples.folder)
    winner = runpy.run_path("sweep.py")["sweep"]([1e-5, 1e-2])
    assert winner["id"].endswith("-0.01")
    assert (winner["version"], winner["promoted"], len(winner["attempts"])) == (1, True, 1)
    versions = [describe(examples.store.run(each))["version"] for each in examples.store.search()]
    assert sorted(versions, key=bool) == [None, 1]

    report = flows.run("lora.yaml", id="lora")
    assert report["promoted"]
    base, run = state_of(examples.run(winner["run_id"]), "best")["model"], examples.run("lora")
    adapted = state_of(run, read_history(run).best)["model"]
    assert torch.equal(adapted["base_model.model.2.base_layer.weight"], base["2.weight"])
    assert adapted["base_model.model.2.lora_B.default.weight"].abs().sum() > 0
    graph = onnx.load(report["exports"][0]["path"]).graph
    assert sum(node.op_type in ("Gemm", "MatMul") for node in graph.node) == 3
