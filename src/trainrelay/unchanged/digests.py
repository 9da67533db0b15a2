"""What a run notes of its recipe and its data sets, for a later night to compare itself with."""

import json
from collections.abc import Mapping

from trainrelay.recipe.identity import value_digest
from trainrelay.recipe.load import LoadedRecipe
from trainrelay.store.base import Run, RunInfo

RECIPE = "recipe"
"""The recipe's key among the digests. Those of the data sets come from `data_key`."""

_TAG = "trainrelay.digests"


def data_key(stage: int, key: str) -> str:
    return f"{stage}.{key}"


def used_data(loaded: LoadedRecipe) -> list[tuple[int, str]]:
    """The stage and the key of each data set that a run of this recipe reads."""
    used = [
        (stage.index, key)
        for stage in loaded.stages
        for key in ("train", "val")
        if getattr(stage.recipe.data, key) and (key == "val" or stage.recipe.trains)
    ]
    is_tested = loaded.recipe.data.test and loaded.recipe.promote
    return [*used, (loaded.stages[-1].index, "test")] if is_tested else used


def recipe_digest(loaded: LoadedRecipe) -> str:
    """Of the settings with their variables expanded, so it must not reveal those."""
    switch = {"schedule": {"skip_unchanged"}}
    stages = [
        [stage.name, stage.recipe.model_dump(exclude_defaults=True, exclude=switch)]
        for stage in loaded.stages
    ]
    # A `warm_start` that is meant for the champion is in no stage until there is one.
    whole = [stages, loaded.recipe.trains, loaded.written.get("warm_start")]
    return value_digest(json.dumps(whole, default=str), loaded.recipe.name)


def read_digests(info: RunInfo) -> dict[str, str | None]:
    """A data set that was found to have no `fingerprint` has None."""
    return dict(json.loads(info.tags.get(_TAG, "{}")))


def note_digests(run: Run, digests: Mapping[str, str | None]) -> None:
    if (noted := read_digests(run.info())) != (now := {**noted, **digests}):
        run.set_tags({_TAG: json.dumps(now)})
