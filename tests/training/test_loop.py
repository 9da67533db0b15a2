"""The built-in loop does what a hand-written one does."""

import pytest
import torch
from torch.nn.functional import cross_entropy
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader

from tests.harness.project import state_of
from tests.harness.tiny import Points
from tests.training import user_code
from tests.training.support import (
    PLAIN,
    assert_equal_tensors,
    assert_exact,
    key,
    killed,
    own,
    saved_steps,
    scheduler,
    steps,
    values,
)
from trainrelay.checkpoint.protocol.history import read_history
from trainrelay.checkpoint.restore import read_weights

GROUPS = key("train.optimizer", own("two_groups", model="$model", lr=0.2))


def by_hand(make_optimizer, clip=None, dtype=None, after_step=lambda *_: None):
    model, losses = user_code.Plain(), []
    optimizer = make_optimizer(model)
    scaler = torch.GradScaler("cpu", enabled=dtype == torch.float16)
    trained = [each for group in optimizer.param_groups for each in group["params"]]
    for _ in range(3):
        for points, labels in DataLoader(Points(), batch_size=8):
            model.zero_grad()
            with torch.autocast("cpu", dtype, enabled=dtype is not None):
                loss = cross_entropy(model(points), labels)
            scaler.scale(loss).backward()
            if clip:
                scaler.unscale_(optimizer)
                torch.nn.utils.clip_grad_norm_(trained, clip)
            scaler.step(optimizer)
            scaler.update()
            losses.append(loss.item())
            after_step(model, len(losses))
    return model, losses


def two_groups(model):
    return user_code.two_groups(model, 0.2)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_clipping_and_parameter_groups_at_each_precision(project, precision):
    run = project.train(*PLAIN, GROUPS, "train.clip_norm=0.3", f"train.precision={precision}").run
    dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(precision)
    model, losses = by_hand(two_groups, 0.3, dtype)
    assert_equal_tensors(state_of(run)["model"], model.state_dict())
    assert values(run, "train/loss") == losses
    assert losses != by_hand(two_groups, None, dtype)[1]


def test_clipping_leaves_out_parameters_that_the_optimizer_lacks(project):
    optimizer = key("train.optimizer", own("head_only", model="$model", lr=0.2))
    run = project.train(*PLAIN, optimizer, "train.clip_norm=0.3", "train.precision=fp16").run
    model, _ = by_hand(lambda model: user_code.head_only(model, 0.2), 0.3, torch.float16)
    assert_equal_tensors(state_of(run)["model"], model.state_dict())


def test_accumulation_over_unequal_parts_equals_the_big_batch(project):
    run = project.train(*PLAIN, GROUPS, "train.accumulate=3", "train.clip_norm=0.3").run
    model, losses = by_hand(two_groups, 0.3)
    torch.testing.assert_close(dict(state_of(run)["model"]), dict(model.state_dict()))
    assert values(run, "train/loss") == pytest.approx(losses, rel=1e-5)


@pytest.mark.parametrize("warmup", [True, False])
def test_ema_is_what_is_validated_and_shipped(project, warmup):
    run = project.train(*PLAIN, GROUPS, key("train.ema", {"decay": 0.6, "warmup": warmup})).run
    average = user_code.Plain()

    def update(model, count):
        decay = min(0.6, (1 + count) / (10 + count)) if warmup else 0.6
        for old, new in zip(average.parameters(), model.parameters(), strict=True):
            old.data = decay * old.data + (1 - decay) * new.data

    model, _ = by_hand(two_groups, after_step=update)
    latest = read_history(run).choose("latest")
    torch.testing.assert_close(dict(read_weights(run.files, latest)), dict(average.state_dict()))
    val = Points(30, 1)
    losses = [cross_entropy(each(val.points), val.labels).item() for each in (average, model)]
    assert latest.metrics["loss"] == pytest.approx(losses[0], rel=1e-5) != losses[1]
    assert (
        latest.metrics["accuracy"]
        == (average(val.points).argmax(1) == val.labels).sum().item() / 30
    )


