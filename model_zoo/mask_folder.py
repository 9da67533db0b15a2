"""Images in one folder, and in another their masks, whose pixels are class indices."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from trainrelay.errors import DataError
from trainrelay.extras import require
from trainrelay.model_zoo import _images, _splits
from trainrelay.model_zoo._files import as_path, read_text, subfolders

if TYPE_CHECKING:
    from PIL import Image, ImageOps
else:
    Image = require("PIL.Image", "vision")
    ImageOps = require("PIL.ImageOps", "vision")

_UNLABELLED = _WHITE = 255


def prepare(
    root: str | Path, val_fraction: float = 0.1, images: str = "images", masks: str = "masks"
) -> dict[str, Any]:
    """Pin the pairs of files under `root`. Every mask is read, to check it and find the classes."""
    root = as_path(root)
    if splits := _splits.ready_made(subfolders(root)):
        folders = [(split / images, split / masks) for split in splits]
    elif splits := _splits.ready_made(subfolders(root / images)):
        folders = [(split, root / masks / split.name) for split in splits]
    else:
        folders = [(root / images, root / masks)]
    listings = [_pairs(root, *folder) for folder in folders]
    pairs = listings[0] | listings[-1]
    train, val = listings if folders[1:] else _splits.split_files(root, [*pairs], val_fraction)
    classes, binary = _classes(root, [root / mask for mask in pairs.values()])
    for image_file, mask_file in pairs.items():
        with _images.opened(root / image_file) as image, _images.opened(root / mask_file) as mask:
            if sorted(image.size) != sorted(mask.size):  # either may yet be turned by EXIF
                raise _wrong_size(root / image_file, image, root / mask_file, mask)
    _splits.announce(root, classes, len(train), len(val))
    return {
        "classes": classes,
        "num_classes": len(classes),
        "train": {"binary": binary, "files": [[image, pairs[image]] for image in train]},
        "val": {"binary": binary, "files": [[image, pairs[image]] for image in val]},
    }


class MaskFolder(Dataset[tuple[Tensor, Tensor]]):
    """Image and mask are stretched to a square. `augment` crops and flips them together.

    255 marks an unlabelled pixel, except in black and white masks, where it is class 1.
    """

    def __init__(
        self,
        root: str | Path,
        samples: Mapping[str, Any],
        classes: Sequence[str],
        size: int = 256,
        augment: bool = False,
    ) -> None:
        self._root = as_path(root)
        self._samples = samples["files"]
        self._size = (size, size)
        self._binary = samples["binary"]
        self._augment = augment
        self.classes = list(classes)
        self.preprocessing = _images.PIXELS | {
            "resize": "stretch",
            "size": [size, size],
            "interpolation": "bicubic",
        }

    def __len__(self) -> int:
        return len(self._samples)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        image_file, mask_file = (self._root / file for file in self._samples[index])
        image, mask = _images.read_image(image_file), _read_mask(mask_file)
        if image.size != mask.size:
            raise _wrong_size(image_file, image, mask_file, mask)
        box = _images.random_box(*image.size) if self._augment else None
        pixels = _images.to_tensor(image.resize(self._size, Image.Resampling.BICUBIC, box))
        labels = torch.from_numpy(np.array(mask.resize(self._size, Image.Resampling.NEAREST, box)))
        if self._binary:
            labels = labels == _WHITE
        if self._augment and _images.coin():
            pixels, labels = pixels.flip(-1), labels.flip(-1)
        return pixels, labels.long()

    def fingerprint(self) -> str:
        return _splits.digest([self._samples, self.classes])


def _pairs(root: Path, image_folder: Path, mask_folder: Path) -> dict[str, str]:
    images, masks = _by_name(image_folder), _by_name(mask_folder)
    if not images:
        raise DataError(f"{image_folder} has no images")
    if alone := sorted(images.keys() - masks.keys()):
        raise DataError(
            f"{images[alone[0]]} has no mask; add {mask_folder / alone[0]}.png, or remove the image"
        )
    return {
        image.relative_to(root).as_posix(): masks[name].relative_to(root).as_posix()
        for name, image in images.items()
    }


def _wrong_size(
    image_file: Path, image: Image.Image, mask_file: Path, mask: Image.Image
) -> DataError:
    return DataError(
        f"{mask_file} is {mask.width}x{mask.height}, but {image_file} is "
        f"{image.width}x{image.height}; a mask must cover its image, as a viewer shows it"
    )


def _by_name(folder: Path) -> dict[str, Path]:
    found: dict[str, Path] = {}
    for path in _images.image_files(folder):
        name = _splits.composed(path.relative_to(folder).with_suffix("").as_posix())
        if found.setdefault(name, path) != path:
            raise DataError(f"{found[name]} and {path} have the same name; keep one of them")
    return found


def _classes(root: Path, masks: list[Path]) -> tuple[list[str], bool]:
    """The names of the classes, and whether the masks are black and white."""
    first_with: dict[int, Path] = {}
    for mask in masks:
        for value in np.flatnonzero(_read_mask(mask).histogram()).tolist():
            first_with.setdefault(value, mask)
    list_file = root / "classes.txt"
    lines = read_text(list_file).splitlines() if list_file.exists() else []
    names = [line.strip() for line in lines if line.strip()]
    if len(names) > _UNLABELLED:
        raise DataError(f"{list_file} has {len(names)} classes; at most {_UNLABELLED} fit a mask")
    if first_with.keys() == {0, _WHITE} and len(names) in (0, 2):
        return names or ["background", "foreground"], True
    values = sorted(first_with.keys() - {_UNLABELLED})
    if len(values) < 2:
        raise DataError(f"the masks under {root} have only the values {sorted(first_with)}")
    if names and values[-1] >= len(names):
        raise DataError(
            f"{first_with[values[-1]]} has the value {values[-1]}, but {list_file} names only "
            f"the classes 0 to {len(names) - 1}"
        )
    if not names and values[-1] >= len(values):
        raise DataError(
            f"{first_with[values[-1]]} has the value {values[-1]}, but no mask has "
            f"{min(set(range(values[-1])) - set(values))}. Pixels must be class indices; if they "
            f"are, name every class in {list_file}, one a line"
        )
    return names or [str(value) for value in values], False


def _read_mask(path: Path) -> Image.Image:
    with _images.opened(path) as stored:
        if stored.format == "JPEG":
            raise DataError(f"{path} is a JPEG, which blurs class indices; save masks as PNG")
        mask = ImageOps.exif_transpose(stored)
        values = np.asarray(mask.convert("L") if mask.mode in ("1", "LA") else mask)
    if values.ndim == 3:
        if (values[..., 1:3] != values[..., :1]).any():
            raise DataError(
                f"{path} is in colour; save masks as grey or palette images of class indices"
            )
        values = values[..., 0]
    indices = values.astype(np.uint8)
    if (indices != values).any():
        raise DataError(f"{path} has values that are not class indices from 0 to {_UNLABELLED}")
    return Image.fromarray(indices)
