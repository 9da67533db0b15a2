"""Finds a file's reader. To add a format, write a `WeightsReader` and list it in `READERS`."""

import hashlib
import stat
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

from trainrelay.disk.checksum import file_sha256
from trainrelay.errors import DataError, RecipeError, TrainrelayError
from trainrelay.recipe.sections.warm_start import WarmStartConfig
from trainrelay.warm_start.readers import limits
from trainrelay.warm_start.readers.base import FileHead, WeightsReader, no_tensors
from trainrelay.warm_start.readers.detectron import PickleReader
from trainrelay.warm_start.readers.keras import KerasReader
from trainrelay.warm_start.readers.pytorch import TorchReader
from trainrelay.warm_start.readers.safetensors import SafetensorsReader
from trainrelay.warm_start.readers.shard_index import ShardIndexReader
from trainrelay.warm_start.readers.tensorflow import TensorFlowReader
from trainrelay.warm_start.weights import Weights

HEAD_BYTES = 64
USUAL_NAMES = (
    *("model.safetensors", "model.safetensors.index.json"),
    *("pytorch_model.bin", "pytorch_model.bin.index.json", "variables/variables.index"),
)


def read(path: Path, settings: WarmStartConfig) -> Weights:
    """The weights in `path`, and with `settings.state` the trainer's state too."""
    with _explain_damage(path):
        reader = reader_for(path)
        weights = reader.read(path, settings)
    if settings.entry is not None and not reader.has_entries:
        raise RecipeError(
            f"{path} has no entries; remove warm_start.entry, and choose a part of the file with "
            "warm_start.modules"
        )
    if not weights.tensors:
        raise no_tensors(path)
    return weights


# The first reader that recognises and confirms a file reads it. The first two go by its name. The
# others go by its content, because .pt, .bin, .ckpt and .pkl each stand for several formats.
READERS: list[WeightsReader] = [
    ShardIndexReader(read_shard=read),
    TensorFlowReader(),
    SafetensorsReader(),
    KerasReader(),
    TorchReader(),
    PickleReader(),
]


def reader_for(path: Path) -> WeightsReader:
    """Only headers are read, so a wrong file of any size fails at once."""
    if not stat.S_ISREG((status := path.stat()).st_mode):
        raise DataError(f"{path} is not a regular file; check warm_start.from")
    with path.open("rb") as file:
        candidates = recognize(FileHead(path, path.suffix, file.read(HEAD_BYTES), status.st_size))
    with _explain_damage(path):
        for reader in candidates:
            if reader.confirms(path):
                return reader
    raise DataError(
        f"{path} is a zip archive, but neither PyTorch's nor Keras's; if the weights are "
        "inside, unpack it and name their file in warm_start.from"
    )


def recognize(head: FileHead) -> list[WeightsReader]:
    """The readers that the file may belong to. Raises if there is none, or it is too large."""
    candidates = [reader for reader in READERS if reader.recognizes(head)]
    if not candidates:
        raise DataError(f"{head.source} {_describe_unknown(head.first_bytes)}")
    if candidates[0].loads_whole_file:
        limits.check_fits_in_memory(head.source, head.size)
    return candidates


def digest(path: Path) -> str:
    """A whole file's sha256. For an index, the sha256 of its own and its shards', one a line."""
    shards = reader_for(path).shard_paths(path)
    for shard in shards:  # A wrong shard fails before any is hashed, which can take minutes.
        reader_for(shard)
    if not shards:
        return file_sha256(path)
    lines = "".join(f"{file_sha256(file)}\n" for file in (path, *shards))
    return hashlib.sha256(lines.encode()).hexdigest()


@contextmanager
def _explain_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except TrainrelayError:
        raise
    except MemoryError:
        free = psutil.virtual_memory().available
        raise DataError(
            f"cannot read {path}: it needs more memory than this process may have "
            f"({free / 1e9:.3g} GB are free). If it is not that large, it is damaged; get it again."
        ) from None
    except Exception as error:  # a parser that is given damaged bytes may raise anything
        raise DataError(
            f"cannot read {path}: {str(error)[:1000] or type(error).__name__}\n"
            "It may be damaged or cut short; get it again."
        ) from error


def _describe_unknown(head: bytes) -> str:
    if not head:
        return "is empty; get it again"
    if head.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not the weights; run `git lfs pull`"
    if head.lstrip().startswith(b"<"):
        return "is a web page, not weights; use the address of the file itself"
    return (
        "is in no known format; use safetensors, a PyTorch file, a Detectron .pkl, a Keras .h5 "
        "or .keras, or the .index of a TensorFlow checkpoint"
    )


def choose_file(names: Collection[str], source: str) -> str:
    """The weights among the `names` in a folder or repository."""
    for name in USUAL_NAMES:
        if name in names:
            return name
    endings = tuple(ending for reader in READERS for ending in reader.endings)
    found = sorted(name for name in names if name.lower().endswith(endings))
    found = [name for name in found if name.endswith(".index.json")] or found
    if not found:
        raise DataError(f"{source} has no weights file; name one in warm_start.from")
    if len(found) > 1:
        raise RecipeError(
            f"{source} has several weights files: {', '.join(found)}. Name one in the recipe:\n"
            f"warm_start:\n  from: {source.rstrip('/')}/{found[0]}"
        )
    return found[0]
