"""Images in one folder, and in another their masks, whose pixels are class indices."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from trainrelay.errors import DataError
from trainrelay.model_zoo._readers import duplicates, image_io, mask_io, spelling, splits
from trainrelay.model_zoo._readers.files import (
    as_path,
    check_size,
    digest_files,
    read_text,
    subfolders,
)
from trainrelay.model_zoo._readers.mask_io import UNLABELLED, WHITE
from trainrelay.model_zoo._readers.pillow import Image
from trainrelay.model_zoo.processors.images import resize


def prepare(
    root: str | Path,
    val_fraction: float = 0.1,
    images: str = "images",
    masks: str = "masks",
    colors: Mapping[str, int] | Literal[False] | None = None,
) -> dict[str, Any]:
    """Pin the pairs of files under `root`. Each is decoded, to check it and find the classes.

    `colors` gives each colour's class index. False takes the stored numbers, however they look.
    """
    root = as_path(root)
    if ready_made_splits := splits.find_ready_made(subfolders(root)):
        folders = [(split / images, split / masks) for split in ready_made_splits]
    elif ready_made_splits := splits.find_ready_made(subfolders(root / images)):
        folders = [(split, root / masks / split.name) for split in ready_made_splits]
    else:
        folders = [(root / images, root / masks)]
    listings = [_pairs(root, *folder) for folder in folders]
    pairs = listings[0] | listings[-1]
    mask_files = [root / mask for mask in pairs.values()]
    by_color = mask_io.parse_colors(colors) if colors else None
    found = mask_io.inspect_masks(mask_files, by_color)
    if colors is None and (by_color := mask_io.infer_colors(found)):
        found = mask_io.inspect_masks(mask_files, by_color)
    classes, binary = _classes(root, found, as_told=colors is not None)
    infos = duplicates.inspect_images(root, [*pairs])
    for info, mask in zip(infos.values(), found, strict=True):
        _check_sizes(info.path, info.size, mask.path, mask.size)
    train, val = duplicates.split(root, infos, listings, val_fraction)
    summary = splits.describe(root, classes, len(train), len(val))
    reading = {"binary": binary} | ({"colors": by_color} if by_color else {})
    return summary | {
        "digest": digest_files(root / file for pair in pairs.items() for file in pair),
        "train": {**reading, "files": [[image, pairs[image]] for image in train]},
        "val": {**reading, "files": [[image, pairs[image]] for image in val]},
    }


class MaskFolder(image_io.ImageDataset[tuple[Tensor, Tensor]]):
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
        super().__init__(samples["files"], classes, "stretch", [size, size])
        self._root = as_path(root)
        self._size = (size, size)
        self._binary = samples["binary"]
        self._colors = samples.get("colors")
        self._augment = augment

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        image_file, mask_file = (self._root / file for file in self._samples[index])
        image, mask = image_io.read_image(image_file), mask_io.read_mask(mask_file, self._colors)[0]
        _check_sizes(image_file, image.size, mask_file, mask.size)
        box = image_io.random_box(*image.size) if self._augment else None
        pixels = image_io.to_tensor(resize(image, self._size, box))
        labels = torch.from_numpy(np.array(mask.resize(self._size, Image.Resampling.NEAREST, box)))
        if self._binary:
            labels = labels > 0
        if self._augment and image_io.random_flip():
            pixels, labels = pixels.flip(-1), labels.flip(-1)
        return pixels, labels.long()

    def raw(self, index: int) -> dict[str, bytes]:
        return image_io.raw_row(self._root / self._samples[index][0])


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


def _check_sizes(image: Path, size: Sequence[int], mask: Path, mask_size: Sequence[int]) -> None:
    if size != mask_size:
        raise DataError(
            f"{mask} is {mask_size[0]}x{mask_size[1]}, but {image} is {size[0]}x{size[1]}; "
            "a mask must cover its image, as a viewer shows it"
        )


def _by_name(folder: Path) -> dict[str, Path]:
    found: dict[str, Path] = {}
    for path in image_io.image_files(folder):
        name = spelling.to_nfc(path.relative_to(folder).with_suffix("").as_posix())
        if found.setdefault(name, path) != path:
            raise DataError(f"{found[name]} and {path} have the same name; keep one of them")
    return found


def _classes(root: Path, masks: list[mask_io.MaskInfo], as_told: bool) -> tuple[list[str], bool]:
    """The names of the classes, and whether the masks are black and white."""
    first_with = {value: mask.path for mask in reversed(masks) for value in mask.values}
    list_file, names = root / "classes.txt", []
    if list_file.exists():
        check_size(list_file, 1, "a list of classes")
        names = [line.strip() for line in read_text(list_file).splitlines() if line.strip()]
    if len(names) > UNLABELLED:
        raise DataError(f"{list_file} has {len(names)} classes; at most {UNLABELLED} fit a mask")
    is_binary = first_with.keys() == {0, WHITE} if as_told else mask_io.white_is_a_class(masks)
    if is_binary and len(names) in (0, 2):
        return names or ["background", "foreground"], True
    values = sorted(first_with.keys() - {UNLABELLED})
    if is_binary:
        raise DataError(
            f"{first_with[WHITE]} is black and white, but {list_file} does not name two classes; "
            "correct the list, or give data.prepare each colour's index in `colors`"
        )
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
