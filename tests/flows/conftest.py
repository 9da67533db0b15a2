import shutil

import pytest

from tests.flows.site import Site
from trainrelay.store.mlflow.client import Connection


@pytest.fixture(scope="module")
def site(tmp_path_factory, empty_database):
    made = Site(tmp_path_factory.mktemp("site"))
    (home := made.root / "home").mkdir()
    shutil.copy(empty_database, home)
    made.connection = Connection(f"sqlite:///{home}/mlflow.db", home)
    yield made
    made.close()
