"""A finished run's checkpoints hold one copy of their frozen weights."""

import pytest
import torch

from trainrelay.checkpoint.protocol import history, sharing
from trainrelay.checkpoint.protocol.history import read_history, verify_checkpoints
from trainrelay.checkpoint.restore import read_weights
from trainrelay.runs.cleanup import free_checkpoints
from trainrelay.runs.report import describe

FROZEN = "train.freeze=[body]", "checkpoint.keep.last=9"
KILL = "train.hooks=[{target: trainrelay.model_zoo.faults:KillOnce, args: {step: 17}}]"


@pytest.fixture(autouse=True)
def any_size(monkeypatch):
    monkeypatch.setattr(sharing, "LEAST_BYTES", 1)


def frozen_files(run):
    live = read_history(run).live
    return {s.path(each.attempt) for each in live for s in each.shards if "frozen" in s.group}


def weights(run):
    return {each.step: read_weights(run.files, each) for each in read_history(run).live}


def damage(run):
    return [problem for each in verify_checkpoints(run) for problem in each["damage"]]


def test_the_copies_of_every_attempt_become_one_and_no_checkpoint_changes(project):
    project.use_mlflow()
    context = project.train(*FROZEN, KILL, "promote={}")
    run, copies, before = context.run, frozen_files(context.run), weights(context.run)
    assert len(copies) > 2
    for _ in range(2):
        free_checkpoints(context)
        assert len(frozen_files(run)) == 1
        assert copies & set(run.files.list("checkpoints")) == frozen_files(run)
        torch.testing.assert_close(weights(run), before, rtol=0, atol=0)
        assert not damage(run) and not describe(run)["unfreed"]


def test_a_run_with_no_version_keeps_both_copies(project):
    free_checkpoints(context := project.train(*FROZEN))
    assert len(frozen_files(context.run)) == 2


def test_a_damaged_shard_stands_in_for_none(project):
    project.use_mlflow()
    run = (context := project.train(*FROZEN, "promote={}")).run
    best = read_history(run).choose("best").paths
    (broken,), (intact,) = frozen_files(run) & best, frozen_files(run) - best
    run.files.put(broken, b"damaged")
    free_checkpoints(context)
    assert intact in run.files.list("checkpoints") and frozen_files(run) == {broken, intact}


def test_verify_finds_no_damage_in_a_run_that_finishes_meanwhile(project, monkeypatch):
    project.use_mlflow()
    context = project.train(*FROZEN, "promote={}")
    stale = [read_history(context.run)]
    free_checkpoints(context)
    monkeypatch.setattr(
        history, "read_history", lambda run: stale.pop() if stale else read_history(run)
    )
    assert not damage(context.run) and not stale
