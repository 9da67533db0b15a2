"""A home that was moved, copied or restored works where it is, and leaves the original alone."""

import json
import os
import shutil
import sqlite3
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from urllib.parse import quote

import pytest
from mlflow import MlflowClient

from tests.faults.scene import at, hooks, resumed_from
from tests.harness.project import assert_same_state, train_to_the_end
from tests.released.homes import dump
from trainrelay.errors import Killed, Outage, UsageError
from trainrelay.runs import lifecycle
from trainrelay.store.base import FOLDERS_TAG
from trainrelay.store.lookup import default_store, find_run
from trainrelay.store.mlflow.registered_model import RegisteredModel
from trainrelay.store.relocation.path_map import PathMap
from trainrelay.store.relocation.relocate import relocate


def copy(old, new, options="-a"):
    new.parent.mkdir(parents=True, exist_ok=True)
    subprocess.run(["cp", options, old, new], check=True)
    return new


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture
def store_in(monkeypatch):
    def enter(home):
        monkeypatch.setenv("TRAINRELAY_HOME", str(home))
        return default_store()

    return enter


@pytest.fixture
def home(tmp_path, empty_database, store_in, monkeypatch):
    """In a project, with a run that has a file and is the champion."""
    (made := tmp_path / "old é%41" / ".trainrelay").mkdir(parents=True)
    (made.parent / "recipe.yaml").touch()
    monkeypatch.chdir(made.parent)
    shutil.copy(empty_database, made)
    store = store_in(made)
    run = store.open("name", "id")
    run.files.put("versions/one/file", b"champion")
    run.set_tags({FOLDERS_TAG: json.dumps([str(made.parent)])})
    model = RegisteredModel(store.connection, "name")
    with store.connection.to("register") as client:
        client.create_registered_model("name")
        client.create_model_version("name", f"{run.artifact_uri}/versions/one", run.run_id)
    model.set_alias("champion", 1)
    return made


def assert_works_in(store, home):
    """For trainrelay and for MLflow's own client, with old runs and with new ones."""
    runs = [find_run(store, "id"), store.open("name", "new"), store.open("other", "new")]
    client = MlflowClient(store.connection.uri, store.connection.uri)
    for run in runs:
        assert run.files.root.is_relative_to(home)
        assert client.get_run(run.run_id).info.artifact_uri == run.files.root.as_uri()
    champion = RegisteredModel(store.connection, "name").files(1)
    assert champion.root.is_relative_to(home) and champion.get("file") == b"champion"
    version = client.get_model_version_by_alias("name", "champion")
    assert version.source == champion.root.as_uri()
    assert client.get_model_version_download_uri("name", "1") == version.source


def folders_of(store):
    return [Path(each) for each in json.loads(find_run(store, "id").info().tags[FOLDERS_TAG])]


def test_resume_in_a_copied_project_uses_its_code_and_leaves_the_original(project, store_in):
    shutil.copy(Path(__file__).parents[1] / "faults" / "trouble.py", project.folder)
    project.home = project.folder / ".trainrelay"
    store_in(project.home)
    project.use_mlflow()
    with pytest.raises(Killed):
        project.train(hooks(at(12, saved=10)), "train.retries=0")
    twin, before = copy(project.folder, project.root / "copy"), contents(project.folder)

    context = lifecycle.reopen(store_in(twin / ".trainrelay"), "one", [])
    lifecycle.adopt_recipe_and_code(context)
    resumed = train_to_the_end(context).run

    assert contents(project.folder) == before
    assert context.loaded.folders[0] == twin and resumed_from(resumed) == [None, 10]
    original = train_to_the_end(lifecycle.reopen(store_in(project.home), "one", [])).run
    assert resumed_from(original) == [None, 10]
    assert_same_state(resumed, original)


