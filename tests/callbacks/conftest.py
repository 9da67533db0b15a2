import pytest

from tests.harness.commands import preload
from tests.harness.own_code import examples, train, train_linear  # noqa: F401


@pytest.fixture(scope="module", autouse=True)
def _trainers_imported_once():
    preload("trainrelay.callbacks.lightning", "transformers.trainer")
