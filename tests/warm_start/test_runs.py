"""Warm start as a part of real runs."""

import pytest
import safetensors.torch
import torch
from mlflow import MlflowClient
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

from tests.harness.project import state_of
from tests.harness.tiny import Net, Points
from tests.training import user_code
from tests.training.support import (
    PLAIN,
    assert_equal_tensors,
    install_user_code,
    key,
    killed,
    own,
    resume_steps,
    scheduler,
    steps,
    values,
)
from trainrelay.checkpoint.protocol.history import read_history
from trainrelay.errors import DataError, Killed, RecipeError, UsageError

DIARY = key("train.hooks", [own("Diary")])
DIES_AT_ONCE = key("train.hooks", [own("Diary"), own("Kill", steps=[0])])
SHORT = "train.steps=2"


@pytest.fixture
def project(project):
    return install_user_code(project)


def start(source, **settings):
    return key("warm_start", {"from": source, **settings})


def started_with(project, attempt=1):
    return torch.load(project.folder / f"start-{attempt}.pt")


def write_weights(project):
    weights = Net().state_dict()
    safetensors.torch.save_file(weights, project.folder / "weights.safetensors")
    return weights


def die_before_the_first_checkpoint(project, *overrides, id="one"):
    with pytest.raises(Killed):
        project.train(*overrides, DIES_AT_ONCE, "train.retries=0", id=id)


def test_a_run_with_a_checkpoint_no_longer_needs_its_source(project):
    weights, source = write_weights(project), start("weights.safetensors")
    straight = project.train(source, DIARY, id="straight").run
    assert_equal_tensors(started_with(project), weights)
    assert b"loaded (9)" in straight.files.get("warm_start/report.txt")
    hooks = key("train.hooks", [own("Kill", steps=[10])])
    with pytest.raises(Killed):
        project.train(source, hooks, "train.retries=0")
    (project.folder / "weights.safetensors").unlink()
    run = project.train(source, hooks).run
    assert_equal_tensors(state_of(run)["model"], state_of(straight)["model"])


def test_a_retry_refuses_a_file_that_has_changed(project):
    write_weights(project)
    die_before_the_first_checkpoint(project, start("weights.safetensors"))
    write_weights(project)
    with pytest.raises(DataError, match="has changed since this run began"):
        project.train(start("weights.safetensors"), DIES_AT_ONCE, "train.retries=0")


def test_another_trainers_file_is_taken_over_in_mid_epoch(project):
    model = user_code.Plain(seed=5)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=21)
    batches = [batch for _ in range(3) for batch in DataLoader(Points(), batch_size=8)]
    for step, (points, labels) in enumerate(batches, 1):
        optimizer.zero_grad()
        cross_entropy(model(points), labels).backward()
        optimizer.step()
        schedule.step()
        if step == 10:
            saved = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            torch.save(saved | {"global_step": 10, "best": 2.0}, project.folder / "job.pt")
    cycle = scheduler("OneCycleLR", max_lr=0.05, total_steps="$total_steps")
    run = killed(project, *PLAIN, cycle, start("job.pt", state=True), at=[12])
    assert_equal_tensors(state_of(run)["model"], model.state_dict())
    assert steps(run, "train/loss") == list(range(11, 22))
    assert state_of(run)["ranking"]["inherited"] == 2
    with pytest.raises(RecipeError, match=r"at step 10, with 1 epochs done, so .* nothing left"):
        project.train(*PLAIN, start("job.pt", state=True), "train.epochs=1")


def test_state_extends_a_finished_run_as_if_it_had_been_longer(project):
    shared = "train.ema=0.9", scheduler("StepLR", "epoch", step_size=1, gamma=0.5)
    longer = project.train(*shared, "train.epochs=4").run
    project.use_mlflow()
    short = project.train(*shared, "train.epochs=2", id="short").run
    run = project.train(*shared, "train.epochs=4", start("run:short@latest", state=True)).run
    extended, expected = state_of(run), state_of(longer)
    for name in ("model", "ema"):
        assert_equal_tensors(extended[name], expected[name])
    assert_equal_tensors(extended["optimizer"]["state"], expected["optimizer"]["state"])
    assert extended["loop"]["step"] == 28
    assert extended["ranking"]["inherited"] == max(values(longer, "val/accuracy")[:2])
    assert read_history(short).choose("latest").step == 14


