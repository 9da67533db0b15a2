"""A file past a limit is refused at once and by name, and what people really have is not."""

import io
import json
import os
import pickle
import re
import zipfile
from functools import partial

import h5py
import numpy as np
import psutil
import pytest
import safetensors.torch
import torch
from torch.utils import serialization

from tests.capped import outcomes_under_caps
from tests.warm_start import steps
from tests.warm_start.steps import settings
from trainrelay.process.job import Job
from trainrelay.warm_start.readers.dispatch import read

HUGE = max(200 * 10**9, 2 * (psutil.virtual_memory().total + psutil.swap_memory().total))
REPEATS, DEEP, UNPACKS = "limit of 10,000,000 values", "limit of 100 levels", "limit of 100 times"
UNKNOWN, MEMORY = "no known format", "limit is this machine's memory"
TENSOR = safetensors.torch.save({"w": torch.ones(1)})

old_save = partial(torch.save, _use_new_zipfile_serialization=False)


def dump(value, path, protocol=None):
    path.write_bytes(pickle.dumps(value, protocol))


def layered(wrap, levels, value=0):
    for _ in range(levels):
        value = wrap(value)
    return value


def saving(save, extra):
    return lambda path: save({"model": {"w": torch.ones(1)}, "extra": extra()}, path)


def shared_lists():
    return layered(lambda inner: [inner, inner], 40)


def shared_dicts():
    return layered(lambda inner: {"a": inner, "b": inner}, 40)


def own_member():
    value = []
    value.append(value)
    return value


def raw(content):
    return lambda path: path.write_bytes(content)


def archive(members):
    def write(path):
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as made:
            for name, content in members.items():
                made.writestr(name, content)

    return write


def keyed_by_tuple(wrap, levels):
    """Python could not build this dict, so its pickle is put together from opcodes."""
    return b"\x80\x02}K\x00" + wrap * levels + b"K\x00s."


SHARED_KEY = keyed_by_tuple(pickle.BINPUT + b"\0" + pickle.BINGET + b"\0" + pickle.TUPLE2, 40)


def sparse(head):
    def write(path):
        path.write_bytes(head)
        os.truncate(path, HUGE)

    return write


def archive_that_declares_much(path):
    with zipfile.ZipFile(path, "w") as made:
        made.writestr("model.weights.h5", b"")
        made.infolist()[0].file_size = 10**11


def hdf5(name="dense/kernel", **options):
    def write(path):
        with h5py.File(path, "w") as file:
            file.create_dataset(name, dtype="f4", **options)

    return write


def keras_archive(path):
    hdf5(shape=(10**6, 10**6))(inner := io.BytesIO())
    archive({"model.weights.h5": inner.getvalue()})(path)


def index(metadata="0", shard="w.safetensors"):
    return raw(f'{{"metadata": {metadata}, "weight_map": {{"w": {json.dumps(shard)}}}}}'.encode())


def index_of_a_huge_shard(path):
    sparse(b"")(path.with_name("shard.bin"))
    index(shard="shard.bin")(path)


def with_header(text):
    return raw(len(text).to_bytes(8, "little") + text.encode())


