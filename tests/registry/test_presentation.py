"""What MLflow's pages and `show` say of versions, through promotions and rollbacks."""

import re

import pytest

from trainrelay.cli.commands.inspect import show
from trainrelay.registry import launch
from trainrelay.registry.description import tell
from trainrelay.store.mlflow.registered_model import ALIAS_TAG

pytestmark = pytest.mark.xdist_group("registry")


def story(registry, version):
    text = re.sub(r" on \d{4}-\d\d-\d\d", "", registry.model.description(version))
    return text.split("\n\n")


def outcomes(registry):
    """Each version's row of the list, from its version on."""
    listed = show()
    rows = zip(listed.data["runs"], listed.text.splitlines()[1:], strict=True)
    own = {run["version"]: row for run, row in rows if run["model"] == registry.name}
    return {n: " ".join(row.split("accuracy", 1)[1].split()[1:]) for n, row in own.items()}


def test_descriptions_and_the_list_stay_true_through_promotions_and_a_rollback(registry):
    first = registry.ship("fair")
    registry.model.set_description(1, f"{registry.model.description(1)}\n\nMy own note.")
    declined, second = registry.ship("poor"), registry.ship("best")
    assert outcomes(registry) == {
        1: f"1 promoted: {first.reason}",
        2: f"2 declined: {declined.reason}",
        3: f"3 @champion promoted: {second.reason}",
    }
    assert f"{registry.name}/1" in show("fair").text.replace("\\", "")

    launch.roll_back(registry.name, "champion")
    assert outcomes(registry)[1].startswith("1 @champion")
    assert outcomes(registry)[3] == "3 rolled back"
    assert [show(id).data["champion"] for id in ("fair", "poor", "best")] == [True, False, False]
    *events, registered, note = story(registry, 1)
    assert events == [
        "Restored as champion by a rollback.",
        "Replaced as champion: version 3 took its place.",
        f"Promoted to champion: {first.reason}.",
    ]
    assert registered.startswith("Registered: it is step 0 of the run fair, with accuracy 0.")
    assert note == "My own note."
    assert story(registry, 2)[0] == f"Declined as champion: {declined.reason}."
    assert story(registry, 3)[0] == "Rolled back as champion: version 1 took its place."
    assert "champion" not in registry.model.tags(2).values()


def test_a_version_remembers_an_unusual_alias_as_those_of_the_last_release_do(registry):
    registry.register("fair", "promote.alias=staging")
    registry.register("best")
    assert [ALIAS_TAG in registry.model.tags(version) for version in (1, 2)] == [True, False]
    assert [registry.model.competes_for(version) for version in (1, 2)] == ["staging", "champion"]
    registry.model.set_tag(2, "trainrelay.alias", "canary")
    assert registry.model.competes_for(2) == "canary"


def test_a_sentence_is_told_once_and_a_users_text_stays_text(registry):
    version = registry.foreign()
    for _ in range(2):
        tell(registry.model, version, "Declined", "2026-01-15", "[a](b) <i>\n" + "x" * 9000)
    (sentence,) = story(registry, version)
    assert len(sentence) < 500 and not set(sentence) & set("[]<>")


def test_mlflow_has_the_figures_of_the_step_that_shipped_not_of_the_last(project):
    code = """
        class Spoil:
            def before_step(self, training):
                if training.step == 20:
                    training.model.head[1].weight.data *= -1
    """
    project.write("mine.py", code)
    report = project.flow("promote={}", "train.hooks=[{target: 'mine:Spoil'}]")
    with project.store.connection.to("read") as client:
        run = client.get_run(client.get_model_version("tiny", "1").run_id)

    assert run.data.metrics["shipped/accuracy"] == report["metrics"]["accuracy"]
    assert run.data.metrics["val/accuracy"] < report["metrics"]["accuracy"]
    assert "mlflow.log-model.history" in run.data.tags
    assert show(run.data.tags["trainrelay.flow_run_names"]).data["version"] == 1
