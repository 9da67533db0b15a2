"""Whole runs against a real MLflow server, behind a proxy that fails."""

import shutil
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.faults import scene
from tests.faults.scene import EVERY_FIFTH, at, hooks, resumed_from
from tests.harness.servers import FaultyProxy, mlflow_server
from trainrelay.errors import Killed, Outage, UsageError
from trainrelay.store.lookup import default_store

pytestmark = pytest.mark.xdist_group("outages")

BRIEF = "checkpoint.outage=0.5"


@pytest.fixture(scope="module")
def server(tmp_path_factory, empty_database):
    shutil.copy(empty_database, folder := tmp_path_factory.mktemp("mlflow"))
    with mlflow_server(folder) as url:
        yield url


@pytest.fixture
def proxy(project, server, monkeypatch):
    with FaultyProxy(server) as made:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", made.url)
        project.store = default_store()
        yield made


@pytest.fixture
def id():
    return uuid.uuid4().hex[:8]


@pytest.fixture
def in_background(project, proxy):
    with ThreadPoolExecutor() as pool:
        yield pool.submit
        proxy.heal()
        scene.go_on(project)


@pytest.mark.slow
def test_store_down_at_the_start_is_named_and_then_waited_for(project, proxy, id, caplog):
    proxy.down()
    with pytest.raises(Outage, match=f"MLflow at {proxy.url}"):
        project.open(BRIEF, id=id)
    proxy.heal()
    with pytest.raises(UsageError, match="no run"):
        project.run(id)
    caplog.clear()
    proxy.fail("drop", times=1)
    assert project.open(id=id).run.run_id == project.run(id).run_id
    assert "Trying again for up to" in caplog.text and "the store answers again" in caplog.text


def test_training_rides_out_an_outage(project, proxy, id, in_background, assert_unharmed, caplog):
    pauses = hooks(at(7, "pause", saved=5), at(19, "pause"))
    training = in_background(project.train, EVERY_FIFTH, pauses, "checkpoint.outage=900", id=id)
    scene.paused_trainer(project)
    proxy.down()
    scene.go_on(project)
    scene.paused_trainer(project)  # twelve steps on, past two saves
    scene.wait_until(lambda: "steps since step 5 are at risk" in caplog.text)
    assert f"MLflow at {proxy.url}" in caplog.text and "Trying again for up to" in caplog.text
    proxy.heal()
    scene.go_on(project)
    run = training.result().run
    assert resumed_from(run) == [None]
    assert_unharmed(run, EVERY_FIFTH)


def test_longer_outage_stops_the_run_resumably(project, proxy, id, in_background, assert_unharmed):
    overrides = EVERY_FIFTH, hooks(at(12, "pause", saved=10)), BRIEF
    training = in_background(project.train, *overrides, id=id)
    scene.paused_trainer(project)
    proxy.down()
    scene.go_on(project)
    with pytest.raises(Outage, match=f"MLflow at {proxy.url}"):
        training.result()
    proxy.heal()
    run = project.train(*overrides, id=id).run
    assert resumed_from(run) == [None, 10]
    assert_unharmed(run, EVERY_FIFTH)


def test_failed_uploads_and_lost_answers_are_repeated(project, proxy, id, assert_unharmed):
    faults = [
        proxy.fail(503, "PUT", "safetensors", times=2),
        proxy.fail(500, "PUT", "step-", times=1),
        proxy.fail(502, "PUT", "step-", times=1, after=True),
        proxy.fail(503, "DELETE", times=1),
        proxy.fail(504, "POST", "log-parameter", times=3, after=True),
    ]
    # Saves are skipped while the store is out, so only the first and the last are sure to come.
    run = project.train(EVERY_FIFTH, "checkpoint.keep.last=1", id=id).run
    assert [fault.hits for fault in faults] == [fault.times for fault in faults]
    assert resumed_from(run) == [None]
    assert_unharmed(run, EVERY_FIFTH)


def test_failed_download_is_never_taken_for_damage(project, proxy, id, assert_unharmed, caplog):
    overrides = EVERY_FIFTH, hooks(at(17, saved=15)), "train.retries=0"
    with pytest.raises(Killed):
        project.train(*overrides, id=id)
    run = project.run(id)
    before = run.files.list("checkpoints")
    for newest in (scene.shard_file(run, 15).name, "step-00000015.json"):
        proxy.fail(503, "GET", newest)
        with pytest.raises(Outage, match=newest):
            project.train(*overrides, BRIEF, id=id)
        proxy.heal()
        assert scene.status(run) == ("failed", "store") and run.files.list("checkpoints") == before
    fault = proxy.fail(500, "GET", "artifacts/.*safetensors$", times=2)
    project.train(*overrides, id=id)
    assert fault.hits == 2 and "damaged" not in caplog.text
    assert resumed_from(run)[-1] == 15
    assert_unharmed(run, EVERY_FIFTH)
