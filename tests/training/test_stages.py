import pytest
import torch

from tests.harness.project import assert_same_state, state_of
from tests.training.support import (
    assert_equal_tensors,
    curves,
    key,
    own,
    resume_steps,
    steps,
    values,
)
from trainrelay.checkpoint.protocol import records
from trainrelay.checkpoint.protocol.history import read_history
from trainrelay.errors import Killed


def stages(*second_hooks):
    """The first has 21 steps and its best at 7. The second has 10, and scores lower."""
    head = {
        "name": "head",
        "objective": own("Scripted", scores=[5, 4, 3]),
        "train": {"freeze": ["body"], "ema": 0.9},
    }
    cosine = {"target": "torch.optim.lr_scheduler:CosineAnnealingLR", "args": {"T_max": 10}}
    finetune = {
        "name": "finetune",
        "objective": own("Scripted", scores=[1, 2]),
        "data": {"batch_size": 10},
        "train": {"epochs": 2, "scheduler": cosine, "hooks": second_hooks},
    }
    return key("stages", [head, finetune])


def test_a_stage_starts_from_the_previous_best_and_counts_on(project):
    run = project.train(stages(own("Diary")), "checkpoint.keep.every=7").run
    assert records.results(run.info().records) == {0: (21, 7), 1: (31, 31)}
    assert_equal_tensors(torch.load(project.folder / "start-2.pt"), state_of(run, 7)["ema"])
    assert (project.folder / "diary.txt").read_text().startswith("on_start 21 0\nbefore_step 21 0")
    assert steps(run, "train/loss") == list(range(1, 32))
    assert steps(run, "val/score") == [7, 14, 21, 26, 31]
    assert values(run, "train/lr")[21::5] == pytest.approx([0.02, 0.01])
    assert read_history(run).choose("best").step == 31
    first, last = state_of(run, 21), state_of(run)
    assert not torch.equal(first["model"]["body.0.weight"], last["model"]["body.0.weight"])
    assert (
        last["model"]["body.1.num_batches_tracked"] == last["optimizer"]["state"][0]["step"] == 10
    )


def test_crashes_in_the_second_stage_repeat_nothing_of_the_first(project):
    straight = project.train(stages(), id="straight").run
    # Attempt 1 is the first stage. Attempt 2 dies before it saves, and attempt 3 after step 24.
    overrides = (
        stages(own("Kill", steps=[None, 0, 24])),
        "checkpoint.every.steps=1",
        "checkpoint.keep={last: 1, best: 0}",
    )
    with pytest.raises(Killed):
        project.train(*overrides, "train.retries=0")
    run = project.train(*overrides).run
    assert resume_steps(run) == [0, 21, 21, 24]
    assert_same_state(straight, run)
    assert curves(run) == curves(straight)


def test_a_stage_whose_checkpoints_are_all_damaged_starts_again_from_the_previous_best(project):
    straight = project.train(stages(), id="straight").run
    overrides = stages(own("Kill", steps=[None, 22])), "checkpoint.every.steps=1"
    with pytest.raises(Killed):
        project.train(*overrides, "train.retries=0")
    newest = read_history(project.run()).live[-1]
    project.run().files.put(newest.shard_paths[-1], b"damage")

    run = project.train(*overrides).run

    assert (newest.step, resume_steps(run)) == (22, [0, 21, 21])
    assert_same_state(straight, run)


def test_a_stage_that_stops_early_hands_over_its_own_last_step(project):
    first = {
        "objective": own("Scripted", scores=[2, 1]),
        "monitor": {"patience": 1, "every": {"steps": 2}},
    }
    run = project.train(key("stages", [first, {"train": {"steps": 3}}])).run
    assert records.results(run.info().records) == {0: (4, 2), 1: (7, 7)}
