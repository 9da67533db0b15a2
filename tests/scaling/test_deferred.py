"""FSDP's ranks start from deferred weights, and train as one process does."""

import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch

from tests.distributed.test_deferred import SECOND_OF_THREE, build_deferred
from tests.harness.project import assert_same_state, state_of
from tests.scaling import large_models
from tests.scaling.support import ONE_STEP, assert_close, in_legs
from tests.training.support import key
from trainrelay.checkpoint.protocol.history import read_history
from trainrelay.checkpoint.restore import read_weights
from trainrelay.distributed import deferred

WIDE = (
    "model.target=large_models:Wide",
    "data.train.args.noise=0",
    "train.optimizer.args={lr: 0.001, eps: 0.01}",
    "train.ema=true",
)
SHARDED = "train.processes=3", "train.strategy=fsdp"


@pytest.fixture(autouse=True)
def user_code(project):
    shutil.copy(Path(large_models.__file__), project.folder)


def test_of_a_checkpoint_the_other_rows_are_read_only_if_they_are_needed(project, monkeypatch):
    run = project.train(*WIDE, *ONE_STEP).run
    latest, model = read_history(run).choose("latest"), build_deferred(large_models.Wide)
    whole = read_weights(run.files, latest)
    own = read_weights(run.files, latest, recorder=deferred.recorder_of(model))
    model.load_state_dict(own)
    assert torch.equal(model.projection, whole["projection"])
    monkeypatch.setattr("trainrelay.checkpoint.restore.read_shard", None)
    deferred.materialize(model)
    rows = SECOND_OF_THREE.of(large_models.WIDTH)
    assert torch.equal(model.first.weight[rows], whole["first.weight"][rows])


def test_a_sharded_run_trains_as_one_process_and_resumes_exactly(project, caplog):
    overrides = *WIDE, "train.epochs=null", "train.steps=3"
    run = project.train(*overrides, *SHARDED).run
    assert "holds the whole model" not in caplog.text
    assert_close(run, project.train(*overrides, id="alone").run)
    assert_same_state(run, in_legs(project, *overrides, stops=[2], legs=[SHARDED] * 2))


@pytest.mark.slow
@pytest.mark.parametrize("source", ["a.safetensors", "run:first"])
def test_a_warm_start_and_a_next_stage(project, source):
    project.use_mlflow()
    weights = state_of(project.train(*WIDE, *ONE_STEP, "seed=5", id="first").run)["model"]
    del weights["blocks.0.weight"]
    weights = {
        name: each.clone(memory_format=torch.contiguous_format) for name, each in weights.items()
    }
    safetensors.torch.save_file(weights, project.folder / "a.safetensors")
    stages = [{"name": "head", "train": {"freeze": ["blocks"]}}, {"name": "all"}]
    start = key("warm_start", {"from": source, "allow_missing": ["blocks.0"]})
    overrides = *WIDE, *ONE_STEP, start, key("stages", stages)
    assert_close(project.train(*overrides, *SHARDED).run, project.train(*overrides, id="alone").run)


@pytest.mark.parametrize(
    ("model", "reason"),
    [("ThroughNumpy", "as numpy() and data_ptr() do"), ("Pretrained", "it reads or computes them")],
)
def test_a_model_that_needs_its_values_is_built_whole(project, caplog, model, reason):
    torch.save(large_models.Wide().state_dict(), project.folder / "weights.pt")
    overrides = *WIDE, *ONE_STEP, f"model.target=large_models:{model}"
    run = project.train(*overrides, *SHARDED, "train.processes=2").run
    assert "holds the whole model" in caplog.text and reason in caplog.text
    assert_close(run, project.train(*overrides, id="alone").run)
