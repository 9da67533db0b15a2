"""An objective's parameter that would never train, and a hook's method that would never run."""

from types import SimpleNamespace

import pytest
import torch

from tests.training.preflight.support import forget_checks, mine, refusal, stop_at, stopped
from tests.training.support import key, saved_steps
from trainrelay.training.callbacks.hooks import misspelt_events


@pytest.mark.parametrize(
    ("objective", "name"),
    [
        (mine("Tempered"), "scale"),
        (mine("Tempered", kind="tensor"), "scale"),
        (mine("Distilled", model="$model", training=True), "teacher."),
    ],
)
def test_a_parameter_that_only_gathers_gradients_is_refused(project, objective, name):
    message = refusal(project, key("objective", objective))
    assert f"objective: its parameter {name}" in message
    assert "move it into the model" in message
    assert "freeze it" in message
    assert saved_steps(project.run()) == []


@pytest.mark.parametrize(
    "objective",
    [
        *(mine("Tempered", kind=kind) for kind in ("frozen", "unused", "own optimizer")),
        mine("Distilled", model="$model", training=False),
    ],
)
def test_a_teacher_or_a_parameter_that_is_looked_after_is_not(project, objective):
    run = project.train(key("objective", objective), "train.epochs=1").run
    assert saved_steps(run)[-1] == 7


def test_an_older_run_goes_through_all_its_stages(project, caplog):
    second = {"objective": mine("Tempered"), "train": {"hooks": [mine("Misspelt", step=0)]}}
    overrides = "train.epochs=1", stop_at(2), key("stages", [{"name": "a"}, {"name": "b"} | second])
    forget_checks(stopped(project, *overrides))
    assert saved_steps(project.train(*overrides).run)[-1] == 14
    assert "Misspelt.after_validaton is no event" in caplog.text


def test_a_misspelt_event_is_refused(project):
    message = refusal(project, key("train.hooks", [mine("Misspelt", step=0)]))
    assert "Misspelt.after_validaton is no event, so it would never be called" in message
    assert message.endswith("did you mean after_validation?")


class Base:
    def on_epoch_end(self, training): ...


class Hook(Base):
    on_disk = True
    post_process = torch.sigmoid

    def after_step(self, training):
        self.after_warmup(training)

    def after_warmup(self, training): ...

    def afterValidation(self, training): ...

    def befor_step(self, training): ...

    def on_gpu(self): ...

    @property
    def after_all(self):
        raise AssertionError


def test_helpers_are_told_from_misspelt_events():
    hook = Hook()
    assert len(found := list(misspelt_events(hook, [hook]))) == 3
    assert [name[:5] for name in found] == ["after", "befor", "on_ep"]
    plain = SimpleNamespace(after_step=print, on_ende=print)
    assert len(list(misspelt_events(plain, [plain]))) == 1
