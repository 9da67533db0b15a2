"""Real kills. Each run is compared with an uninterrupted twin: state, best checkpoint and curves.

A default epoch has 7 steps, so 7 and 14 are boundaries, and 6 is just before the short batch.
"""

import math

import pytest
import torch

from tests.harness.devices import EACH_DEVICE
from tests.harness.project import state_of
from tests.training.support import assert_exact, key, own, scheduler, steps, values


@pytest.fixture(params=EACH_DEVICE)
def device(request):
    return f"train.device={request.param}", "train.deterministic=true"


def test_fp32_with_workers_and_a_weighted_sampler(project, device):
    run = assert_exact(
        project,
        *device,
        key("data.sampler", own("balanced", dataset="$dataset")),
        scheduler("MultiStepLR", "epoch", milestones=[1, 2]),
        at=[3, 6, 11],
        then=["data.workers=2"],
    )
    assert values(run, "train/lr") == pytest.approx([0.02] * 6 + [0.002] * 6 + [0.0002] * 6)


def test_fp16_with_skipped_steps_accumulation_clipping_and_ema(project, device):
    run = assert_exact(
        project,
        *device,
        key("objective", own("Spiky", dtype="float16")),
        key("train", {"precision": "fp16", "accumulate": 2, "clip_norm": 0.5, "ema": 0.9}),
        scheduler("OneCycleLR", max_lr=0.05, total_steps="$total_steps"),
        at=[6, 14],
    )
    state = state_of(run)
    updates = state["optimizer"]["state"][0]["step"]
    assert 5 < updates < 21
    assert state["scaler"]["scale"] == 2.0 ** (16 - (21 - updates))
    assert len(steps(run, "train/loss")) < 21, "no loss was infinite"
    assert all(map(math.isfinite, values(run, "train/loss")))


@pytest.mark.parametrize("precision", ["bf16", "fp32"])
def test_channels_last_with_frozen_modules_and_parameter_groups(project, device, precision):
    phases = [
        {"target": "torch.optim.lr_scheduler:LinearLR", "args": {"total_iters": 4}},
        {"target": "torch.optim.lr_scheduler:CosineAnnealingLR", "args": {"T_max": 8}},
    ]
    grouped = {"model": "$model", "lr": 0.02, "layer_decay": 0.5, "fused": precision == "bf16"}
    run = assert_exact(
        project,
        *device,
        key("model", own("Convolutional")),
        key("data", {"train": own("images", count=30), "val": own("images", count=10)}),
        key("objective", own("Spiky", dtype="bfloat16" if precision == "bf16" else "float32")),
        key("train", {"precision": precision, "channels_last": True, "freeze": "stem"}),
        key("train.optimizer", {"target": "trainrelay.model_zoo.optim:grouped", "args": grouped}),
        scheduler("SequentialLR", schedulers=phases, milestones=[4]),
        at=[2, 7],
    )
    state = state_of(run)
    assert len(state["optimizer"]["param_groups"]) > 2
    assert state["model"]["stem.1.num_batches_tracked"] == 0
    assert state["model"]["body.1.num_batches_tracked"] == 12


def test_compiled_model_with_tied_weights(project, device):
    # Inductor's compiler takes half a minute on the CPU, and is what a GPU user runs.
    backend = "aot_eager" if "train.device=cpu" in device else "inductor"
    data = own("sentences", count=24, longest=2)
    run = assert_exact(
        project,
        *device,
        key("model", own("Tied")),
        key("data", {"train": data, "val": data}),
        key("train", {"compile": {"backend": backend}, "ema": True}),
        at=[4],
    )
    for name in ("model", "ema"):
        weights = state_of(run)[name]
        assert list(weights) == ["embedding.weight", "head.weight"]
        assert torch.equal(*weights.values())


def test_collate_of_varying_lengths_with_a_plateau_and_validation_by_steps(project):
    run = assert_exact(
        project,
        key("model", own("Tied")),
        key("data", {"train": own("sentences", count=50), "val": own("sentences", count=10)}),
        "data.collate={ref: 'user_code:pad'}",
        key("objective", own("Scripted", scores=[1, 2, 2, 1, 0, 3, 3])),
        "monitor.every.steps=3",
        scheduler("ReduceLROnPlateau", patience=1, factor=0.5),
        at=[9, 13],
        then=["data.workers=1"],
    )
    assert steps(run, "val/score") == [3, 6, 9, 12, 15, 18, 21]
    assert values(run, "train/lr") == [0.02] * 12 + [0.01] * 9


def test_hooks_with_state(project):
    run = assert_exact(project, hooks=[own("Meddler")], at=[7, 10, 20])
    state = state_of(run)
    assert state["hook.0"]["events"] == [7, 14, 21, "end"]
    assert state["model"]["body.1.num_batches_tracked"] == 9
    assert steps(run, "drift") == list(range(1, 22))


def test_hook_that_adds_a_parameter_group(project):
    unfreeze = own("Unfreeze", model="$model", optimizer="$optimizer", step=5)
    run = assert_exact(project, "train.freeze=body", "train.ema=0.9", hooks=[unfreeze], at=[3, 9])
    counts = [int(each["step"]) for each in state_of(run)["optimizer"]["state"].values()]
    assert counts == [21] * 2 + [16] * 4


def test_lazy_modules_and_a_data_set_with_its_own_generator(project):
    overrides = key("model", own("lazy")), key("data.train", own("OwnGenerator"))
    assert_exact(project, *overrides, at=[3, 9], then=["data.workers=3"])


@pytest.mark.parametrize(("kind", "workers"), [("Stream", 2), ("Rewinding", 1), ("Finishing", 0)])
def test_iterable_data_set(project, caplog, kind, workers):
    caplog.set_level("INFO", "trainrelay")
    data = key("data", {"train": own(kind), "val": own(kind, count=30)})
    run = assert_exact(project, data, at=[7, 10], then=[f"data.workers={workers}"])
    assert steps(run, "val/loss") == [7, 14, 21]
    assert ("by replay: 3 batches" in caplog.text) == (kind == "Stream")


def test_generators_of_the_model_the_objective_and_a_hook(project):
    parts = key("model", own("jittering_model")), key("objective", own("JitteringObjective"))
    assert_exact(project, *parts, "train.epochs=1", hooks=[own("JitteringHook")], at=[2, 4])
