"""What a hand-written loop saves is neither misjudged nor lost."""

import pytest
import torch
from torch import nn

from trainrelay import Checkpointer
from trainrelay.checkpoint.metric_names import is_loss
from trainrelay.checkpoint.protocol.history import read_history, verify_checkpoints
from trainrelay.errors import UsageError
from trainrelay.store.folder import FolderStore

ACCURACY = {"monitor": "accuracy", "mode": "max"}


class Loop:
    def __init__(self, folder, **options):
        self.model, self.run = nn.Linear(1, 1, bias=False), FolderStore(folder).open("a", "a")
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=1.0)
        objects = {"model": self.model, "optimizer": self.optimizer}
        self.checkpointer = Checkpointer("a", objects, folder=folder, **options)
        self.checkpointer.restore()

    def save(self, step, weight, **metrics):
        nn.init.constant_(self.model.weight, weight)
        self.checkpointer.save(step, metrics)
        self.checkpointer.wait()

    def load(self, which):
        return self.checkpointer.load(which), self.model.weight.item()

    @property
    def history(self):
        return read_history(self.run)


@pytest.fixture
def loop(tmp_path):
    return lambda **options: Loop(tmp_path, **options)


def test_only_a_loss_an_error_or_a_distance_needs_no_mode(loop):
    plain = "loss val_loss val/loss Loss/val loss/critic valLoss loss_g error_rate top1_err RMSE"
    plain += " val-mse test_error distance edit_distance cross_entropy perplexity loss_epoch"
    unclear = "accuracy f1 neg_loss negative_mse -loss 1-error loss_scale error_free_rate glossary"
    unclear += " lossless distance_travelled inverse_distance loss/accuracy entropy rate score"
    assert [name for name in plain.split() if not is_loss(name)] == []
    assert [name for name in unclear.split() if is_loss(name)] == []
    with pytest.raises(UsageError, match='needs a mode: pass mode="max"'):
        loop(monitor="accuracy")
    losses = loop(monitor="val_loss")
    for step, loss in enumerate([3, 1, 2, 4, 5], 1):
        losses.save(step, step, val_loss=loss)
    assert losses.load("best") == (2, 2)


@pytest.mark.parametrize("name", ["acuracy", "Accuracy"])
def test_a_near_miss_is_saved_and_refused(loop, name):
    first = loop(**ACCURACY)
    first.save(1, 1, loss=1, accuracy5=1)
    first.save(2, 2, accuracy=1)
    with pytest.raises(UsageError, match=f"monitor is accuracy, but save.. was given {name}"):
        first.save(3, 3, **{name: 1})
    assert first.load("latest") == (3, 3)


def test_a_metric_that_never_comes_is_refused_and_costs_no_checkpoint(loop):
    first = loop(monitor="val_acc", mode="max")
    with pytest.raises(UsageError, match="monitor is val_acc, which no"), first.checkpointer:
        for step, accuracy in enumerate([1, 9, 2, 3, 4, 5], 1):
            first.save(step, step, accuracy=accuracy)
    with pytest.raises(UsageError, match="none is the best"):
        first.load("best")

    mended = loop(**ACCURACY)
    assert mended.load("best") == (2, 2)
    for step in (7, 8, 9):
        mended.save(step, step, accuracy=6)
    assert (mended.history.best, mended.load("best")) == (2, (2, 2))


@pytest.mark.parametrize("restart", [False, True])
def test_metrics_may_follow_their_step(loop, restart):
    now = loop(**ACCURACY, keep={"last": 1})
    for step, accuracy in enumerate([1, 9, 2, 3], 1):
        now.save(step, step, loss=5)
        now = loop(**ACCURACY, keep={"last": 1}) if restart else now
        now.save(step, step, accuracy=accuracy)

    history = now.history
    assert now.load("best") == (2, 2)
    assert [c.metrics for c in history.live] == [{"loss": 5, "accuracy": a} for a in (9, 3)]
    assert restart or [each.uploaded_bytes for each in history.live] == [0, 0]
    assert history.unused(history.live) == []
    assert not any(each["damage"] for each in verify_checkpoints(now.run))
    assert loop().model.weight.item() == 4


def test_new_weights_at_the_restored_step_replace_the_old(loop):
    loop().save(5, 1, loss=1)
    second = loop()
    files = second.history.files
    second.save(5, 1)
    assert second.history.files == files

    second.save(5, 2)
    second.save(5, 3)

    assert [each.metrics for each in second.history.live] == [{}]
    assert loop().model.weight.item() == 3


def test_so_does_a_buffer_that_the_state_dict_leaves_out(tmp_path):
    def restored():
        model = nn.Module()
        model.register_buffer("scale", torch.ones(()), persistent=False)
        checkpointer = Checkpointer("a", {"model": model}, folder=tmp_path)
        checkpointer.restore()
        return checkpointer, model

    for scale in (2, 3):
        checkpointer, model = restored()
        with checkpointer:
            model.scale.fill_(scale)
            checkpointer.save(5)
    assert restored()[1].scale == 3


def test_the_best_is_replaced_only_by_weights_that_are_as_good(loop):
    first = loop(**ACCURACY)
    first.save(5, 1, accuracy=0.9)
    for metrics in ({}, {"accuracy": 0.8}):
        with pytest.raises(UsageError, match=r"accuracy of 0\.9 is among the best; save these"):
            first.save(5, 2, **metrics)
    first.optimizer.param_groups[0]["lr"] = 0.5
    first.save(5, 1)
    assert loop(**ACCURACY).optimizer.param_groups[0]["lr"] == 0.5
    assert first.history.live[0].metrics == {"accuracy": 0.9}

    second = loop(**ACCURACY)
    second.save(5, 3, accuracy=0.95)
    assert second.load("best") == (5, 3)


def test_a_late_repeat_by_an_older_attempt_does_not_replace_what_was_resumed(loop):
    older = loop()
    older.save(5, 1)
    newer = loop()
    with pytest.raises(Exception, match="has taken over"):
        older.save(5, 2)
    assert newer.load("latest") == (5, 1)