def test_ema_keeps_frozen_weights_unless_a_hook_moves_them(project):
    hooks = key("train.hooks", [own("Drift")])
    state = state_of(project.train(*PLAIN, hooks, "train.freeze=body", "train.ema=0.3").run)
    start = user_code.Plain().body
    assert torch.equal(state["ema"]["body.weight"], start.weight)
    assert torch.equal(state["model"]["body.weight"], start.weight)
    torch.testing.assert_close(state["ema"]["body.bias"], start.bias.detach() + 1)


def rates(make, step):
    """The learning rate of each of 21 steps."""
    optimizer = torch.optim.AdamW(user_code.Plain().parameters(), lr=0.02)
    schedule, seen = make(optimizer), []
    for number in range(1, 22):
        seen.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        step(schedule, number)
    return seen


def test_nested_schedulers_give_the_rates_of_a_hand_written_loop(project):
    phases = [
        {"target": "torch.optim.lr_scheduler:LinearLR", "args": {"total_iters": 7}},
        {"target": "torch.optim.lr_scheduler:CosineAnnealingLR", "args": {"T_max": "$total_steps"}},
    ]
    nested = scheduler("SequentialLR", schedulers=phases, milestones=["$steps_per_epoch"])

    def make(optimizer):
        first = lr_scheduler.LinearLR(optimizer, total_iters=7)
        second = lr_scheduler.CosineAnnealingLR(optimizer, 21)
        return lr_scheduler.SequentialLR(optimizer, [first, second], [7])

    run = killed(project, nested, at=[4, 7, 12])
    assert values(run, "train/lr") == rates(make, lambda schedule, _: schedule.step())


def test_timm_scheduler_gives_the_rates_of_timms_own_loop(project):
    from timm.scheduler import CosineLRScheduler

    args = {"t_initial": 21, "warmup_t": 5, "warmup_lr_init": 1e-3, "t_in_epochs": False}
    run = killed(project, scheduler("timm.scheduler:CosineLRScheduler", **args), at=[9])
    expected = rates(lambda each: CosineLRScheduler(each, **args), CosineLRScheduler.step_update)
    assert values(run, "train/lr") == expected
    assert len(set(expected)) == 21


def test_early_stopping_counts_validations_since_the_best(project):
    scores = key("objective", own("Scripted", scores=[1, 0, 3, 3, 2, 1, 9, 9]))
    monitor = key("monitor", {"patience": 3, "every": {"steps": 2}})
    run = assert_exact(project, scores, monitor, at=[9])
    assert values(run, "val/score") == [1, 0, 3, 3, 2, 1]
    history = read_history(run)
    assert (history.choose("best").step, history.choose("latest").step) == (6, 12)


def test_validation_by_epochs_and_steps_and_always_at_the_end(project):
    every = key("monitor.every", {"epochs": 2, "steps": 10})
    run = project.train("train.steps=24", every).run
    assert steps(run, "val/accuracy") == [10, 14, 20, 24]


def test_validation_does_not_change_the_weights(project):
    often = project.train("monitor.every.steps=1", id="often").run
    never = project.train("data.val=null", id="never").run
    assert_equal_tensors(state_of(often)["model"], state_of(never)["model"])
    assert read_history(never).choose("best").step == 21


def test_hooks_see_the_events_in_order_and_can_stop_the_stage(project):
    hooks = key("train.hooks", [own("Diary", stop_at=3)])
    run = project.train(hooks, "data.batch_size=25").run
    assert (project.folder / "diary.txt").read_text().splitlines() == [
        "on_start 0 0",
        "before_step 0 0",
        "after_step 1 0",
        "before_step 1 0",
        "after_step 2 1",
        "after_validation 2 1 accuracy loss f1 auroc",
        "before_step 2 1 accuracy loss f1 auroc",
        "after_step 3 1",
        "after_validation 3 1 accuracy loss f1 auroc",
        "on_end 3 1 accuracy loss f1 auroc",
    ]
    assert saved_steps(run)[-1] == 3


def test_another_seed_gives_another_run(project):
    one, other = (project.train("train.steps=1", f"seed={n}", id=str(n)).run for n in (1, 2))
    first, second = (state_of(run)["model"] for run in (one, other))
    assert not torch.allclose(first["body.0.weight"], second["body.0.weight"], atol=0.1)
