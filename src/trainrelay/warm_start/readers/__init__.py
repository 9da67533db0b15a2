"""Every format, read as data: no file runs code."""

import zipfile
from pathlib import Path

import safetensors.torch

from trainrelay.errors import DataError, RecipeError, TrainrelayError
from trainrelay.recipe.warm_start import WarmStart
from trainrelay.warm_start import files
from trainrelay.warm_start.readers import caffe2, keras, pickles, tensorflow, wrappers
from trainrelay.warm_start.weights import Weights

_OLD_TORCH_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")


def read(path: Path, settings: WarmStart) -> Weights:
    """The weights in `path`, and with `settings.state` the trainer's state too."""
    try:
        weights = _read(path, settings)
    except (TrainrelayError, MemoryError):
        raise
    except Exception as error:  # a parser that is given damaged bytes may raise anything
        raise DataError(
            f"cannot read {path}: {error or type(error).__name__}\n"
            "It may be damaged or cut short; get it again."
        ) from error
    if not weights.tensors:
        raise DataError(f"{path} holds no tensors; check warm_start.from")
    return weights


def _read(path: Path, settings: WarmStart) -> Weights:
    # Told by content, because .pt, .bin, .ckpt and .pkl each stand for several formats.
    with path.open("rb") as file:
        head = file.read(64)
    if path.suffix == ".json":
        weights = _read_shards(path, settings)
    elif path.suffix == ".index":
        weights = tensorflow.read(path)
    elif head[8:10] == b'{"' or head[8:10] == b"{}":
        weights = Weights(safetensors.torch.load_file(path))
    elif head.startswith(b"\x89HDF"):
        weights = keras.read(path, path)
    elif head.startswith(b"PK\x03\x04"):
        with zipfile.ZipFile(path) as archive:
            if keras.IN_ARCHIVE not in archive.namelist():
                return wrappers.unwrap(pickles.load_torch(path), path, settings)
            with archive.open(keras.IN_ARCHIVE) as inner:
                weights = keras.read(inner, path)
    elif _OLD_TORCH_MAGIC in head:
        return wrappers.unwrap(pickles.load_torch(path), path, settings)
    elif head.startswith((b"\x80", b"(d", b"}", b"ccollections")):
        weights = wrappers.unwrap(pickles.load_plain(path), path, settings)
        return caffe2.translate(weights) if caffe2.wrote(weights) else weights
    else:
        raise DataError(f"{path} {_what_else(head)}")
    if settings.entry is not None:
        raise RecipeError(
            f"{path} has no entries; remove warm_start.entry, and choose a part of the file with "
            "warm_start.modules"
        )
    return weights


def _read_shards(index: Path, settings: WarmStart) -> Weights:
    shards = {}
    for shard in files.shard_paths(index):
        if shard.suffix == ".json":
            raise DataError(f"{index} names another index, {shard.name}, as a shard")
        shards[shard.name] = read(shard, settings).tensors
    tensors = {}
    for key, name in files.shard_of_key(index).items():
        if key not in shards[name]:
            raise DataError(f"{index} places {key} in {name}, which lacks it; get both again")
        tensors[key] = shards[name][key]
    return Weights(tensors)


def _what_else(head: bytes) -> str:
    if not head:
        return "is empty; get it again"
    if head.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not the weights; run `git lfs pull`"
    if head.lstrip().startswith(b"<"):
        return "is a web page, not weights; delete it, and use the address of the file itself"
    return (
        "is in no known format; use safetensors, a PyTorch file, a Detectron .pkl, a Keras .h5 "
        "or .keras, or the .index of a TensorFlow checkpoint"
    )
