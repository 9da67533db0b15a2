import pytest

from tests.harness.own_code import examples, train, train_linear  # noqa: F401
from trainrelay.process import fork_server


@pytest.fixture(scope="module", autouse=True)
def _trainers_imported_once():
    fork_server.preload("trainrelay.callbacks.lightning", "transformers.trainer")
