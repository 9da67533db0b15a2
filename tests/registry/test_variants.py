"""A version is what it ships."""

import json

import pytest

from tests.released import homes
from trainrelay.export import launch as exporting
from trainrelay.registry import launch
from trainrelay.runs import lifecycle

pytestmark = pytest.mark.xdist_group("registry")


def test_other_classes_or_files_make_a_version_that_must_earn_the_alias(registry):
    notes = registry.project.write("notes.txt", "one")

    def resume(*overrides):
        outcome = registry.night("one", "best", "export.files=[notes.txt]", *overrides)
        return outcome.version, outcome.promoted

    assert resume() == resume("export.opset=18", "export.checkpoints=latest") == (1, True)
    assert resume("export.classes=[b, a, c]") == (2, False)
    assert "classes[0] changed" in registry.decision(2)["reason"]
    assert json.loads((registry.folder(2) / "metadata.json").read_text())["classes"][0] == "b"
    notes.write_text("two")
    assert resume() == resume() == (3, False)
    assert [(registry.folder(v) / "notes.txt").read_text() for v in (1, 3)] == ["one", "two"]
    assert (registry.champion(), registry.versions()) == (1, [1, 2, 3])

    registry.promote(2, force=True)
    notes.write_text("one")
    assert resume() == (1, False)
    assert (registry.champion(), registry.versions()) == (2, [1, 2, 3])


@pytest.mark.slow
def test_run_that_was_rolled_back_is_promoted_again_only_by_promote(registry):
    registry.ship("poor")
    registry.night("one", "best")
    launch.roll_back(registry.name, "champion")
    outcome = registry.night("one", "best", "export.formats=[onnx, torchscript]")
    assert (outcome.version, outcome.promoted, registry.champion()) == (3, False, 1)
    assert outcome.reason.startswith("version 2 of this run was rolled back")
    assert registry.promote(3).promoted


@pytest.mark.parametrize("first", [(), ("export.classes=[c, b, a]",)])
def test_released_version_stands_for_its_recorded_settings(project, empty_database, first):
    homes.unpack(homes.archives()[0], project.root, empty_database)
    project.use_mlflow()

    def version(*overrides):
        context = lifecycle.reopen(project.store, "second", overrides)
        [checkpoint] = exporting.chosen_checkpoints(context)
        return launch.register(context, [exporting.export(context, checkpoint, "onnx")[0]])

    assert [version(*first), version(), version(*first)] == ([3, 2, 3] if first else [2, 2, 2])
