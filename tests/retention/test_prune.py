"""The command, on an embedded store."""

import json
import shutil

import pytest
import torch
from mlflow import MlflowClient

from tests.released import homes
from tests.released.test_homes import assert_holds
from tests.retention.shelf import Shelf
from trainrelay import Checkpointer
from trainrelay.artifact.versions import find_damage
from trainrelay.checkpoint.protocol.freeing import Freed
from trainrelay.cli.commands.inspect import show, verify, weights
from trainrelay.cli.commands.prune import prune
from trainrelay.errors import UsageError
from trainrelay.registry.decision import Decision
from trainrelay.runs.freed import STARTS_FROM_TAG
from trainrelay.store.local_files import LocalFiles
from trainrelay.store.mlflow.registered_model import RegisteredModel
from trainrelay.store.status import RunOutcome, record_outcome


def nights(shelf, *promoted):
    for each in promoted:
        shelf.night(bool(each))
    return MlflowClient(shelf.store.connection.uri)


def test_dry_run_says_what_prune_then_frees(shelf, project):
    nights(shelf, 1, 1, 1, 0, 1, 1, 0)
    before, database = shelf.files(""), homes.dump(project.home)
    assert prune().data["freed_bytes"] == 0
    dry = prune(keep_runs=2, keep_versions=1, dry_run=True)
    assert (shelf.files(""), homes.dump(project.home)) == (before, database)

    done = prune(shelf.name, keep_runs=2, keep_versions=1)

    assert done.data == dry.data | {"dry_run": False}
    assert done.data["freed_bytes"] == sum(before[key] for key in before - shelf.files("").keys())
    assert (shelf.freed(), shelf.versions()) == ([1, 2, 3, 4, 5], [2, 3, 5, 6, 7])
    assert {number for number, _ in shelf.files("checkpoints", "exports")} == {6, 7}
    assert {number for number, _ in shelf.files("versions")} == {2, 3, 5, 6, 7}
    assert f"version 6 of {shelf.name}: it is the champion" in done.text
    shelf.check_whole()
    again = prune(keep_runs=2, keep_versions=1)
    assert (again.data["freed_bytes"], again.data["runs"], again.data["versions"]) == (0, [], [])
    assert [shelf.alias.roll_back().to for _ in range(3)] == [5, 3, 2]


def test_freed_run_keeps_its_json_and_the_decision_on_its_version(shelf):
    nights(shelf, 0, 1)
    before = show("1").data
    shelf.prune(runs=1, versions=1)
    after = show("1")

    changed = {key for key in before if before[key] != after.data[key]}
    assert changed == {"freed", "stored_bytes", "exports"} and after.data["freed"] is True
    assert after.data["exports"] == [before["exports"][0] | {"path": None, "uri": None}]
    assert "freed" in after.text and "trainrelay weights" not in after.text
    [path] = [path for path in shelf.runs[1].files.list("freed") if "version-1-" in path]
    tags = json.loads(shelf.runs[1].files.get(path))["tags"]
    assert json.loads(tags["trainrelay.decision.champion"])["reason"] == "as the test says"
    with pytest.raises(Freed, match="freed by `prune`"):
        weights("1", output=shelf.runs[1].files.root / "weights.safetensors")
    with pytest.raises(UsageError, match="no version 1 any more"):
        shelf.model.tags(1)
    with pytest.raises(Freed, match="use another id"):
        Checkpointer(shelf.name, {"model": torch.nn.Linear(8, 2)}, id="1").restore()
    assert show("1").data["status"] == "finished"


