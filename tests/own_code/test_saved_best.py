"""The better of what a function saved and what it returned is the one that ships."""

import textwrap

import pytest

from tests.harness.project import state_of
from trainrelay.checkpoint.protocol.history import read_history
from trainrelay.errors import StateError

RECIPE = """
name: tiny
model: {target: "torch.nn:Linear", args: {in_features: 6, out_features: 3}}
data:
  val: {target: tiny:Points}
train:
  function: {target: mine:train}
"""
HEAD = """\
import copy, os, pathlib, signal, torch

def set_to(model, quality):
    '''1 answers every row right, 0 about a third, and -1 none.'''
    model.weight.data, model.bias.data = quality * torch.eye(3, 6), torch.zeros(3)
    return model

def die(run):
    run._manager.wait()
    os.kill(os.getpid(), signal.SIGKILL)

def train(run):
"""


@pytest.fixture
def train(project):
    def train(body, *overrides):
        project.write("recipe.yaml", RECIPE)
        project.write("mine.py", HEAD + textwrap.indent(textwrap.dedent(body), "    "))
        return project.train("train.retries=1", *overrides).run

    return train


def shipped(run):
    """The quality of the best checkpoint's weights, and whether it says that they are right."""
    best = read_history(run).choose("best")
    return state_of(run, "best")["model"]["weight"][0, 0].item(), best.metrics["accuracy"] == 1


SAVES = """
    checkpointer = run.checkpointer({objects})
    for step in range(checkpointer.restore() + 1, 6):
        set_to({measured}, 1 if step == 2 else -1)
        checkpointer.save(step)
        checkpointer.save(step, {{"{name}": float(step == 2)}})
        if step == 4 and run.attempt == 1:
            die(run)
    return set_to(run.model, 0)
"""
AVERAGE = (
    "{'model': set_to(run.model, 0), "
    "'ema': (ema := torch.optim.swa_utils.AveragedModel(run.model))}"
)


@pytest.mark.parametrize(
    ("objects", "measured", "name"),
    [
        ("{'net': run.model}", "run.model", "accuracy"),
        ("{'other': torch.nn.ReLU()}", "run.model", "val_acc"),
        (AVERAGE, "ema.module", "eval/accuracy"),
    ],
    ids=["the model", "no model", "an average"],
)
def test_a_better_checkpoint_ships(train, objects, measured, name):
    assert shipped(train(SAVES.format(objects=objects, measured=measured, name=name))) == (1, True)


def test_a_logged_validation_makes_its_best_step_due_and_goes_with_it(train):
    body = """
        for step, quality in enumerate([0, 1, -1, 0], 1):
            set_to(run.model, quality)
            run.log(step, {"val/accuracy": quality})
            if run.save_is_due(step):
                run.commit(step)
        return run.model
    """
    assert shipped(train(body, "checkpoint.every.steps=50")) == (1, True)


@pytest.mark.parametrize("override", ["compete=false", "export.checkpoints=latest"])
def test_the_recipe_can_ask_for_the_returned_weights(train, override):
    body = "set_to(run.model, 1); run.commit(1, {'accuracy': 1}); return set_to(run.model, 0)"
    assert shipped(train(body, override)) == (0, False)


@pytest.mark.parametrize(
    "body",
    [
        "set_to(run.model, -1); run.commit(1, {'accuracy': 1})",
        "run.checkpointer({'model': set_to(run.model, 1)}).save(1)",
        "teacher = set_to(copy.deepcopy(set_to(run.model, 0)), 1); "
        "run.checkpointer({'model': run.model, 'teacher': teacher}).save(1, {'accuracy': 0.3})",
    ],
    ids=["a false claim", "saved only to resume", "a teacher"],
)
def test_nothing_else_takes_their_place(train, body):
    assert shipped(train(f"{body}; return set_to(run.model, 0)")) == (0, False)


LIGHTNING = """
    import lightning
    from trainrelay.callbacks.lightning import Commit

    class Module(lightning.LightningModule):
        def training_step(self, batch):
            if self.global_step == 4 and run.attempt == 1:
                die(run)
            set_to(self.net, 1 if self.global_step == 1 else 0)
            return self.net(batch[0]).sum()

        def validation_step(self, batch):
            self.log("val_acc", (self.net(batch[0]).argmax(1) == batch[1]).float().mean())

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0)

        def on_save_checkpoint(self, checkpoint):
            checkpoint["extra"] = Touch()

    class Touch:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    module, commit = Module(), Commit(run)
    module.net, loader = run.model, torch.utils.data.DataLoader(run.val_data, 10)
    trainer = lightning.Trainer(
        max_steps=5, val_check_interval=1, callbacks=[commit], logger=False, accelerator="cpu"
    )
    trainer.fit(module, loader, loader, ckpt_path=commit.checkpoint, weights_only=False)
    return run.model
"""
TRAINER = """
    import transformers
    from trainrelay.callbacks.transformers import Commit

    class Trainer(transformers.Trainer):
        def compute_loss(self, model, inputs, **_):
            if self.state.global_step == 4 and run.attempt == 1:
                class Touch:
                    def __reduce__(self):
                        return os.mkdir, ("ran",)
                torch.save(Touch(), next(run.folder.glob("*/scheduler.pt"))) if {tamper} else None
                run.commit(run.step, {{"accuracy": 1}})
                die(run)
            return set_to(model, 1 if self.state.global_step == 1 else 0)(inputs[0]).sum()

        def evaluate(self, **_):
            metrics = {{"eval_accuracy": self.model.weight[0, 0].item()}}
            self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
            return metrics

    commit = Commit(run)
    arguments = transformers.TrainingArguments(
        str(run.folder), max_steps=5, learning_rate=0, eval_strategy="steps", eval_steps=1,
        save_strategy="no", remove_unused_columns=False, use_cpu=True,
    )
    collate, data = torch.utils.data.default_collate, run.val_data
    trainer = Trainer(run.model, arguments, collate, data, data, callbacks=[commit])
    trainer.train(resume_from_checkpoint=commit.checkpoint)
    return run.model
"""


@pytest.mark.slow
def test_lightning_runs_no_stored_code_unless_the_recipe_allows_it_and_its_best_ships(
    train, project
):
    body = LIGHTNING
    with pytest.raises(StateError, match=r"holds posix\.mkdir.*checkpoint\.weights_only=false"):
        train(body, "checkpoint.every.steps=50")
    assert not (project.folder / "ran").exists()

    run = train(body, "checkpoint={every: {steps: 50}, weights_only: false}")

    assert (project.folder / "ran").exists()
    assert shipped(run) == (1, True)


@pytest.mark.slow
def test_the_trainers_best_ships(train):
    body = TRAINER.format(tamper=False).replace("run.attempt == 1", "False")
    assert shipped(train(body, "checkpoint.every.steps=1")) == (1, True)


@pytest.mark.slow
def test_the_trainer_runs_no_stored_code(train, project, monkeypatch):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    with pytest.raises(Exception, match=r"posix\.mkdir"):
        train(TRAINER.format(tamper=True), "checkpoint.every.steps=50")
    assert not (project.folder / "ran").exists()
