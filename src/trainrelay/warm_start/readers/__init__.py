"""Every format, read as data: no file runs code."""

import zipfile
from pathlib import Path

import safetensors.torch

from trainrelay.checkpoint.weights import non_persistent_in
from trainrelay.errors import DataError, RecipeError
from trainrelay.recipe.sections.warm_start import WarmStartConfig
from trainrelay.warm_start import files, formats
from trainrelay.warm_start.readers import caffe2, keras, pickles, tensorflow, wrappers
from trainrelay.warm_start.weights import Weights


def read(path: Path, settings: WarmStartConfig) -> Weights:
    """The weights in `path`, and with `settings.state` the trainer's state too."""
    with formats.damage_named(path):
        weights = _read(path, settings)
    if not weights.tensors:
        raise formats.no_tensors(path)
    return weights


def _read(path: Path, settings: WarmStartConfig) -> Weights:
    match formats.identify(path):
        case "torch":
            return wrappers.unwrap(pickles.load_torch(path), path, settings)
        case "pickle":
            weights = wrappers.unwrap(pickles.load_plain(path), path, settings)
            return caffe2.translate(weights) if caffe2.wrote(weights) else weights
        case "index":
            weights = _read_shards(path, settings)
        case "safetensors":
            tensors = safetensors.torch.load_file(path)
            weights = Weights(tensors, buffers=non_persistent_in(path, tensors))
        case "hdf5":
            weights = keras.read(path, path)
        case "keras":
            with zipfile.ZipFile(path) as archive, archive.open(formats.KERAS_WEIGHTS) as inner:
                weights = keras.read(inner, path)
        case "tensorflow" | "tensorflow-shard":
            weights = tensorflow.read(path)
    if settings.entry is not None:
        raise RecipeError(
            f"{path} has no entries; remove warm_start.entry, and choose a part of the file with "
            "warm_start.modules"
        )
    return weights


def _read_shards(index: Path, settings: WarmStartConfig) -> Weights:
    shards = {shard.name: read(shard, settings).tensors for shard in files.shard_paths(index)}
    tensors = {}
    for key, name in files.shard_of_key(index).items():
        if key not in shards[name]:
            raise DataError(f"{index} places {key} in {name}, which lacks it; get both again")
        tensors[key] = shards[name][key]
    return Weights(tensors)
