import textwrap

import pytest

from tests.harness.project import RECIPE
from trainrelay.errors import RecipeError
from trainrelay.recipe.load import load


@pytest.fixture
def loaded(tmp_path, monkeypatch):
    """Loads the tiny recipe with more lines after it, or other content in its place."""
    monkeypatch.chdir(tmp_path)

    def loaded(more="", *overrides, content=None):
        text = RECIPE + textwrap.dedent(more) if content is None else content
        (tmp_path / "r.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return load("r.yaml", overrides)

    return loaded


@pytest.fixture
def refusal(loaded):
    def refusal(*args, **kwargs):
        with pytest.raises(RecipeError) as caught:
            loaded(*args, **kwargs)
        return str(caught.value)

    return refusal
