"""What a reader of one weights format provides, and the parts that several readers use."""

import fnmatch
import zipfile
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from trainrelay.errors import DataError
from trainrelay.recipe.sections.warm_start import WarmStartConfig
from trainrelay.warm_start.readers import limits
from trainrelay.warm_start.weights import Weights

ZIP_MAGIC = b"PK\x03\x04"


class FileHead(NamedTuple):
    """What is known of a file when its download has only begun."""

    source: Path | str
    suffix: str
    first_bytes: bytes
    size: int


class WeightsReader(ABC):
    endings: tuple[str, ...]
    """How the format's file names usually end, to find its files in a folder."""
    loads_whole_file = False
    """Whether the file has to fit in memory."""
    has_entries = False
    """Whether `warm_start.entry` can choose a part of the file."""
    zip_members: tuple[str, ...] = ()
    """Patterns for the members that tell the format's zip archives from other ones."""

    @abstractmethod
    def recognizes(self, head: FileHead) -> bool:
        """Whether the file may be in this format. Raises if it is, but cannot be used."""

    def confirms(self, path: Path) -> bool:
        """A second look, once the file is on disk. It must read no more than headers."""
        if not self.zip_members or not is_zip(path):
            return True
        with zipfile.ZipFile(path) as archive:
            if found := any(fnmatch.filter(archive.namelist(), name) for name in self.zip_members):
                limits.check_unpacked(path, sum(each.file_size for each in archive.infolist()))
        return found

    def shards(self, path: Path) -> list[str]:
        """The names of the files beside `path` that it is the index of."""
        return []

    @abstractmethod
    def read(self, path: Path, settings: WarmStartConfig) -> Weights:
        """Read the file as data. It must never run code that the file names."""

    def shard_paths(self, path: Path) -> list[Path]:
        paths = [path.with_name(name) for name in self.shards(path)]
        if absent := [shard.name for shard in paths if not shard.is_file()]:
            names = ", ".join(absent[:5]) + (f" and {len(absent) - 5} more" if absent[5:] else "")
            raise DataError(f"{path} needs {names} beside it; copy all of its shards")
        return paths


def is_zip(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(ZIP_MAGIC)) == ZIP_MAGIC


def no_tensors(path: Path) -> DataError:
    return DataError(f"{path} holds no tensors; check warm_start.from")


def to_tensor(value: Any) -> torch.Tensor:
    array = np.asarray(value)
    # torch takes neither NumPy's add-on bfloat16, nor a foreign byte order, nor read-only memory.
    dtype = np.float32 if array.dtype.name == "bfloat16" else array.dtype.newbyteorder("=")
    return torch.from_numpy(array.astype(dtype, order="C"))
