import hashlib
import re
from pathlib import Path

import pytest
import torch

from tests.export import data
from trainrelay.errors import RecipeError
from trainrelay.export.local_paths import without_paths

VOCABULARY = {"target": "tests.export.models:write_vocabulary"}


def test_metadata_has_what_a_consumer_needs_and_each_key_is_documented(ship):
    shipped = ship("Linear", only="trace", metrics={"other": 0.5})
    metadata = shipped.metadata
    digest = hashlib.sha256((shipped.folder / "model.onnx").read_bytes()).hexdigest()
    documented = (Path(__file__).parents[2] / "docs/export.md").read_text()
    assert [key for key in [*metadata, *shipped.report] if f"`{key}`" not in documented] == []
    assert metadata.pop("recipe")["model"]["target"] == "tests.export.models:Linear"
    assert metadata.pop("versions")["torch"] == torch.__version__.partition("+")[0]
    assert metadata == {
        "metadata_version": 1,
        "name": "case",
        "format": "onnx",
        "file": "model.onnx",
        "exporter": "trace",
        "opset": 18,
        "fp16": False,
        "signature": {
            "inputs": [{"name": "x", "dtype": "float32", "shape": ["batch", 6]}],
            "outputs": [{"name": "output", "dtype": "float32", "shape": ["batch", 3]}],
        },
        "checked_sizes": {"batch": [1, 17]},
        "classes": ["ant", "bee", "wasp"],
        "preprocessing": {"mean": [0, 0], "resize": [8, 8]},
        "run_id": "a-run",
        "step": 5,
        "checkpoint_sha256": "f" * 64,
        "metrics": {"other": 0.5},
        "files": {"model.onnx": digest},
    }


def test_the_recipe_overrides_the_data_sets_descriptions_and_text_stays_text(ship):
    given = {"classes": ["/m/01g317", "/usr/bin", "é <b>"], "preprocessing": "x /255, mean/std"}
    metadata = ship("Linear", only="trace", **given).metadata
    assert {key: metadata[key] for key in given} == given


def test_a_transform_is_described_in_the_same_words_each_time(ship, monkeypatch, tmp_path):
    described = {"step": object(), "table": tmp_path / "table.txt", "limit": float("inf")}
    monkeypatch.setattr(data.Rows, "preprocessing", described)
    monkeypatch.setattr(data.Rows, "classes", range(3))
    metadata = ship("Linear", only="trace").metadata
    assert metadata["classes"] == [0, 1, 2]
    assert metadata["preprocessing"] == {
        "step": "<object object>",
        "table": ".../table.txt",
        "limit": "Infinity",
    }


@pytest.mark.parametrize(
    ("text", "cut"),
    [
        ("/tmp/ann/data", ".../data"),
        ("/tmp/ann lee/my data/", ".../my data"),
        ("/tmp", ".../tmp"),
        ("~/data/set", ".../set"),
        ("${DATA:-/tmp/ann/data}", "${DATA:-.../data}"),
        ("file:///tmp/ann/w.pth", "file://.../w.pth"),
        ("sqlite:////tmp/ann/rows.db", "sqlite:///.../rows.db"),
        ("--root=/tmp/ann/data", "--root=.../data"),
        ("Load(path='/tmp/ann/v.txt', n=2)", "Load(path='.../v.txt', n=2)"),
        ("https://ann:secret@example.org/tmp/w.pth", "https://example.org/tmp/w.pth"),
        *((same, same) for same in ("hf://timm/resnet18", "data/tmp/x", "${DATA}/tmp", "a / b")),
    ],
)
def test_paths_are_cut_to_their_last_part(text, cut):
    assert without_paths({text: [text]}) == {cut: [cut]}
    assert without_paths(text, elsewhere_too=True) == cut


def test_a_recipe_loses_the_paths_of_the_machine_that_it_came_from_too():
    assert without_paths("/no-such-mount/ann/data", elsewhere_too=True) == ".../data"


def test_files_folders_and_targets_ship_beside_the_model(ship, tmp_path):
    (tmp_path / "notes.txt").write_text("notes")
    (tmp_path / "tables").mkdir()
    (tmp_path / "tables/a.csv").write_text("a")
    shipped = ship("Linear", only="trace", files=["notes.txt", "tables", VOCABULARY])
    names = ["model.onnx", "notes.txt", "tables/a.csv", "tokenizer/vocab.txt"]
    assert list(shipped.metadata["files"]) == names
    assert (shipped.folder / "tokenizer/vocab.txt").read_text() == "ant\nbee\n"
    assert shipped.report["bytes"] == (shipped.folder / "model.onnx").stat().st_size


@pytest.mark.parametrize(
    "name", ["model.onnx", "model.pt", "metadata.json", "report.md/x", "tokenizer/vocab.txt"]
)
def test_an_added_file_replaces_no_other(ship, name):
    with pytest.raises(RecipeError, match=rf"export.files.*the name {re.escape(name)} is taken"):
        ship("Linear", only="trace", files=[VOCABULARY, VOCABULARY | {"args": {"name": name}}])


def test_a_missing_file_is_an_error_in_the_recipe(ship):
    with pytest.raises(RecipeError, match=r"there is no file gone\.txt"):
        ship("Linear", only="trace", files=["gone.txt"])
