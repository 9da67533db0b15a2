"""`accumulate` and `processes` leave the update as it is, or the run is refused."""

import pytest
import torch

from tests.harness.project import assert_same_state, state_of
from tests.training.preflight.support import forget_checks, mine, refusal, stop_at, stopped
from tests.training.support import key, saved_steps
from trainrelay.model_zoo import objectives

ZOO = "trainrelay.model_zoo.objectives"
CLASSIFICATION = {"target": f"{ZOO}:Classification"}
SEGMENTATION = {"target": f"{ZOO}:Segmentation", "args": {"classes": 2, "ignore_index": -100}}
CHANGES = "cuts each batch, and that changes the loss"
IN_ORDER = {"target": "torch.utils.data:SequentialSampler", "args": {"data_source": "$dataset"}}
HALVES = "train.accumulate=2"


def tokens(objective, *lengths):
    """One step of SGD from a bias of zeros, which ends at the gradient's negative."""
    data = {"train": mine("completions", lengths=lengths), "batch_size": len(lengths)}
    return (
        "data=null",
        key("data", data),
        key("model", mine("Bias")),
        key("objective", objective),
        "train=null",
        key("train", {"steps": 1, "optimizer": {"target": "torch.optim:SGD", "args": {"lr": 1}}}),
    )


def bias(project, *overrides):
    return state_of(project.train(*overrides).run)["model"]["bias"][1].item()


@pytest.mark.parametrize(
    ("objective", "lengths", "expected"),
    [
        (CLASSIFICATION, (1, 9), 0.4),
        (SEGMENTATION, (1, 9), 0.4),
        (mine("Weighted"), (1, 9), 0.4),
        (mine("Doubled"), (1, 9), 0.8),
        (mine("RowMean"), (1, 9), 0),
        (CLASSIFICATION, (0, 9), 0.5),
        (mine("Weighted"), (0, 9), 0.5),
        (mine("Weighted"), (0, 0), 0),
    ],
)
def test_micro_batches_give_the_update_of_the_whole_batch(project, objective, lengths, expected):
    assert bias(project, *tokens(objective, *lengths), HALVES) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("objective", [CLASSIFICATION, mine("Weighted")])
def test_a_whole_batch_of_ignored_labels_adds_nothing(project, objective):
    assert bias(project, *tokens(objective, 0, 0)) == 0


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_ranks_are_weighted_and_one_may_have_nothing_to_add(project, strategy):
    overrides = *tokens(mine("Weighted"), 1, 0, 0, 0, 9, 0), key("data.sampler", IN_ORDER)
    overrides += "train.accumulate=3", "train.processes=2", f"train.strategy={strategy}"
    assert bias(project, *overrides) == pytest.approx(0.4)


@pytest.mark.parametrize(
    ("objective", "lengths", "says"),
    [
        ("TokenMean", (1, 9), "give the objective a method weight(batch)"),
        ("NoisyTokenMean", (1, 9), "give the objective a method weight(batch)"),
        ("TokenMean", (0, 9), "nan in two parts"),
        ("WronglyWeighted", (1, 9), "weight(batch) must count the items"),
        ("NegativeWeight", (1, 9), "weight(batch) gave -1; it should give one number, 0 or more"),
    ],
)
def test_a_mean_over_tokens_needs_the_right_weight(project, objective, lengths, says):
    assert says in refusal(project, *tokens(mine(objective), *lengths), HALVES)


@pytest.mark.parametrize(
    ("objective", "more"),
    [
        (mine("Contrastive"), ["train.accumulate=8"]),
        (mine("Contrastive"), [HALVES, "data.workers=1", key("model", mine("AlwaysTraining"))]),
        (mine("Contrastive"), [HALVES, key("data.train", mine("Cursor", noise=0))]),
        (mine("Contrastive"), [HALVES, key("model", mine("lazy"))]),
        (mine("Contrastive", noise=1), [HALVES]),
        (mine("Contrastive"), ["train.processes=2"]),
        (mine("Contrastive"), ["train.processes=2", "train.strategy=fsdp"]),
        (mine("Sum"), [HALVES, "train.precision=bf16"]),
    ],
)
def test_a_loss_that_cutting_changes_is_refused(project, objective, more):
    message = refusal(project, key("objective", objective), *more)
    assert CHANGES in message
    assert "train.local_loss: true" in message
    assert saved_steps(project.run()) == []


