import itertools

import pytest

from tests.harness.project import assert_same_state
from tests.training.support import key, own, saved_steps
from trainrelay.checkpoint.protocol import policy
from trainrelay.checkpoint.protocol.history import read_history
from trainrelay.recipe.schema import CadenceConfig

KEEP_ALL = "checkpoint.keep.last=100"


def due(cadence):
    """The saves of 30 steps of a second each, with 7 to an epoch and half a second to a save."""
    saves = [0]
    for step in range(1, 31):
        epoch = step // 7 if step % 7 == 0 else None
        elapsed = step - saves[-1]
        if policy.period_ends(cadence, step, epoch) or policy.time_is_up(cadence, elapsed, 0.5):
            saves.append(step)
    return saves[1:]


@pytest.mark.parametrize(
    ("every", "saves"),
    [
        ({}, []),
        ({"steps": 12}, [12, 24]),
        ({"epochs": 2}, [14, 28]),
        ({"seconds": 8.5}, [9, 18, 27]),
        ({"overhead": 0.05}, [10, 20, 30]),
        ({"steps": 12, "epochs": 2}, [12, 14, 24, 28]),
        ({"steps": 12, "seconds": 8.5}, [9, 12, 21, 24]),
        ({"seconds": 20, "overhead": 0.05}, [10, 20, 30]),
    ],
)
def test_each_rule_saves_when_it_says(every, saves):
    assert due(CadenceConfig(**every)) == saves


def test_every_combination_keeps_each_of_its_rules():
    rules = {"steps": 12, "epochs": 2, "seconds": 4, "overhead": 0.1}
    for count in range(1, 5):
        for names in itertools.combinations(rules, count):
            saves = due(CadenceConfig(**{name: rules[name] for name in names}))
            longest = max(b - a for a, b in itertools.pairwise([0, *saves]))
            assert "steps" not in names or {12, 24} <= set(saves)
            assert "epochs" not in names or {14, 28} <= set(saves)
            assert "seconds" not in names or longest <= 4
            assert "overhead" not in names or longest <= 5


def test_a_run_saves_by_its_cadence_at_each_best_and_at_the_end_with_one_result(project):
    scores = key("objective", own("Scripted", scores=[1, 0, 2, 2, 1, 0, 0]))
    runs = {}
    for name, every in {
        "never": {"steps": None, "seconds": 1e6},
        "counted": {"steps": 8, "epochs": 2},
        "timed": {"steps": None, "seconds": 1e-9},
        "share": {"steps": None, "overhead": 0.999},
    }.items():
        overrides = scores, KEEP_ALL, "monitor.every.steps=3", key("checkpoint.every", every)
        runs[name] = project.train(*overrides, id=name).run
        assert_same_state(runs["never"], runs[name])
        assert read_history(runs[name]).choose("best").step == 9
    assert saved_steps(runs["never"]) == [3, 9, 21]
    assert saved_steps(runs["counted"]) == [3, 8, 9, 14, 16, 21]
    assert {1, 3, 9, 21} <= set(saved_steps(runs["timed"]))


def test_the_best_few_and_the_steps_to_keep_or_export_are_saved_off_the_cadence(project):
    run = project.train(
        key("objective", own("Scripted", scores=[5, 1, 4, 3, 2, 0, 0])),
        key("checkpoint", {"every": {"steps": 100}, "keep": {"last": 1, "best": 2, "every": 10}}),
        "monitor.every.steps=3",
        "export.checkpoints=[best, 4]",
    ).run
    assert saved_steps(run) == [3, 4, 9, 10, 20, 21]
