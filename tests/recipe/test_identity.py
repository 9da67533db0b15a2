import pytest

from trainrelay.recipe.identity import describe_differences, identity


@pytest.mark.parametrize(
    "change",
    [
        "data.workers=3",
        "train.retries=0",
        "train.device=cpu",
        "checkpoint.every.steps=2",
        "export.formats=[pt2]",
        "promote={}",
        "seed=0",
        "train.precision=fp32",
        "train.optimizer.args.lr=2e-2",
    ],
)
def test_what_cannot_change_the_result_may_change(loaded, change):
    assert describe_differences(identity(loaded()), identity(loaded("", change))) == []


@pytest.mark.parametrize(
    ("change", "difference"),
    [
        ("train.optimizer.args.lr=0.5", "train.optimizer.args.lr: was 0.02, is now 0.5"),
        ("train.epochs=4", "train.epochs: was 3, is now 4"),
        ("seed=1", "seed: was not set, is now 1"),
        ("train.ema=true", "train.ema.on: was not set, is now true"),
        ("train.freeze=body", 'train.freeze.0: was not set, is now "body"'),
        ("model.args.sizes=[]", "model.args.sizes: was not set, is now []"),
        ("data.val.args.seed=null", "data.val.args.seed: was 1, is now not set"),
    ],
)
def test_what_can_change_the_result_is_a_difference(loaded, change, difference):
    assert describe_differences(identity(loaded()), identity(loaded("", change))) == [difference]


PROCESSOR = "processor: {target: 'mine:Rows', args: {size: 1}, files: a.txt, optional: true}"


@pytest.mark.parametrize(
    ("user", "is_pinned"),
    [("data.workers=0", False), ("data.train.args.rows=[$processor]", True)],
)
def test_the_processor_may_change_unless_training_uses_it(loaded, user, is_pinned):
    before = identity(loaded(PROCESSOR, user))
    changed = describe_differences(
        before, identity(loaded(PROCESSOR, user, "processor.args.size=2"))
    )
    assert changed == ["processor.args.size: was 1, is now 2"] * is_pinned
    assert identity(loaded(PROCESSOR, user, "processor.requirements=rich")) == before
    assert is_pinned or before == identity(loaded())


def test_another_processor_inherits_nothing_from_the_one_that_it_replaces(loaded):
    assert loaded(PROCESSOR, "processor.target=a:B").written["processor"] == {"target": "a:B"}
    assert loaded(PROCESSOR, "processor=null").recipe.processor is None
