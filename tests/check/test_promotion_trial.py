"""Mistakes in data.test and in the promotion's settings are found before training."""

import shutil
from pathlib import Path

import pytest

from tests.harness.project import assert_same_state
from trainrelay.checkpoint.protocol.history import read_history
from trainrelay.errors import RecipeError
from trainrelay.flows import pipeline
from trainrelay.flows.task_set import PLAIN_TASKS
from trainrelay.process.job import Job
from trainrelay.process.launch import run_job

SHOPS = "data.val={target: 'shops:Shops', args: {count: 30}}"


@pytest.fixture(autouse=True)
def shops(project):
    shutil.copy(Path(__file__).parents[1] / "registry/comparison/shops.py", project.folder)


def split(key, how, part):
    return f"data.{key}={{target: 'shops:{how}', args: {{part: {part}}}}}"


@pytest.mark.parametrize(
    ("overrides", "problem"),
    [
        (["promote.group_by=customer"], "promote.group_by: the data set has no raw rows"),
        (
            [SHOPS, "promote.slices=[class, shops]"],
            "a field shops; did you mean shop",
        ),
        ([SHOPS, "promote.slices=shop", "data.test={target: 'shops:Bare'}"], "no raw rows"),
        (["promote={min_gain: -0.1, require: {loss: {max: 1}}}"], "{accuracy: {min: ...}}"),
        (["data.test={target: 'shops:Bare', args: {width: 7}}"], "data.test cannot be scored"),
        ([split("train", "leaky", 0), split("test", "leaky", 1)], "are in data.train too"),
        ([split("val", "leaky", 0), split("test", "leaky", 1)], "are in data.val too"),
        (["data.val=null", "data.test={target: 'shops:Bare'}"], "data.test needs data.val"),
    ],
)
def test_a_mistake_is_refused_before_training(project, overrides, problem):
    def train(*_):
        raise AssertionError("it trained")

    with pytest.raises(RecipeError) as refusal:
        pipeline.train(project.open(*overrides), PLAIN_TASKS._replace(train=train), print)
    assert problem in str(refusal.value)


def test_a_test_set_changes_no_weight_and_may_change_on_resume(project):
    plain = project.train(SHOPS, id="plain")
    rules = "promote={confidence: 0.9, slices: [class, shop], group_by: customer}"
    tested = project.train(SHOPS, rules, "data.test={target: 'shops:Shops', args: {new_shop: 400}}")
    assert_same_state(plain.run, tested.run, "best")
    assert read_history(plain.run).best == read_history(tested.run).best
    with pytest.raises(RecipeError, match="no raw rows"):
        project.train(SHOPS, rules, "data.test={target: 'shops:Bare'}")


def indices(context, key):
    from trainrelay.build import build_seeded

    return build_seeded(context.builder(), "data", key).indices


def test_a_split_that_is_drawn_once_keeps_training_rows_out_of_the_test_set(project):
    context = project.train(split("train", "cached", 0), split("test", "cached", 1))
    train, test = (run_job(Job(indices, context, key), what=key) for key in ("train", "test"))
    assert sorted([*train, *test]) == list(range(400))
