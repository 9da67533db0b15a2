import argparse
import collections
import json
import os
import pickle
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch

from tests.warm_start.models import Net
from tests.warm_start.steps import assert_same, settings, start
from trainrelay.errors import DataError
from trainrelay.warm_start.readers.dispatch import read


class Calls:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


def dump(value, path):
    path.write_bytes(pickle.dumps(value))


def old_save(value, path):
    torch.save(value, path, _use_new_zipfile_serialization=False)


@pytest.mark.parametrize("write", [torch.save, old_save, dump])
def test_file_that_would_run_code_is_refused_with_how_to_convert(tmp_path, write, monkeypatch):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    marker = tmp_path / "ran"
    write({"model": Net().state_dict(), "x": Calls(os.mkdir, str(marker))}, tmp_path / "file")
    with pytest.raises(DataError, match=r"(?s)mkdir, so loading it could run code.*torch\.save"):
        read(tmp_path / "file", settings())
    assert not marker.exists()


def test_code_in_a_pickle_within_a_pickle_is_refused(tmp_path):
    marker = tmp_path / "ran"
    old_save(Calls(os.mkdir, str(marker)), tmp_path / "inner")
    inner = Calls(torch.storage._load_from_bytes, (tmp_path / "inner").read_bytes())
    dump({"weight": inner}, tmp_path / "outer.pkl")
    with pytest.raises(DataError, match="mkdir, so loading it could run code"):
        read(tmp_path / "outer.pkl", settings())
    assert not marker.exists()


def test_whole_pickled_model_is_refused(tmp_path):
    torch.save(Net(), tmp_path / "model.pt")
    with pytest.raises(DataError, match=r"calls for tests\.warm_start\.models\.Net"):
        read(tmp_path / "model.pt", settings())


def test_torchscript_archive_is_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "model.pt", "w") as archive:
        archive.writestr("model/constants.pkl", pickle.dumps(()))
    with pytest.raises(DataError, match=r"(?s)TorchScript program.*torch\.jit\.load"):
        read(tmp_path / "model.pt", settings())


@pytest.mark.parametrize("write", [torch.save, dump])
def test_training_arguments_beside_the_weights_are_harmless(tmp_path, write):
    source, model = Net(), Net()
    notes = {
        "args": argparse.Namespace(out=Path("out"), sizes=range(3), seen={1}),
        "history": collections.defaultdict(list, loss=[np.float32(0.5)]),
        "torch": torch.__version__,
        "random": np.random.get_state(),
    }
    write({"state_dict": source.state_dict(), **notes}, tmp_path / "file")
    start(model, tmp_path / "file")
    assert_same(model, source)
    assert "argparse.Namespace" not in str(torch.serialization.get_safe_globals())


def test_keras_file_cannot_read_another_file(tmp_path):
    (tmp_path / "other").write_bytes(bytes(16))
    with h5py.File(tmp_path / "model.h5", "w") as file:
        file.create_dataset("dense/bias", (4,), "f4", external=[(str(tmp_path / "other"), 0, 16)])
    with pytest.raises(DataError, match="would be read from another file"):
        read(tmp_path / "model.h5", settings())


def test_index_cannot_name_a_shard_outside_its_folder(tmp_path):
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {"a": "../other.safetensors"}}))
    with pytest.raises(DataError, match="not in its own folder"):
        start(Net(), index)
