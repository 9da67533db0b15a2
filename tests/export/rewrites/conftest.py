import pytest

from tests.export import models
from tests.export.rewrites import cases


@pytest.fixture
def ship(ship, monkeypatch):
    """It also takes the names in cases.py."""
    for name, value in vars(cases).items():
        if getattr(value, "__module__", None) == cases.__name__:
            monkeypatch.setattr(models, name, value, raising=False)
    return ship
