"""Two nights' validation sets, fingerprinted as a promotion does it."""

from dataclasses import replace

import pytest
import torch

from trainrelay.recipe.code.builder import Builder
from trainrelay.recipe.load import load
from trainrelay.registry.scoring import substitutions
from trainrelay.registry.scoring.fingerprint import take_fingerprint
from trainrelay.registry.scoring.same_rows import changed_tensors

ROWS = 60
RECIPE = """\
name: rows
model: {target: torch.nn:Identity}
train: {epochs: 1}
data:
  train: {target: trainrelay.model_zoo.digits:Digits}
  val: {target: tests.registry.scoring.test_same_rows:rows, args: {pair: $data.pair}}
"""
LABELS = {
    "random": lambda seed: torch.randint(3, (ROWS,), generator=generator(seed + 100)),
    "rare": lambda seed: (torch.rand(ROWS, generator=generator(seed + 100)) < 0.1).long(),
    "cycle": lambda _: torch.arange(ROWS) % 3,
    "sorted": lambda _: torch.arange(ROWS) // 20,
    "real": lambda seed: torch.randn(ROWS, generator=generator(seed + 100)),
}


def rows(pair):
    return list(zip(*pair, strict=True))


def generator(seed):
    return torch.Generator().manual_seed(seed)


def night(labels, seed=0):
    y = LABELS[labels](seed)
    return torch.randn(ROWS, 6, generator=generator(seed)) + 3 * y[:, None], y


@pytest.fixture(scope="module")
def changed(tmp_path_factory):
    (recipe := tmp_path_factory.mktemp("rows") / "recipe.yaml").write_text(RECIPE)
    loaded, taken = load(recipe), {}

    def fingerprint(pair):
        key = tuple((each.shape, each.dtype, each.numpy().tobytes()) for each in pair)
        if key not in taken:
            taken[key] = take_fingerprint(Builder(loaded, loaded.stages[0], {"pair": pair}))
        return taken[key]

    def changed(old, new, cause, **options):
        before = replace(fingerprint(old), cells=None) if cause == "time" else fingerprint(old)
        return changed_tensors(before, fingerprint(new), cause, **options)

    return changed


@pytest.mark.parametrize("labels", LABELS)
@pytest.mark.parametrize("cause", ["time", "source", "setting"])
def test_transformed_rows_are_told_from_new_ones(changed, labels, cause):
    x, y = night(labels)
    for transformed in (x - 0.5, (x - x.mean(0)) / x.std(0), x / 255, x.flip(1), x.tanh()):
        assert changed((x, y), (transformed, y), cause) == "inputs"
    others = [night(labels, seed) for seed in range(1, 6)]
    others += [(new + 2, labels) for new, labels in others[:2]]
    grown = tuple(torch.cat(pair) for pair in zip((x, y), others[0], strict=True))
    order = torch.randperm(ROWS, generator=generator(0))
    others += [(x, y), (x * (1 + 1e-7), y), grown, (x[5:], y[5:]), (x[order], y[order])]
    others += [(x, y[order]), (x + 0.5, y[order])]
    assert [changed((x, y), other, cause) for other in others] == [None] * len(others)


@pytest.mark.parametrize("labels", ["random", "cycle"])
def test_another_vocabulary_gives_other_inputs(changed, labels):
    y = LABELS[labels](0)
    words, others = (torch.randint(50, (ROWS, 8), generator=generator(seed)) for seed in (0, 1))
    renumbered = torch.randperm(50, generator=generator(2))[words]
    assert changed((words, y), (renumbered, y), "table") == "inputs"
    assert changed((words, y), (others, LABELS[labels](1)), "table") is None


def test_few_changed_rows_are_a_fitted_value_or_else_corrections(changed):
    x, y = night("cycle")
    filled = x.clone()
    filled[[3, 17, 40], 2] = 0.25
    causes = "setting", "source", "time"
    assert [changed((x, y), (filled, y), cause) for cause in causes] == ["inputs", None, None]


def test_more_rows_from_one_seed_are_other_rows_unless_they_are_transformed(changed):
    def labels_first(count):
        source = generator(0)
        y = torch.randint(3, (count,), generator=source)
        return torch.randn(count, 6, generator=source) + y[:, None], y

    def cycle(count):
        # torch draws the last few values of a tensor anew.
        return torch.randn(count, 6, generator=generator(0)), torch.arange(count) % 3

    for cause in ("setting", "time"):
        assert changed(labels_first(60), labels_first(90), cause) is None
        assert changed(cycle(60), cycle(90), cause) is None
        for x, y in (night("random"), night("real")):
            assert changed((x[:40], y[:40]), (x - 0.5, y), cause) == "inputs"


def test_row_put_into_a_sorted_list_is_no_transform(changed):
    x, y = night("sorted")
    shifted = torch.cat([x[:1] + 1, x[:19], x[20:]])
    assert changed((x, y), (shifted, y), "table") is None


def test_few_other_rows_are_no_fitted_value(changed):
    x, y = (torch.cat(pair) for pair in zip(night("cycle"), night("cycle", 1), strict=True))
    assert changed((x[:60], y[:60]), (x[33:93], y[33:93]), "setting") is None
    assert changed((x[:60], y[:60]), (torch.cat([x[:57], x[60:63]]), y[:60]), "table") is None


@pytest.mark.parametrize("labels", ["random", "cycle"])
@pytest.mark.parametrize("cause", ["time", "setting"])
def test_noise_that_is_drawn_anew_is_no_transform_and_hides_none(changed, labels, cause):
    x, y = night(labels)
    one, other = (x + 0.1 * torch.randn(x.shape, generator=generator(seed)) for seed in (7, 8))
    for old, is_random in (((one[:50], y[:50]), False), ((one, y), True)):
        found = [
            changed(old, (new, y), cause, is_random=is_random)
            for new in (other, other - 0.5, other * 2)
        ]
        assert found == [None, "inputs", "inputs"]


def test_targets_in_other_units_or_classes_numbered_anew(changed):
    x, y = night("real")
    assert changed((x, y), (x, (y - 1) / 2), "setting") == "targets"
    assert changed((x, y), (x - 1, (y - 1) / 2), "setting") == "inputs"
    x, y = night("random")
    assert changed((x, y), (x, 2 - y), "table") == "targets"
    assert changed((x, y), (x, 2 - y), "time") is None  # the rows were labelled anew


def test_each_changed_value_that_validation_uses_is_substituted_alone():
    def values(prepared, **args):
        args |= {"rows": "$data.val", "stats": "$data.stats", "words": "$data.words"}
        return {"data.val": {"target": "a:B", "args": args}, "$data": prepared}

    old = values({"train": [1], "val": [2], "stats": {"mean": 0, "std": 1}, "words": {"a": 0}})
    new = {"train": [3], "val": [4], "stats": {"mean": 1, "std": 1}, "words": {"b": 0}}
    new = values(new, scale=2)
    found = {str(each): each for each in substitutions.find(old, new)}
    assert {name: each.cause(rows=1) for name, each in found.items()} == {
        "data.val.args.scale": "setting",
        "$data.val": "source",
        "$data.stats.mean": "setting",
        "$data.words": "table",
        "the recipe's data": "source",
    }
    assert found["data.val.args.scale"].into_new(new) == new | {"data.val": old["data.val"]}
    assert found["$data.stats.mean"].into_new(new)["$data"]["val"] == [4]
