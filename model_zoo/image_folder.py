"""Images in a folder per class."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from trainrelay.errors import DataError, suggestion
from trainrelay.model_zoo._readers import duplicates, image_io, spelling, splits
from trainrelay.model_zoo._readers.files import as_path, digest_files, subfolders
from trainrelay.model_zoo._readers.pillow import Image, ImageOps
from trainrelay.model_zoo.processors.images import center_square


def prepare(root: str | Path, val_fraction: float = 0.1) -> dict[str, Any]:
    """Pin the files under `root`, and the one list of classes that both splits use.

    Every image is decoded, to find the damaged ones and the copies.
    """
    root = as_path(root)
    folders = splits.find_ready_made(subfolders(root)) or [root]
    listings = [_labelled_files(root, folder) for folder in folders]
    classes = sorted(set(listings[0].values()))
    if len(classes) < 2:
        raise DataError(f"{folders[0]} has only the class {classes[0]!r}; give each class a folder")
    if twice := spelling.find_two_spellings(classes):
        raise DataError(
            f"{folders[0]} has the classes {twice[0]!r} and {twice[1]!r}; move their images into "
            "one folder, or name them further apart"
        )
    if unknown := sorted(set(listings[-1].values()) - set(classes)):
        raise DataError(
            f"{folders[-1] / unknown[0]} is a class that {folders[0]} does not have"
            f"{suggestion(unknown[0], classes)}"
        )
    labels = listings[0] | listings[-1]
    infos = duplicates.inspect_images(root, [*labels])
    train, val = duplicates.split(root, infos, listings, val_fraction)
    summary = splits.describe(root, classes, len(train), len(val))
    indices = {name: index for index, name in enumerate(classes)}
    return summary | {
        "digest": digest_files(root / file for file in labels),
        "train": [[file, indices[labels[file]]] for file in train],
        "val": [[file, indices[labels[file]]] for file in val],
    }


class ImageFolder(image_io.ImageDataset[tuple[Tensor, int]]):
    """`augment` is true for a random crop and flip, or a function from PIL image to PIL image."""

    def __init__(
        self,
        root: str | Path,
        samples: Sequence[tuple[str, int]],
        classes: Sequence[str],
        size: int = 224,
        augment: bool | Callable[[Image.Image], Image.Image] = False,
    ) -> None:
        super().__init__(samples, classes, "center_crop", [size, size])
        self._root = as_path(root)
        self._augment = _crop_and_flip if augment is True else augment

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        file, label = self._samples[index]
        image = image_io.read_image(self._root / file)
        if self._augment:
            image = self._augment(image)
        return image_io.to_tensor(center_square(image, self.size)), label

    def raw(self, index: int) -> dict[str, bytes]:
        return image_io.raw_row(self._root / self._samples[index][0])


def _labelled_files(root: Path, folder: Path) -> dict[str, str]:
    labels = {}
    for path in image_io.image_files(folder):
        if path.parent == folder:
            raise DataError(f"{path} has no class; move it into the folder of its class")
        name = path.relative_to(folder).parts[0]
        labels[path.relative_to(root).as_posix()] = spelling.to_nfc(name)
    if not labels:
        raise DataError(f"{folder} has no images; it needs a folder of them for each class")
    return labels


def _crop_and_flip(image: Image.Image) -> Image.Image:
    part = image.crop(image_io.random_box(*image.size))
    return ImageOps.mirror(part) if image_io.random_flip() else part
