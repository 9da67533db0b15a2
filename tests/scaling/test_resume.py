import pytest
import torch

from tests.faults.scene import resumed_from
from tests.scaling.support import SMOOTH, TRY_THE_LOSS, assert_close, in_legs, ranked
from tests.training.support import assert_exact, key, own, values


def leg(processes, strategy="ddp"):
    return f"train.processes={processes}", f"train.strategy={strategy}"


@pytest.mark.parametrize(
    "legs",
    [
        [leg(2), leg(1)],
        [leg(1), (*leg(2), TRY_THE_LOSS)],
        [leg(2, "fsdp"), leg(1)],
        [leg(1), (*leg(2, "fsdp"), TRY_THE_LOSS)],
        [leg(3), leg(2, "fsdp"), leg(3, "fsdp"), leg(2)],
    ],
    ids=lambda legs: " to ".join(
        "".join(part.partition("=")[2] for part in each[:2]) for each in legs
    ),
)
def test_other_processes_go_on_to_the_same_weights(project, legs):
    stops = [6, 9, 12][: len(legs) - 1]
    run = in_legs(project, *SMOOTH, stops=stops, legs=legs, hooks=[ranked("Average")])
    alone = project.train(*SMOOTH, key("train.hooks", [ranked("Average")])).run
    assert resumed_from(run) == [None, *stops]
    assert_close(run, alone)
    for curve in ("train/loss", "val/loss", "val/accuracy"):
        assert values(run, curve) == pytest.approx(values(alone, curve), rel=1e-4)


def test_rows_that_span_several_shards_go_to_other_processes(project):
    legs = [leg(1), leg(3, "fsdp"), leg(2, "fsdp"), leg(1)]
    # Two rows of a square weight fit in a shard, and not one row of the optimizer's widest.
    small = [ranked("Traffic", shard_bytes=96)]
    overrides = *SMOOTH, "train.epochs=1", "checkpoint.every.steps=100"
    run = in_legs(project, *overrides, stops=[2, 4, 6], legs=legs, hooks=small)
    assert_close(run, project.train(*overrides).run)


def test_a_layer_that_a_hook_unfroze_goes_to_another_strategy(project):
    unfreeze = [own("Unfreeze", model="$model", optimizer="$optimizer", step=3)]
    overrides = *SMOOTH, "model.target=user_code:Plain", "train.freeze=body"
    legs = [leg(2), leg(3, "fsdp"), leg(2)]
    run = in_legs(project, *overrides, stops=[6, 11], legs=legs, hooks=unfreeze)
    assert_close(run, project.train(*overrides, key("train.hooks", unfreeze)).run)


CASES = {
    "a hook with state of each rank's own": ([], [ranked("Memory"), ranked("Average")]),
    "a body that is unfrozen": (
        ["train.freeze=body"],
        [own("Unfreeze", model="$model", optimizer="$optimizer", step=9)],
    ),
    "fp16, clipping, accumulation and an average": (
        [
            *("train.precision=fp16", "train.clip_norm=1", "train.accumulate=2", "train.ema=true"),
            *("data.batch_size=17", key("objective", own("Spiky", dtype="float16"))),
            "train.epochs=7",
        ],
        [],
    ),
    "a stream": (["data.train={target: 'user_code:Rewinding', args: null}"], []),
    "tied weights": (
        [
            *("model.target=user_code:Tied", "data.collate={ref: 'ranked:padded'}"),
            *(key(f"data.{each}", None) for each in ("train", "val")),
            key("data.train", own("sentences", count=50)),
            "train.ema=true",
        ],
        [],
    ),
    "a layer that only some ranks use": (["model.target=ranked:Routed"], []),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_a_resume_is_exact_with(project, three, case):
    overrides, hooks = CASES[case]
    assert_exact(project, *three, *overrides, hooks=hooks, at=[4, 11])


@pytest.mark.gpu
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_a_resume_is_exact_over_nccl(project, strategy):
    if (count := min(torch.cuda.device_count(), 3)) < 2:
        pytest.skip("it needs two CUDA devices")
    on_gpus = "train.device=cuda", "train.deterministic=true", "train.ema=true"
    assert_exact(project, *leg(count, strategy), *on_gpus, at=[4, 11])