def test_local_loss_accepts_it_and_validation_keeps_whole_batches(project):
    overrides = key("objective", mine("Contrastive")), "train.accumulate=4", "train.epochs=1"
    overrides += ("data.val.args.count=32",)
    assert CHANGES in refusal(project, *overrides)
    run = project.train(*overrides, "train.local_loss=true").run
    assert state_of(run)["loop"]["metrics"] == {"rows": 8}


@pytest.mark.parametrize("cut", [["train.accumulate=4"], [HALVES, "train.processes=2"]])
def test_validation_halves_its_batches_only_as_far_as_memory_forces_it(project, cut):
    overrides = key("model", mine("Hungry", most=4)), key("objective", mine("Weighted"))
    run = project.train(*overrides, *cut, "train.epochs=1", "data.val.args.count=32").run
    assert state_of(run)["loop"]["metrics"] == {"rows": 4}


def test_micro_batches_that_differ_only_from_distant_ones_are_found(project):
    overrides = *tokens(mine("TokenMean"), 1, 1, 9, 9), key("data.sampler", IN_ORDER)
    assert CHANGES in refusal(project, *overrides, "train.accumulate=4")


@pytest.mark.parametrize(
    "more",
    [
        [key("model", mine("AlwaysTraining"))],
        [key("objective", {"target": f"{ZOO}:Mixup", "args": {"alpha": 4}})],
        [key("objective", mine("OwnMixup"))],
        ["data.collate={ref: 'my_objectives:mixing_collate'}"],
        [key("objective", mine("Penalized"))],
        [key("objective", mine("Gathering")), "train.accumulate=1", "train.processes=2"],
    ],
    ids=["batch norm", "mixup", "own mixup", "mixup in collate", "gradient penalty", "gathering"],
)
def test_a_correct_loss_is_not_refused(project, more):
    assert saved_steps(project.train(HALVES, "train.steps=1", *more).run) == [1]


@pytest.mark.parametrize(
    "more",
    [
        [key("model", mine("Restless")), "data.train.target=my_objectives:Counting"],
        [key("model", mine("renormed"))],
        [key("model", mine("lazy")), "data.train.target=my_objectives:Cursor"],
        ["train.accumulate=1", "train.processes=2", "train.strategy=fsdp", "train.ema=true"],
    ],
    ids=["state", "large weights", "lazy modules and a stream", "fsdp"],
)
def test_the_trial_leaves_no_trace(project, more):
    overrides = HALVES, "train.epochs=null", "train.steps=3", *more
    tried = project.train(*overrides, id="tried").run
    assert_same_state(tried, project.train(*overrides, "train.local_loss=true").run)


def test_a_resume_that_begins_to_cut_is_tried_unless_the_run_is_older_than_the_trial(project):
    overrides = key("objective", mine("Contrastive")), "train.epochs=1", "data.drop_last=true"
    run = stopped(project, *overrides, stop_at(2))
    overrides += stop_at(2), "train.processes=2"
    assert f"train.processes {CHANGES}" in refusal(project, *overrides)
    forget_checks(run)
    assert saved_steps(project.train(*overrides).run)[-1] == 6


def test_a_weight_that_was_set_aside_stays_so_after_a_resume(project):
    overrides = *tokens(mine("RowMean"), 1, 9), HALVES, "train.steps=2", stop_at(1)
    stopped(project, *overrides)
    assert bias(project, *overrides) == pytest.approx(0, abs=1e-6)


def test_the_zoos_weights_count_what_their_losses_average():
    labels, inputs = torch.tensor([[0, -100, 255], [1, 1, -100]]), torch.zeros(2)
    assert objectives.Mixup().weight({"x": inputs, "labels": labels}) == 4
    assert objectives.Segmentation(2).weight((inputs, labels)) == 5
    assert objectives.Classification().weight((inputs, torch.rand(2, 5, 3))) == 6
    assert objectives.Regression().weight((inputs, labels)) == 6
