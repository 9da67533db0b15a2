"""`retention` in the real pipeline, and what each command does with a run that it has freed."""

import logging

import pytest

from tests.registry.jobs import RUN_JOB, traced
from trainrelay.artifact.versions import find_damage
from trainrelay.checkpoint.protocol.freeing import Freed
from trainrelay.cli.commands.inspect import show, verify
from trainrelay.errors import UsageError
from trainrelay.flows.pipeline import export_and_validate, run_pipeline
from trainrelay.flows.task_set import PLAIN_TASKS
from trainrelay.process.job import Job
from trainrelay.process.launch import run_job
from trainrelay.registry import launch
from trainrelay.registry.request import VersionPromotion
from trainrelay.runs import lifecycle
from trainrelay.runs.report import describe
from trainrelay.store.mlflow.registered_model import RegisteredModel

NIGHTLY = "promote={}", "retention={runs: 1, versions: 1}", "train.epochs=1"
UNTRAINED = "train.optimizer.args.lr=0"


@pytest.fixture
def night(project, monkeypatch):
    project.use_mlflow()
    monkeypatch.setattr(RUN_JOB, lambda job, **how: run_job(Job(traced, job), **how))

    def run(id, *overrides):
        run_pipeline(context := project.open(*NIGHTLY, *overrides, id=id), PLAIN_TASKS)
        return describe(context.run)

    return run


@pytest.mark.slow
def test_each_night_frees_the_last_and_a_freed_run_can_only_be_described(project, night):
    stages = "stages=[{name: head}, {name: all}]"
    first, second = night("1", stages, "train.epochs=3"), night("2", UNTRAINED)
    third = night("3", UNTRAINED)
    model = RegisteredModel(project.store.connection, "tiny")

    # The champion's run was freed on the second night, and the third scored the champion.
    assert "version 1's" in third["reason"] and not third["freed"]
    assert [model.has(version) for version in (1, 2, 3)] == [True, False, True]
    assert find_damage(model, 1) is None and all(verify(id).data["intact"] for id in "123")
    for then, overrides in ((first, (stages, "train.epochs=3")), (second, (UNTRAINED,))):
        again = night(then["id"], *overrides)
        assert again["freed"] and again["stored_bytes"] < then["stored_bytes"]
        for key in ("status", "step", "metrics", "attempts", "version", "promoted", "reason"):
            assert again[key] == then[key]
    assert not show("3").data["freed"]
    assert show("2").data["version_freed"] and "load_model" not in show("2").text
    assert "load_model" in show("1").text

    recipe = project.run("1").files.get("recipe.yaml")
    for change in ("export.classes=[x,y,z]", "promote.model=other"):
        with pytest.raises(Freed, match=f"a change of {change.partition('.')[0]} needs its"):
            lifecycle.adopt_recipe_and_code(lifecycle.reopen(project.store, "1", [change]))
    assert project.run("1").files.get("recipe.yaml") == recipe
    with pytest.raises(Freed):
        export_and_validate(lifecycle.reopen(project.store, "1", []), PLAIN_TASKS, again=True)
    with pytest.raises(UsageError, match="no version 2 any more"):
        launch.promote(VersionPromotion("tiny", 2, force=True))
    assert launch.promote(VersionPromotion("tiny", 1, "canary")).figures["accuracy"] > 0.5
    with pytest.raises(UsageError, match="from: the run's checkpoints were freed"):
        project.train("warm_start.from=run:1", id="4")
    assert describe(project.train("warm_start.from=models:/tiny/1", id="5").run)["step"] == 21


def test_a_failure_to_prune_does_not_fail_the_night(night, monkeypatch, caplog):
    monkeypatch.setattr("trainrelay.retention.prune.read_inventory", lambda *_: 1 / 0)
    with caplog.at_level(logging.WARNING):
        assert night("1", "promote=null", "export.formats=[]")["status"] == "finished"
    assert "retention stopped, and the next run will try again: ZeroDivisionError" in caplog.text


@pytest.mark.slow
def test_retention_keeps_what_every_night_starts_from(night):
    plain = "promote=null", "export.formats=[]"
    night("base", *plain)
    for id in "12":
        night(id, *plain, "warm_start.from=run:base")
    assert [show(id).data["freed"] for id in ("base", "1", "2")] == [False, True, False]