def test_a_run_that_is_still_training_is_pinned_to_one_checkpoint(project):
    project.use_mlflow()
    source = key("train.hooks", [own("Kill", steps=[10])]), "checkpoint.keep.every=10"
    with pytest.raises(Killed):
        project.train(*source, "train.ema=0.9", "train.retries=0", id="source")
    die_before_the_first_checkpoint(project, start("run:source@latest"), SHORT)
    finished = project.train(*source, "train.ema=0.9", id="source").run
    run = project.train(start("run:source@latest"), SHORT, DIES_AT_ONCE).run
    assert_equal_tensors(started_with(project, 2), state_of(finished, 10)["ema"])
    tags = run.info().tags
    assert (tags["warm_start.run_id"], tags["warm_start.step"]) == (finished.run_id, "10")
    assert read_history(run).choose("latest").step == 2
    with pytest.raises(UsageError, match=r"warm_start\.from: no run sauce"):
        project.train(start("run:sauce"), id="typo")


def test_the_life_of_a_recipe_that_starts_from_its_champion(project):
    """No champion, then one that an export-only recipe ships, then an alias that moves."""
    client = MlflowClient(project.use_mlflow().connection.uri)
    champion = "models:/tiny@champion"
    with pytest.raises(UsageError, match=r"no registered model tiny; .*warm_start\.optional: true"):
        project.train(start(champion), id="strict")
    first = start(champion, optional=True), SHORT
    die_before_the_first_checkpoint(project, *first, id="first")
    fresh = started_with(project)

    weights = write_weights(project)
    only = "train=null", "data.train=null", "promote={}", start("weights.safetensors")
    report = project.flow(*only, id="shipped")
    assert (report["status"], report["step"], report["version"]) == ("finished", 0, 1)
    assert report["promoted"]
    assert [(each["format"], each["passed"]) for each in report["exports"]] == [("onnx", True)]
    model, val = Net().eval(), Points(30, 1)
    model.load_state_dict(weights)
    loss = cross_entropy(model(val.points), val.labels).item()
    assert report["metrics"]["loss"] == pytest.approx(loss)
    assert client.get_run(report["run_id"]).data.metrics["val/loss"] == pytest.approx(loss)

    assert resume_steps(project.train(*first, DIES_AT_ONCE, id="first").run) == [0, 0]
    assert_equal_tensors(started_with(project, 2), fresh)

    die_before_the_first_checkpoint(project, *first, id="second")
    other = client.create_model_version("tiny", (project.root / "elsewhere").as_uri())
    client.set_registered_model_alias("tiny", "champion", other.version)
    run = project.train(*first, DIES_AT_ONCE, id="second").run
    assert run.info().tags["warm_start.version"] == "1"
    assert_equal_tensors(started_with(project, 2), weights)
    (project.root / "elsewhere").mkdir()
    with pytest.raises(UsageError, match=r"version 2 of tiny has no weights\.safetensors"):
        project.train(*first, id="third")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"from": "models:/tiny"}, "should be models:/NAME@ALIAS or models:/NAME/VERSION"),
        ({"from": "models:/tiny/3", "optional": True}, "may be optional only with"),
        ({"from": "weights.pt", "optional": True}, "may be optional only with"),
        ({"from": "models:/tiny@champion", "state": True}, "holds only weights"),
    ],
)
def test_a_source_that_cannot_work_is_refused_before_there_is_a_run(project, settings, message):
    with pytest.raises(RecipeError, match=message):
        project.open(key("warm_start", settings))
    assert not project.store.search()
