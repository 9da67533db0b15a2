import functools
import gzip
import http.server
import struct
import threading

import numpy as np
import pytest
import torch

from trainrelay.disk import dirs
from trainrelay.errors import DataError, RecipeError
from trainrelay.model_zoo.fashion_mnist import FashionMNIST, conv_net


def idx(array):
    return struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "published"
    folder.mkdir()
    for prefix, rows in (("train", range(24)), ("t10k", range(100, 105))):
        rows = np.array(rows, np.uint8)
        images = rows[:, None, None] * np.ones((28, 28), np.uint8)
        (folder / f"{prefix}-images-idx3-ubyte.gz").write_bytes(gzip.compress(idx(images)))
        (folder / f"{prefix}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(idx(rows % 10)))
    return folder


@pytest.fixture
def url(folder):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def rows(dataset):
    return [(round(float(image.mean()) * 255), label) for image, label in dataset]


def test_validation_is_cut_from_the_training_file(folder, url):
    train, val, test = (FashionMNIST(split, folder, url) for split in ("train", "val", "test"))
    assert rows(train) == [(row, row % 10) for row in range(22)]
    assert rows(val) == [(22, 2), (23, 3)]
    assert rows(test) == [(row, row % 10) for row in range(100, 105)]
    assert len({part.fingerprint() for part in (train, val, test)}) == 3


def test_missing_files_are_downloaded_to_the_cache_once(folder, url, tmp_path, monkeypatch):
    monkeypatch.setattr(dirs, "cache", lambda: tmp_path / "cache")
    first = FashionMNIST("test", "", url)
    assert (tmp_path / "cache/fashion-mnist/t10k-images-idx3-ubyte.gz").exists()
    assert rows(FashionMNIST("test", "", f"{url}/gone")) == rows(first)
    assert first.fingerprint() == FashionMNIST("test", folder, url).fingerprint()


def test_folder_that_has_the_files_is_not_written_to(folder, url):
    packed = folder / "t10k-labels-idx1-ubyte.gz"
    packed.with_suffix("").write_bytes(gzip.decompress(packed.read_bytes()))
    packed.unlink()
    before = sorted(folder.iterdir())
    assert rows(FashionMNIST("test", folder, url))[1] == (101, 1)
    assert sorted(folder.iterdir()) == before


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"<html>", "Not a gzipped file"),
        (gzip.compress(bytes(99))[:-9], "ended before"),
        (gzip.compress(b"<html>"), "not an IDX file"),
        (gzip.compress(idx(np.zeros(5, np.uint8))[:-1]), "4 values, but its header says 5"),
        (gzip.compress(idx(np.zeros(4, np.uint8))), "not a pair"),
    ],
    ids=range(5),
)
def test_damaged_file_is_named(folder, url, content, cause):
    (folder / "t10k-labels-idx1-ubyte.gz").write_bytes(content)
    with pytest.raises(DataError, match=f"t10k-labels.*{cause}"):
        FashionMNIST("test", folder, url)


def test_unknown_split_is_refused(folder, url):
    with pytest.raises(RecipeError, match="did you mean val"):
        FashionMNIST("valid", folder, url)


def test_network_is_two_convolutions_with_pooling():
    model = conv_net()
    kinds = [type(module) for module in model.modules()]
    assert kinds.count(torch.nn.Conv2d) == kinds.count(torch.nn.MaxPool2d) == 2
    assert model(torch.rand(3, 1, 28, 28)).shape == (3, 10)