CASES = {
    "lists.pt": (saving(torch.save, shared_lists), REPEATS),
    "lists-old.pt": (saving(old_save, shared_lists), REPEATS),
    "lists.pkl": (saving(dump, shared_lists), REPEATS),
    "dicts.pt": (saving(torch.save, shared_dicts), REPEATS),
    "key.pt": (archive({"a/data.pkl": SHARED_KEY, "a/version": "3"}), REPEATS),
    "key.pkl": (raw(SHARED_KEY), REPEATS),
    "deep-key.pkl": (raw(keyed_by_tuple(pickle.TUPLE1, 10**6)), DEEP),
    "deep.pkl": (raw(b"\x80\x02" + b"]" * 10**5 + b"a" * (10**5 - 1) + b"."), DEEP),
    "cycle.pt": (saving(torch.save, own_member), DEEP),
    "memo.pkl": (raw(b"\x80\x02}r\xff\xff\xff\x7f."), "more objects than it can hold"),
    "length.pkl": (raw(b"\x80\x04\x8e" + (10**12).to_bytes(8, "little")), "damaged or cut short"),
    "view.pt": (saving(torch.save, lambda: torch.ones(1).expand(10**12)), UNPACKS),
    "bytearray.pt": (
        archive({"a/data.pkl": b"\x80\x02cbuiltins\nbytearray\nJ\xff\xff\xff\x7f\x85R."}),
        UNPACKS,
    ),
    "opcodes.pt": (archive({"a/data.pkl": b"\x80\x02" + b"N" * 10**7}), UNPACKS),
    "declared.keras": (archive_that_declares_much, UNPACKS),
    "shape.h5": (hdf5(shape=(10**6, 10**6)), UNPACKS),
    "shape.keras": (keras_archive, UNPACKS),
    "deep.h5": (hdf5("a/" * 2000 + "kernel", shape=(1,)), DEEP),
    "deep.safetensors": (with_header('{"w":' + "[" * 10**5), "damaged or cut short"),
    "zeros.pt": (sparse(b""), UNKNOWN),
    "rows.bin": (sparse(b'{"rows":{"a": 1}}\n'), UNKNOWN),
    "padded.safetensors": (sparse(TENSOR), "damaged or cut short"),
    "huge.zip": (sparse(b"PK\x03\x04"), MEMORY),
    "huge.pkl": (sparse(pickle.dumps({})), MEMORY),
    "huge.h5": (sparse(b"\x89HDF"), MEMORY),
    "huge.index": (sparse(b""), "not the index of a TensorFlow checkpoint"),
    "huge.json": (sparse(b"{"), "index of shards is 64 MiB"),
    "photos.zip": (archive({"cat.jpg": b"x"}), "neither PyTorch's nor Keras's"),
    "pipe.pt": (os.mkfifo, "not a regular file"),
    "shard.json": (index_of_a_huge_shard, UNKNOWN),
    "deep.json": (index("[" * 10**5 + "]" * 10**5), DEEP),
    "deepish.json": (index("[" * 100 + "]" * 100), DEEP),
    "wide.json": (lambda path: index(f"[{'[],' * 10**7}0]")(path), "limit of 1,000,000"),
    "digits.json": (index("9" * 5000), "5,000 digits, over the limit of 100"),
    "name.json": (index(shard="x" * 5000), "not in its own folder"),
}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("limits")
    for name, (write, _) in CASES.items():
        write(folder / name)
    jobs = {name: Job(steps.value, settings(folder / name)) for name in CASES}
    found = outcomes_under_caps(jobs, imports=["h5py"])
    for file in folder.iterdir():
        file.unlink()
    return found


@pytest.mark.xdist_group("warm-start-limits")
@pytest.mark.parametrize("name", CASES)
def test_file_past_a_limit_is_refused_by_name_within_the_caps(outcomes, name):
    file = "shard.bin" if name == "shard.json" else name
    assert re.match(rf"(?s)DataError: .*/{file}\b.*{re.escape(CASES[name][1])}", outcomes[name])


@pytest.mark.parametrize(
    "save", [torch.save, old_save, dump, partial(dump, protocol=2), partial(dump, protocol=5)]
)
def test_sharing_that_trainers_really_do_is_read(tmp_path, save):
    tensor, config = torch.ones(2), dict.fromkeys(map(str, range(200)), (0.9, 0.999))
    saved = {
        "model": (state := {f"layer{n}.weight": tensor for n in range(500)}),
        "ema": state,
        "history": [config] * 5000,
        "mask": torch.ones(1, 512, 512).expand(64, -1, -1),
        "nested": layered(lambda inner: {"a": inner}, 99),
    }
    save(saved, tmp_path / "file")
    for entry in (None, "ema"):
        assert read(tmp_path / "file", settings(entry=entry)).tensors.keys() == state.keys()


def test_text_pickle_of_python_2_is_read(tmp_path):
    written = pickle.dumps({"w": np.ones(1, "<f4")}, 0)
    # Python 2 wrote an array's bytes as an escaped string, where Python 3 calls an encoder.
    written, count = re.subn(
        rb"(?s)c_codecs\nencode\n.*?Rp\d+\n|g\d+\n\(V\\u0000.*?Rp\d+\n",
        lambda _: b"S'\\x00\\x00\\x80?'\n",
        written,
    )
    assert count == 2
    (tmp_path / "old.pkl").write_bytes(written)
    assert read(tmp_path / "old.pkl", settings()).tensors["w"].tolist() == [1.0]


def test_pytorch_file_without_checksums_is_read(tmp_path):
    with serialization.config.patch("save.compute_crc32", False):
        torch.save({"w": torch.ones(1)}, tmp_path / "file")
    assert read(tmp_path / "file", settings()).tensors["w"].tolist() == [1.0]


def test_compressed_zeros_are_read(tmp_path):
    hdf5(data=np.zeros((2000, 2000)), compression="gzip")(tmp_path / "model.h5")
    assert read(tmp_path / "model.h5", settings()).tensors["dense.weight"].shape == (2000, 2000)
