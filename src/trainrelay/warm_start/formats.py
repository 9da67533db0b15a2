"""Which format a file is in. Only headers are read, so a wrong file of any size fails at once."""

import re
import stat
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePath
from typing import Literal

import psutil
import safetensors

from trainrelay.errors import DataError, TrainrelayError
from trainrelay.warm_start import limits

Format = Literal[
    "index", "tensorflow", "tensorflow-shard", "safetensors", "hdf5", "keras", "torch", "pickle"
]

KERAS_WEIGHTS = "model.weights.h5"
"""The member of a .keras archive that holds the arrays."""
ZIP_MAGIC = b"PK\x03\x04"

_OLD_TORCH_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_MAX_SAFETENSORS_HEADER = 100_000_000  # the format's own limit


def identify(path: Path) -> Format:
    if not stat.S_ISREG((status := path.stat()).st_mode):
        raise DataError(f"{path} is not a regular file; check warm_start.from")
    with path.open("rb") as file:
        head = file.read(64)
    found = by_head(path, path.name, head, status.st_size)
    with damage_named(path):
        if found == "safetensors":
            with safetensors.safe_open(path, "numpy") as opened:
                if not opened.keys():
                    raise no_tensors(path)
        elif found == "torch" and head.startswith(ZIP_MAGIC):
            return _of_archive(path)
    return found


def by_head(shown: Path | str, name: str, head: bytes, size: int) -> Format:
    """As far as its name, first bytes and size tell. Any zip archive passes for PyTorch's."""
    suffix, head = PurePath(name).suffix, head[:64]
    if suffix == ".json":
        if size > limits.MAX_INDEX_BYTES:
            raise DataError(
                f"refused {shown}: it has {size / 1e6:,.0f} MB, and the limit for an index of "
                f"shards is {limits.MAX_INDEX_BYTES >> 20} MiB; check warm_start.from"
            )
        return "index"
    if suffix == ".index":
        if len(head) < 6 or head[:2] != b"\0\0" or head[3] != 8:
            raise DataError(f"{shown} is not the index of a TensorFlow checkpoint")
        return "tensorflow"
    if re.fullmatch(r"\.data-\d{5}-of-\d{5}", suffix):
        return "tensorflow-shard"
    # The others go by content, because .pt, .bin, .ckpt and .pkl each stand for several formats.
    header = int.from_bytes(head[:8], "little")
    if head[8:10] in (b'{"', b"{}") and header <= _MAX_SAFETENSORS_HEADER:
        return "safetensors"
    found: Format
    if head.startswith(b"\x89HDF"):
        found = "hdf5"
    elif head.startswith(ZIP_MAGIC) or _OLD_TORCH_MAGIC in head:
        found = "torch"
    elif re.match(rb"\x80[\x02-\x05]|\(d|\}|ccollections", head):
        found = "pickle"
    else:
        raise DataError(f"{shown} {_what_else(head)}")
    limits.check_fits_in_memory(shown, size)
    return found


@contextmanager
def damage_named(path: Path) -> Iterator[None]:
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


def no_tensors(path: Path) -> DataError:
    return DataError(f"{path} holds no tensors; check warm_start.from")


def _of_archive(path: Path) -> Format:
    with zipfile.ZipFile(path) as archive:
        members = archive.infolist()
    names = [member.filename for member in members]
    of_torch = any(name.endswith(("/data.pkl", "/constants.pkl")) for name in names)
    if KERAS_WEIGHTS not in names and not of_torch:
        raise DataError(
            f"{path} is a zip archive, but neither PyTorch's nor Keras's; if the weights are "
            "inside, unpack it and name their file in warm_start.from"
        )
    limits.check_unpacked(path, sum(member.file_size for member in members))
    return "keras" if KERAS_WEIGHTS in names else "torch"


def _what_else(head: bytes) -> str:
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
