"""`schedule.start: champion`: what of a recipe's `warm_start` applies to the champion."""

import pytest
import torch

from trainrelay.errors import RecipeError
from trainrelay.recipe.load import load
from trainrelay.recipe.sections.schedule import champion_overrides
from trainrelay.warm_start.load import load_into
from trainrelay.warm_start.weights import Weights

NIGHTLY = "extends: recipe.yaml\nschedule: {interval: 60, start: champion}\n"


def from_champion(project, text):
    recipe = project.write("nightly.yaml", NIGHTLY + text)
    loaded = load(recipe)
    written, replaced = loaded.written.get("warm_start", {}), loaded.recipe.warm_start
    overrides = champion_overrides(written, replaced and replaced.source, "tiny", 4)
    return load(recipe, overrides).recipe.warm_start


def classifier(classes):
    return torch.nn.ModuleDict({"body": torch.nn.Linear(2, 5), "head": torch.nn.Linear(5, classes)})


def test_new_class_trains_once_the_errors_advice_is_added_to_the_recipe(project):
    champion, model = classifier(2), classifier(3)
    weights = Weights(champion.state_dict())
    with pytest.raises(RecipeError, match="allow_missing") as refusal:
        load_into(model, weights, from_champion(project, ""))
    advice = str(refusal.value).rpartition("add:\n")[2]
    load_into(model, weights, from_champion(project, advice))
    assert torch.equal(model.body.weight, champion.body.weight)
    assert load(project.folder / "nightly.yaml").recipe.warm_start is None


def test_keys_that_describe_another_file_do_not_apply_to_the_champion(project):
    keys = f"from: base.pt, sha256: {'a' * 64}, into: body, state: true, allow_missing: [head]"
    found = from_champion(project, f"warm_start: {{{keys}}}")
    assert found.model_dump(exclude_defaults=True) == {
        "from": "models:/tiny/4",
        "allow_missing": ["head"],
    }


@pytest.mark.parametrize("source", ["", "from: 'models:/tiny@champion', optional: true, "])
def test_keys_that_were_written_for_the_champion_all_apply(project, source):
    found = from_champion(project, f"warm_start: {{{source}modules: {{trunk: body}}}}")
    assert (found.source, found.modules) == ("models:/tiny/4", {"trunk": "body"})


def test_section_without_a_source_is_checked_and_needs_the_champion(project):
    with pytest.raises(RecipeError, match=r"did you mean warm_start\.allow_missing"):
        from_champion(project, "warm_start: {allow_mising: [head]}")
    with pytest.raises(RecipeError, match=r"missing key warm_start\.from"):
        load(project.recipe, ["warm_start.allow_missing=[head]"])
