"""Images with boxes, and perhaps masks, in COCO's JSON."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from trainrelay.errors import DataError, suggestion
from trainrelay.extras import require
from trainrelay.model_zoo import _images, _splits
from trainrelay.model_zoo._coco_file import Annotation, Labelled, Picture, RunLengths, read_coco
from trainrelay.model_zoo._files import as_path

if TYPE_CHECKING:
    from PIL import Image
else:
    Image = require("PIL.Image", "vision")
coco_mask = require("pycocotools.mask", "vision")

Sample = tuple[Tensor, dict[str, Tensor]]

_BACKGROUND = "__background__"


def prepare(
    root: str | Path,
    annotations: str = "annotations.json",
    images: str = "images",
    val_annotations: str | None = None,
    val_images: str | None = None,
    val_fraction: float = 0.1,
    masks: bool = True,
) -> dict[str, Any]:
    """Pin the images that the files list. Categories are matched by name, never by id."""
    root = as_path(root)
    listed, categories = read_coco(root / annotations)
    classes = [_BACKGROUND, *sorted(set(categories) - {_BACKGROUND})]
    masks = masks and any(each.segmentation for one in listed.values() for _, each in one.objects)
    _check(root / annotations, root / images, listed, classes, masks)
    if val_annotations:
        val_listed, _ = read_coco(root / val_annotations)
        _check(root / val_annotations, root / (val_images or images), val_listed, classes, masks)
        train, val = sorted(listed), sorted(val_listed)
    else:
        train, val = _splits.split_files(root / annotations, sorted(listed), val_fraction)
        val_annotations, val_images = annotations, images
    _splits.announce(root / annotations, classes, len(train), len(val))
    return {
        "classes": classes,
        "num_classes": len(classes),
        "masks": masks,
        "train": {"annotations": annotations, "images": images, "masks": masks, "files": train},
        "val": {
            "annotations": val_annotations,
            "images": val_images or images,
            "masks": masks,
            "files": val,
        },
    }


class Coco(Dataset[Sample]):
    """Images are scaled so that their longer side is `size`. `augment` flips them."""

    def __init__(
        self,
        root: str | Path,
        samples: Mapping[str, Any],
        classes: Sequence[str],
        size: int = 800,
        augment: bool = False,
    ) -> None:
        root = as_path(root)
        self._file, self._folder = root / samples["annotations"], root / samples["images"]
        listed, _ = read_coco(self._file, only=set(samples["files"]))
        if gone := [name for name in samples["files"] if name not in listed]:
            raise DataError(
                f"{self._file} no longer lists {gone[0]}; put it back, or start a new run"
            )
        self._samples = [listed[name] for name in samples["files"]]
        self._masks = samples["masks"]
        self._size = size
        self._augment = augment
        self._indices = {name: index for index, name in enumerate(classes)}
        self.classes = list(classes)
        for sample in self._samples:
            _check_objects(self._file, sample, self.classes, self._masks)
        self.preprocessing = _images.PIXELS | {
            "resize": "longer_side",
            "size": size,
            "interpolation": "bicubic",
        }

    def __len__(self) -> int:
        return len(self._samples)

    def __getitem__(self, index: int) -> Sample:
        picture, objects = self._samples[index].picture, self._samples[index].objects
        scale = self._size / max(picture.width, picture.height)
        width, height = (max(1, round(side * scale)) for side in (picture.width, picture.height))
        image = self._read(picture).resize((width, height), Image.Resampling.BICUBIC)
        boxes = torch.tensor([each.bbox for _, each in objects]).reshape(-1, 4)
        boxes[:, 2:] += boxes[:, :2]
        boxes /= torch.tensor([picture.width, picture.height] * 2)
        target = {
            "boxes": boxes.clamp(0, 1) * torch.tensor([width, height] * 2),
            "labels": torch.tensor([self._indices[name] for name, _ in objects], dtype=torch.int64),
            "iscrowd": torch.tensor([each.iscrowd for _, each in objects], dtype=torch.int64),
        }
        if self._masks:
            masks = np.zeros((len(objects), height, width), np.uint8)
            for mask, (_, each) in zip(masks, objects, strict=True):
                drawn = _draw(each, picture).resize((width, height), Image.Resampling.NEAREST)
                mask[:] = np.asarray(drawn)
            target["masks"] = torch.from_numpy(masks)
        pixels = _images.to_tensor(image)
        if self._augment and _images.coin():
            pixels = pixels.flip(-1)
            target["boxes"][:, [0, 2]] = width - target["boxes"][:, [2, 0]]
            if self._masks:
                target["masks"] = target["masks"].flip(-1)
        # A stray click leaves a box with no area, on which torchvision stops.
        real = (target["boxes"][:, 2:] > target["boxes"][:, :2]).all(1)
        return pixels, {key: value[real] for key, value in target.items()}

    def fingerprint(self) -> str:
        # Without the ids, which labelling tools deal out anew at each export.
        return _splits.digest(
            [
                _splits.digest(
                    [sample.picture.file_name]
                    + [
                        (self._indices[name], each.bbox, each.iscrowd, str(each.segmentation))
                        for name, each in sample.objects
                    ]
                )
                for sample in self._samples
            ]
        )

    def _read(self, picture: Picture) -> Image.Image:
        path = self._folder / picture.file_name
        # Some labelling tools ignore EXIF rotation. The size that they wrote tells which did.
        for upright in (True, False):
            image = _images.read_image(path, upright)
            if image.size == (picture.width, picture.height):
                return image
        raise _wrong_size(self._file, path, image, picture)


def collate(samples: Sequence[Sample]) -> tuple[list[Tensor], list[dict[str, Tensor]]]:
    """Images differ in size, so a batch is a list of them and a list of their targets."""
    return [image for image, _ in samples], [target for _, target in samples]


def _check(
    file: Path, folder: Path, listed: dict[str, Labelled], classes: list[str], masks: bool
) -> None:
    if not any(sample.objects for sample in listed.values()):
        raise DataError(f"{file} has no annotations")
    for name, sample in listed.items():
        path, picture = folder / name, sample.picture
        if not path.is_file():
            raise DataError(
                f"{file} lists {name}, but there is no {path}; add it, or name the right folder "
                "in data.prepare's `images` or `val_images`"
            )
        with _images.opened(path) as image:
            if sorted(image.size) != sorted((picture.width, picture.height)):
                raise _wrong_size(file, path, image, picture)
        _check_objects(file, sample, classes, masks)


def _check_objects(file: Path, sample: Labelled, classes: list[str], masks: bool) -> None:
    for name, annotation in sample.objects:
        where = f"{file}: {sample.picture.file_name} has a {name!r}"
        if name not in classes[1:]:
            raise DataError(
                f"{where}, which is no class of this run{suggestion(name, classes[1:])}"
            )
        if masks and not annotation.segmentation:
            raise DataError(
                f"{where} with no segmentation, though others have one; add it, or give "
                "data.prepare `masks: false` to learn boxes only"
            )


def _wrong_size(file: Path, path: Path, image: Image.Image, picture: Picture) -> DataError:
    return DataError(
        f"{path} is {image.width}x{image.height}, but {file} says {picture.width}x{picture.height}"
    )


def _draw(annotation: Annotation, picture: Picture) -> Image.Image:
    shape, sides = annotation.segmentation, (picture.height, picture.width)
    if isinstance(shape, RunLengths):
        runs = asdict(shape)
        if isinstance(shape.counts, list):
            runs = coco_mask.frPyObjects(runs, *sides)
    # pycocotools would take a polygon of two points for a box.
    elif polygons := [polygon for polygon in shape or () if len(polygon) >= 6]:
        runs = coco_mask.merge(coco_mask.frPyObjects(polygons, *sides))
    else:
        return Image.new("L", (picture.width, picture.height))
    return Image.fromarray(coco_mask.decode(runs))