@pytest.mark.parametrize("how", [copy, Path.rename], ids=["copied", "moved"])
@pytest.mark.parametrize("name", ["new", "new ?#%2F'\"é", "old é%41 2"])
def test_project_works_in_its_new_place(home, store_in, tmp_path, how, name):
    new = how(home.parent, tmp_path / name) / ".trainrelay"
    before = contents(home.parent)

    assert_works_in(store := store_in(new), new)

    assert folders_of(store) == [new.parent]
    assert contents(home.parent) == before and home.parent.exists() == (how is copy)
    for spelling in (f"{home.parent.as_uri()}/", json.dumps(f"{home.parent}/")[1:-1]):
        assert spelling not in dump(new)


@pytest.mark.parametrize("place", ["backups/.trainrelay", "old é%41/backup", "elsewhere"])
def test_home_that_is_copied_alone_keeps_the_recipe_where_it_is(home, store_in, tmp_path, place):
    new = copy(home, tmp_path / place)
    (new.parent / "unrelated.yaml").touch()

    assert_works_in(store := store_in(new), new)

    assert folders_of(store) == [home.parent]


def test_home_is_followed_from_place_to_place_and_back(home, store_in, tmp_path):
    now = home
    for place in (tmp_path / "second", tmp_path / "third", home):
        relocate(now := now.rename(place))
        assert f"{now.as_uri()}/artifacts" in dump(now)
    assert "second" not in dump(home) and "third" not in dump(home)


def test_home_that_has_not_moved_is_only_read(home):
    before = contents(home)
    with closing(sqlite3.connect(home / "mlflow.db", isolation_level=None)) as writer:
        writer.execute("BEGIN IMMEDIATE")
        relocate(home)
    assert contents(home) == before


def test_home_with_a_link_left_at_its_old_place_is_one_home(home, store_in, tmp_path):
    home.symlink_to(new := home.rename(tmp_path / "larger disk"))
    assert_works_in(store_in(home), new)


@pytest.mark.parametrize("is_own", [True, False], ids=["the command's home", "another"])
def test_home_that_the_tracking_uri_names_is_a_home(home, store_in, tmp_path, monkeypatch, is_own):
    new, before = copy(home, tmp_path / "new"), contents(home.parent)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{new}/mlflow.db")

    assert_works_in(store_in(new if is_own else home), new)

    assert contents(home.parent) == before


def test_rewrite_that_fails_midway_changes_nothing(home, store_in, tmp_path, monkeypatch):
    new = copy(home, tmp_path / "new")
    before = dump(new)
    with monkeypatch.context() as patch, pytest.raises(Outage):
        patch.setattr(PathMap, "recipe_folder", None)  # the last statement calls it
        store_in(new).search()
    assert dump(new) == before
    assert_works_in(store_in(new), new)


def test_several_commands_may_be_the_first(home, store_in, tmp_path):
    new = copy(home, home.parent / "inner" / ".trainrelay")
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(relocate, [new] * 4))
    assert_works_in(store_in(new), new)


def test_files_stay_in_the_home_when_the_database_names_another_place(home, store_in, tmp_path):
    """As when a container and its host take turns with one home, each at a path of its own."""
    new = copy(home, tmp_path / "new")
    (store := store_in(new)).search()
    shutil.copyfile(home / "mlflow.db", new / "mlflow.db")
    before = contents(home)

    store.open("name", "id").files.delete("versions/one/file")

    assert contents(home) == before and not list(new.rglob("file"))


def test_runs_that_the_last_release_wrote_from_a_copy_are_fetched(home, store_in, tmp_path):
    shutil.rmtree((new := copy(home, tmp_path / "new")) / "artifacts")
    before = contents(home)
    assert_works_in(store_in(new), new)
    assert contents(home) == before


