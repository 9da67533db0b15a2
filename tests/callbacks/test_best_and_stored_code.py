"""A trainer's best weights ship, and its pickles run no code when a run resumes."""

import pytest

from tests.harness.own_code import shipped
from trainrelay.errors import StateError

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
    train_linear, project
):
    body = LIGHTNING
    with pytest.raises(StateError, match=r"holds posix\.mkdir.*checkpoint\.weights_only=false"):
        train_linear(body, "checkpoint.every.steps=50")
    assert not (project.folder / "ran").exists()

    run = train_linear(body, "checkpoint={every: {steps: 50}, weights_only: false}")

    assert (project.folder / "ran").exists()
    assert shipped(run) == (1, True)


@pytest.mark.slow
def test_the_trainers_best_ships(train_linear):
    body = TRAINER.format(tamper=False).replace("run.attempt == 1", "False")
    assert shipped(train_linear(body, "checkpoint.every.steps=1")) == (1, True)


@pytest.mark.slow
def test_the_trainer_runs_no_stored_code(train_linear, project, monkeypatch):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    with pytest.raises(Exception, match=r"posix\.mkdir"):
        train_linear(TRAINER.format(tamper=True), "checkpoint.every.steps=50")
    assert not (project.folder / "ran").exists()