def test_what_is_always_kept_stays(shelf):
    client = nights(shelf, *[0] * 8)
    record_outcome(shelf.runs[1], RunOutcome.because("failed", "exception", "no memory"))
    shelf.runs[1].set_tags({"warm_start.sha256": "ab", "warm_start.run_id": shelf.runs[8].run_id})
    client.set_registered_model_alias(shelf.name, "by-hand", "2")
    client.copy_model_version(f"models:/{shelf.name}/3", "copied")
    client.create_model_version("copied", f"models:/{shelf.name}/4")
    client.create_model_version("copied", f"runs:/{shelf.runs[5].run_id}/exports/one")
    shelf.decide(6, Decision(False, "it waits", {"approval": "awaited"}))
    other = shelf.store.open("another recipe", "one")
    other.set_tags({STARTS_FROM_TAG: f"models:/{shelf.name}/7"})
    record_outcome(other, RunOutcome("running"))
    (third := shelf.store.open("another recipe", "two")).set_tags({STARTS_FROM_TAG: "run:2@best"})
    record_outcome(third, RunOutcome("running"))

    result = prune(shelf.name, keep_runs=0, keep_versions=0)

    assert (shelf.freed(), shelf.versions()) == ([3, 4, 6, 7], [1, 2, 3, 4, 6, 7])
    assert result.data["unfinished"] == [shelf.runs[1].run_id]
    shelf.check_whole()
    assert find_damage(RegisteredModel(shelf.store.connection, "copied"), 1) is None
    record_outcome(other, RunOutcome("finished"))
    assert [each.number for each in shelf.prune(versions=0).versions] == [7]


def test_only_the_named_recipe_is_pruned_and_a_scripts_runs_only_by_name(shelf):
    nights(shelf, 0)
    (other := Shelf(shelf.store, "other")).night(False)
    with Checkpointer("script", {"model": torch.nn.Linear(1, 1)}) as checkpointer:
        checkpointer.save(checkpointer.restore() + 1)

    prune("other", keep_runs=0, keep_versions=0)
    assert (shelf.freed(), shelf.versions(), other.freed(), other.versions()) == ([], [1], [1], [])
    assert [each["name"] for each in prune(keep_runs=0).data["runs"]] == [shelf.name]
    assert len(prune("script", keep_runs=0).data["runs"]) == 1
    with pytest.raises(UsageError, match="did you mean other"):
        prune("otter", keep_runs=1)
    with pytest.raises(UsageError, match="--keep-runs is 0 or more"):
        prune(keep_runs=-1)


def test_no_store_is_made_to_be_pruned(project):
    assert prune(keep_runs=1).data["freed_bytes"] == 0
    assert not project.home.exists()


def test_a_run_whose_folder_is_missing_does_not_hold_up_the_others(shelf):
    nights(shelf, 0, 0, 1)
    (folder := shelf.runs[1].files.root).rename(away := folder.with_name("away"))
    result = prune(keep_runs=1, keep_versions=1)
    assert "is it mounted?" in str(result.error) and result.data["freed_bytes"] > 0
    shutil.move(away, folder)
    assert (shelf.freed(), shelf.versions()) == ([2], [1, 3])
    assert prune(keep_runs=1, keep_versions=1).error is None
    assert (shelf.freed(), shelf.versions()) == ([1, 2], [3])


def test_a_night_reads_nothing_of_what_was_freed_before(shelf, monkeypatch):
    def counting(real):
        def call(*args, **kwargs):
            found = real(*args, **kwargs)
            reads[-1] += 1 + (len(found) if isinstance(found, list) else 0)
            return found

        return call

    reads = []
    for night in range(8):
        shelf.night(promoted=night == 0)
        if night == 4:
            record_outcome(failed := shelf.store.open(shelf.name, "x"), RunOutcome("failed"))
        reads.append(0)
        with monkeypatch.context() as patch:
            for name in ("get_run", "search_runs", "search_model_versions", "get_model_version"):
                patch.setattr(MlflowClient, name, counting(getattr(MlflowClient, name)))
            patch.setattr(LocalFiles, "list", counting(LocalFiles.list))
            shelf.prune(runs=2, versions=2)
    assert reads[3] == reads[-1] and len(shelf.versions()) == 3
    assert "trainrelay.freed" not in failed.info().tags


def test_home_of_the_last_release(project, empty_database):
    shown = homes.unpack(homes.archives()[0], project.root, empty_database)
    model = RegisteredModel(project.use_mlflow().connection, "tiny")

    result = prune(keep_runs=0, keep_versions=0).data

    assert [each["id"] for each in result["runs"]] == ["first", "second"]
    for id, then in shown.items():
        assert verify(id).data["intact"]
        now = show(id).data
        assert_holds(now, then | {"exports": now["exports"]})
        assert now["freed"] == (not project.run(id).files.list("checkpoints"))
    assert [find_damage(model, version) for version in (1, 2)] == [None, None]
    MlflowClient(model.connection.uri).set_registered_model_alias("tiny", "champion", "1")
    assert prune(keep_versions=0).data["versions"] == []
