"""The stores that users have: a folder, SQLite with local files, and servers with S3."""

import shutil
import uuid
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from tests.harness import servers
from trainrelay.store.folder import FolderStore
from trainrelay.store.lookup import default_store

ON_SERVERS = [
    pytest.param(k, marks=pytest.mark.xdist_group("servers")) for k in ("direct", "proxied")
]


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    """Two MLflow servers on one PostgreSQL and one S3. Each is reached through a faulty proxy."""
    folder = tmp_path_factory.mktemp("servers")
    with ExitStack() as stack:
        start = stack.enter_context
        database = start(servers.postgres_server())
        s3 = start(servers.FaultyProxy(start(servers.s3_server(folder))))
        fronts = {}
        for kind in ("direct", "proxied"):
            url = start(servers.mlflow_server(folder / kind, database, s3.url, kind == "proxied"))
            fronts[kind] = start(servers.FaultyProxy(url))
        served = folder / "direct" / "artifacts"
        yield SimpleNamespace(fronts=fronts, s3=s3, served=served, database=database)


@pytest.fixture(scope="session")
def shared_home(tmp_path_factory, empty_database):
    """For tests that keep to an experiment of their own. Each new database costs a connection."""
    shutil.copy(empty_database, home := tmp_path_factory.mktemp("shared-home"))
    return home


@pytest.fixture
def use(request, tmp_path, monkeypatch):
    """Makes the store of a kind the one that the environment names."""

    def store_of(kind):
        monkeypatch.chdir(tmp_path)
        if kind == "folder":
            return FolderStore(tmp_path / "store")
        if kind == "sqlite":
            (home := tmp_path / "home").mkdir()
            shutil.copy(request.getfixturevalue("empty_database"), home)
            monkeypatch.setenv("TRAINRELAY_HOME", str(home))
            return default_store()
        if kind == "shared sqlite":
            monkeypatch.setenv("TRAINRELAY_HOME", str(request.getfixturevalue("shared_home")))
            return default_store()
        cluster = request.getfixturevalue("cluster")
        for proxy in (cluster.s3, *cluster.fronts.values()):
            request.addfinalizer(proxy.heal)
        monkeypatch.setenv("MLFLOW_TRACKING_URI", cluster.fronts[kind].url)
        for key, value in servers.s3_environment(cluster.s3.url).items():
            monkeypatch.setenv(key, value)
        return default_store()

    return store_of


@pytest.fixture(params=["folder", "shared sqlite", *ON_SERVERS])
def store(request, use):
    return use(request.param)


@pytest.fixture(params=["shared sqlite", *ON_SERVERS[1:]])
def mlflow_store(request, use):
    """One for each database."""
    return use(request.param)


@pytest.fixture(params=ON_SERVERS)
def remote(request, use, cluster):
    """A store on a server, the proxy before the server, and the one that its files pass first."""
    front = cluster.fronts[request.param]
    files = cluster.s3 if request.param == "direct" else front
    return SimpleNamespace(store=use(request.param), front=front, files=files, s3=cluster.s3)


@pytest.fixture
def name():
    """Tests share the stores, so each has an experiment of its own."""
    return f"test-{uuid.uuid4().hex}"


@pytest.fixture
def run(store, name):
    return store.open("shared by tests", name)
