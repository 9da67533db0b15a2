"""The examples of docs/own-code.md, as they are written."""

import runpy

import onnx
import pytest
import torch

from tests.harness.commands import preload
from tests.harness.own_code import function, survive_a_kill
from tests.harness.project import assert_same_state, state_of
from trainrelay.checkpoint.protocol.history import read_history
from trainrelay.runs.report import describe


@pytest.mark.slow
def test_the_plain_loop_goes_through_kill_resume_export_and_promotion(examples):
    survive_a_kill(examples, "plain")
    assert_same_state(examples.run(), examples.train(*function("plain"), id="whole").run)


@pytest.mark.slow
def test_the_sweep_promotes_only_the_winner_and_lora_adapts_it(examples, monkeypatch):
    preload("peft")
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