@pytest.mark.parametrize(
    ("how", "whole_project", "expected"),
    [
        (copy, True, "new/mlruns"),
        (Path.rename, True, "new/mlruns"),
        (copy, False, "new/artifacts"),
        (Path.rename, False, "old é%41/mlruns"),
    ],
)
def test_files_outside_the_home_are_never_shared_with_a_copy(
    home, store_in, tmp_path, how, whole_project, expected
):
    """The last release put them in ./mlruns while MLFLOW_TRACKING_URI named the home."""
    with (store := store_in(home)).connection.to("create") as client:
        client.create_experiment("outside", quote(f"{home.parent}/mlruns/7"))
    store.open("outside", "out").files.put("file", b"kept")
    new = how(home.parent if whole_project else home, tmp_path / "new")

    store = store_in(new / ".trainrelay" if whole_project else new)

    assert find_run(store, "out").files.get("file") == b"kept"
    for id in ("out", "next"):
        assert store.open("outside", id).files.root.is_relative_to(tmp_path / expected)


@pytest.mark.parametrize("linked", ["artifacts", "artifacts/*", "mlflow.db"])
def test_copy_that_shares_a_link_with_the_original_is_refused(home, store_in, tmp_path, linked):
    (part,) = home.glob(linked)
    part.symlink_to(part.rename(tmp_path / "larger disk"))
    shallow, before = copy(home, tmp_path / "shallow"), dump(home)

    with pytest.raises(UsageError, match=r"shallow is a copy of .* a link .* `cp -aL`"):
        store_in(shallow).search()

    assert dump(home) == before
    assert_works_in(store_in(deep := copy(home, tmp_path / "deep", "-aL")), deep)
    shutil.rmtree(home)
    assert_works_in(store_in(shallow), shallow)


def test_copy_that_shares_a_bucket_with_the_original_is_refused(home, store_in, tmp_path):
    with (store := store_in(home)).connection.to("create") as client:
        client.create_experiment("remote", "s3://bucket/runs")
    store.ledger("remote")
    with pytest.raises(UsageError, match="both keep remote's files in s3://bucket/runs"):
        store_in(copy(home, tmp_path / "new")).search()


def test_database_of_someones_own_server_is_left_as_it_is(tmp_path, empty_database, store_in):
    shutil.copy(empty_database, tmp_path)
    served = empty_database.with_name("artifacts") / "1"
    MlflowClient(f"sqlite:///{tmp_path}/mlflow.db").create_experiment("theirs", served.as_uri())
    before = dump(tmp_path)
    store_in(tmp_path).search()
    assert dump(tmp_path) == before


@pytest.mark.parametrize("by_uri", [False, True], ids=["home", "last release's tracking URI"])
def test_deployment_to_a_pool_leads_to_the_copy(project, store_in, monkeypatch, by_uri):
    from prefect import get_client

    from trainrelay.flows.deployment import recipe_bundle
    from trainrelay.recipe.load import load

    project.use_mlflow()
    project.fixture("prefect_url")
    labels = recipe_bundle.upload(lifecycle.check_code(load(project.recipe)))
    if by_uri:
        labels["trainrelay.store"] = f"sqlite:///{labels.pop('trainrelay.home')}/mlflow.db"
    with get_client(sync_client=True) as client:
        flow = str(client.create_flow_from_name(f"moved {by_uri}"))
        body = {"flow_id": flow, "name": "moved", "labels": labels}
        id = client.request("POST", "/deployments/", json=body).json()["id"]
        new = copy(project.root, project.root.with_name(f"{project.root.name}-copy"))
        served = Path(os.environ["PREFECT_HOME"]).with_name("server") / "prefect"
        (new / "home" / "prefect").symlink_to(served)  # as if that server were the copy's
        store_in(new / "home").search()
        labels = client.read_deployment(id).labels
        client.delete_deployment(id)

    monkeypatch.delenv("TRAINRELAY_HOME")
    recipe_bundle.use_deployed_store(labels)

    assert default_store().connection.home == new / "home"
    assert new / "project" in recipe_bundle.download(labels, []).folders
