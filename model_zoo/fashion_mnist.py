"""Zalando's Fashion-MNIST, and a network of two convolutions with pooling."""

import gzip
import hashlib
import math
import struct
import zlib
from collections import OrderedDict
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from trainrelay.disk import dirs
from trainrelay.disk.download import download
from trainrelay.errors import DataError, RecipeError, suggestion
from trainrelay.model_zoo._readers.files import as_path

_URL = "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion"
_PREFIX = {"train": "train", "val": "train", "test": "t10k"}
_CLASSES = (
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
)
_SIDE = 28
_UNSIGNED_BYTES = b"\0\0\x08"


class FashionMNIST(Dataset[tuple[Tensor, int]]):
    """`val` is the last twelfth of the published training set, and `train` is the rest."""

    def __init__(self, split: str, folder: str | Path | None = None, url: str = _URL) -> None:
        if split not in _PREFIX:
            raise RecipeError(f"Fashion-MNIST has no split {split!r}{suggestion(split, _PREFIX)}")
        folder = as_path(folder) if folder else dirs.cache() / "fashion-mnist"
        image_file = _fetch(folder / f"{_PREFIX[split]}-images-idx3-ubyte", url)
        label_file = _fetch(folder / f"{_PREFIX[split]}-labels-idx1-ubyte", url)
        images, labels = _read_idx(image_file), _read_idx(label_file)
        if images.shape != (*labels.shape, _SIDE, _SIDE) or labels.max() >= len(_CLASSES):
            raise DataError(
                f"{image_file} and {label_file.name} are not a pair of Fashion-MNIST files: they "
                f"have shapes {list(images.shape)} and {list(labels.shape)}, and labels up to "
                f"{labels.max()}; delete them to download them again"
            )
        cut = len(labels) - len(labels) // 12
        rows = {"train": slice(cut), "val": slice(cut, None), "test": slice(None)}[split]
        self._images, self._labels = images[rows, None], labels[rows]
        self.classes = list(_CLASSES)
        self.preprocessing = {"color": "grey", "size": [_SIDE, _SIDE], "divide_by": 255}

    def __len__(self) -> int:
        return len(self._labels)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self._images[index] / 255, int(self._labels[index])

    def fingerprint(self) -> str:
        content = self._images.numpy().tobytes() + self._labels.numpy().tobytes()
        return hashlib.sha256(content).hexdigest()


def conv_net(width: int = 32, hidden: int = 256, dropout: float = 0.3) -> nn.Module:
    def block(before: int, after: int) -> nn.Module:
        # Pooling first leaves the norm and the activation a quarter of the work.
        convolution = nn.Conv2d(before, after, 3, padding=1, bias=False)
        return nn.Sequential(convolution, nn.MaxPool2d(2), nn.BatchNorm2d(after), nn.ReLU())

    head = nn.Sequential(
        nn.Flatten(),
        nn.Dropout(dropout),
        nn.Linear(2 * width * (_SIDE // 4) ** 2, hidden),
        nn.ReLU(),
        nn.Dropout(dropout),
        nn.Linear(hidden, len(_CLASSES)),
    )
    backbone = nn.Sequential(block(1, width), block(width, 2 * width))
    return nn.Sequential(OrderedDict(backbone=backbone, head=head))


def _fetch(unpacked: Path, url: str) -> Path:
    packed = unpacked.with_suffix(".gz")
    # Looked for here because download() takes a lock, which a read-only folder would refuse.
    for path in (unpacked, packed):
        if path.is_file():
            return path
    try:
        return download(f"{url.rstrip('/')}/{packed.name}", packed)
    except OSError as error:
        raise DataError(f"{packed} is missing and cannot be written: {error.strerror}") from None


def _read_idx(path: Path) -> Tensor:
    try:
        content = gzip.decompress(path.read_bytes()) if path.suffix else path.read_bytes()
        if not content.startswith(_UNSIGNED_BYTES):
            raise ValueError("it is not an IDX file of bytes")
        (rank,) = struct.unpack_from("B", content, 3)
        shape = struct.unpack_from(f">{rank}I", content, 4)
        body = bytearray(content[4 + 4 * rank :])
        if len(body) != math.prod(shape):
            raise ValueError(f"it has {len(body)} values, but its header says {math.prod(shape)}")
        return torch.frombuffer(body, dtype=torch.uint8).reshape(shape)
    except (OSError, EOFError, ValueError, struct.error, zlib.error) as error:
        raise DataError(f"cannot read {path}: {error}; delete it to download it again") from None
