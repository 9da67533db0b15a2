"""The better of what a function saved and what it returned is the one that ships."""

import pytest

from tests.harness.own_code import shipped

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
def test_a_better_checkpoint_ships(train_linear, objects, measured, name):
    assert shipped(train_linear(SAVES.format(objects=objects, measured=measured, name=name))) == (
        1,
        True,
    )


def test_a_logged_validation_makes_its_best_step_due_and_goes_with_it(train_linear):
    body = """
        for step, quality in enumerate([0, 1, -1, 0], 1):
            set_to(run.model, quality)
            run.log(step, {"val/accuracy": quality})
            if run.save_is_due(step):
                run.commit(step)
        return run.model
    """
    assert shipped(train_linear(body, "checkpoint.every.steps=50")) == (1, True)


@pytest.mark.parametrize("override", ["compete=false", "export.checkpoints=latest"])
def test_the_recipe_can_ask_for_the_returned_weights(train_linear, override):
    body = "set_to(run.model, 1); run.commit(1, {'accuracy': 1}); return set_to(run.model, 0)"
    assert shipped(train_linear(body, override)) == (0, False)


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
def test_nothing_else_takes_their_place(train_linear, body):
    assert shipped(train_linear(f"{body}; return set_to(run.model, 0)")) == (0, False)
