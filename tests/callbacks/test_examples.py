"""The examples of docs/own-code.md for Lightning and the Trainer, as they are written."""

import pytest

from tests.harness import pages
from tests.harness.own_code import CRASHING, function, survive_a_kill
from tests.harness.project import state_of
from trainrelay.errors import CodeError, Interrupted
from trainrelay.runs.report import describe


@pytest.mark.parametrize("kind", ["with_lightning", "with_trainer"])
@pytest.mark.slow
def test_a_trainer_goes_through_kill_resume_export_and_promotion(examples, kind):
    survive_a_kill(examples, kind)
    if kind == "with_trainer":
        names = state_of(examples.run(), 200)["folder"]
        assert {name.partition("/")[0] for name in names} == {"checkpoint-200"}


@pytest.mark.parametrize("kind", ["with_lightning", "with_trainer"])
@pytest.mark.slow
def test_a_trainer_saves_when_it_is_told_to_stop(examples, kind, monkeypatch):
    monkeypatch.setenv("SIGNAL", "SIGTERM")
    examples.recipe = examples.folder / "plain.yaml"
    with pytest.raises(Interrupted):
        examples.train(*CRASHING, *function(kind))
    assert describe(examples.run())["step"] == 130


@pytest.mark.parametrize(
    ("kind", "mistake", "message"),
    [
        ("with_lightning", ", ckpt_path=commit.checkpoint", "pass ckpt_path"),
        ("with_trainer", "resume_from_checkpoint=commit.checkpoint", "pass resume_from_checkpoint"),
    ],
)
@pytest.mark.slow
def test_a_trainer_that_would_start_again_is_stopped(examples, kind, mistake, message):
    examples.write(f"{kind}.py", pages.files("own-code.md")[f"{kind}.py"].replace(mistake, ""))
    examples.recipe = examples.folder / "plain.yaml"
    with pytest.raises(CodeError, match=message):
        examples.train(*CRASHING, *function(kind), "train.retries=1")
