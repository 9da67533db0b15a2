"""Images with boxes, and perhaps masks, in COCO's JSON."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from trainrelay.errors import DataError, RecipeError, suggestion
from trainrelay.extras import require
from trainrelay.model_zoo import _images, _splits, _twins
from trainrelay.model_zoo._coco import boxes as _boxes
from trainrelay.model_zoo._coco.file import (
    Annotation,
    Category,
    Labelled,
    Picture,
    RunLengths,
    read_coco,
)
from trainrelay.model_zoo._files import as_path

if TYPE_CHECKING:
    from PIL import Image
else:
    Image = require("PIL.Image", "vision")
coco_mask = require("pycocotools.mask", "vision")

log = logging.getLogger(__name__)

Sample = tuple[Tensor, dict[str, Tensor]]

_BACKGROUND = "__background__"
_USUAL_DETECTIONS = 100


def prepare(
    root: str | Path,
    annotations: str = "annotations.json",
    images: str = "images",
    val_annotations: str | None = None,
    val_images: str | None = None,
    val_fraction: float = 0.1,
    masks: bool = True,
    crowds: bool | None = None,
    orientation: Literal["upright", "stored"] | None = None,
    check_boxes: bool = True,
) -> dict[str, Any]:
    """Pin the images that the files list. Categories are matched by name, never by id.

    The last three settle what a file leaves in doubt: whether `iscrowd` marks crowds, which way up
    photos that EXIF turns were labelled, and whether boxes that look misplaced are meant.
    """
    if orientation not in (None, "upright", "stored"):
        raise RecipeError(f"orientation must be upright or stored, not {orientation!r}")
    root = as_path(root)
    sources = [(annotations, images)]
    if val_annotations:
        sources.append((val_annotations, val_images or images))
    files = [read_coco(root / file) for file, _ in sources]
    listings = [listed for listed, _ in files]
    classes = _classes(root / annotations, files[0][1], listings)
    masks = masks and any(each.segmentation for _, each in _objects(listings[0]))
    readings, pictures = [], []
    for (file, folder), listed in zip(sources, listings, strict=True):
        _check(root / file, root / folder, listed, classes, masks)
        pictures.append(_twins.inspect(root / folder, [*listed]))
        reading = _reading(root / file, listed, pictures[-1], crowds, orientation)
        if check_boxes:
            _boxes.check(root / file, listed)
        readings.append({"annotations": file, "images": folder, "masks": masks, **reading})
    if val_annotations:
        train, val = sorted(listings[0]), sorted(listings[1])
        # The two folders may have different pictures under one name.
        by_path = [{str(one.path): one for one in found.values()} for found in pictures]
        _twins.split(root, by_path[0] | by_path[1], by_path, val_fraction)
    else:
        train, val = _twins.split(
            root / annotations, pictures[0], [sorted(listings[0])], val_fraction
        )
    for at, names, purpose in ((0, train, "train on"), (-1, val, "validate on")):
        _check_something_to_find(root / sources[at][0], listings[at], names, purpose)
    _splits.announce(root / annotations, classes, len(train), len(val))
    _warn_of_many_objects(root / annotations, listings[0] | listings[-1])
    return {
        "classes": classes,
        "num_classes": len(classes),
        "masks": masks,
        "train": {**readings[0], "files": train},
        "val": {**readings[-1], "files": val},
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
        _apply(samples, listed)
        self._samples = [listed[name] for name in samples["files"]]
        self._stored = set(samples.get("stored", ()))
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
        for upright in (False,) if picture.file_name in self._stored else (True, False):
            image = _images.read_image(path, upright)
            if image.size == (picture.width, picture.height):
                return image
        raise _wrong_size(self._file, path, image.size, picture)


def collate(samples: Sequence[Sample]) -> tuple[list[Tensor], list[dict[str, Tensor]]]:
    """Images differ in size, so a batch is a list of them and a list of their targets."""
    return [image for image, _ in samples], [target for _, target in samples]


def _objects(listed: Mapping[str, Labelled]) -> list[tuple[str, Annotation]]:
    return [each for sample in listed.values() for each in sample.objects]


def _classes(
    file: Path, categories: list[Category], listings: list[dict[str, Labelled]]
) -> list[str]:
    """A category that labels nothing yet is a class, so that its first box changes no index.

    It is none if it only groups others, or is another spelling of one.
    """
    used = {name for listed in listings for name, _ in _objects(listed)}
    parents = {each.supercategory for each in categories if each.supercategory != each.name}
    names = {each.name for each in categories} - {_BACKGROUND} - (parents - used)
    meant = {_splits.meaning(name) for name in names & used}
    names -= {name for name in names - used if len(name) > 1 and _splits.meaning(name) in meant}
    if twice := _splits.spelt_twice(sorted(names & used)):
        raise DataError(
            f"{file} has the categories {twice[0]!r} and {twice[1]!r}; give them the same name to "
            "make one class of them, or name them further apart"
        )
    return [_BACKGROUND, *sorted(names)]


def _check(
    file: Path, folder: Path, listed: dict[str, Labelled], classes: list[str], masks: bool
) -> None:
    if not any(sample.objects for sample in listed.values()):
        raise DataError(f"{file} has no annotations")
    for name, sample in listed.items():
        if not (folder / name).is_file():
            raise DataError(
                f"{file} lists {name}, but there is no {folder / name}; add it, or name the right "
                "folder in data.prepare's `images` or `val_images`"
            )
        _check_objects(file, sample, classes, masks)


def _reading(
    file: Path,
    listed: dict[str, Labelled],
    pictures: Mapping[str, _twins.Inspected],
    crowds: bool | None,
    orientation: str | None,
) -> dict[str, Any]:
    """Where the file is not to be read as plain COCO. It leaves `listed` as it will be read."""
    for name, found in pictures.items():
        picture = listed[name].picture
        if (picture.width, picture.height) not in (found.size, found.stored_size):
            raise _wrong_size(file, found.path, found.size, picture)
    if crowds is None:
        _check_crowds(file, _objects(listed))
    reading: dict[str, Any] = {"crowds": False} if crowds is False else {}
    if _boxes.are_rotated(file, listed):
        reading["rotated"] = True
    _apply(reading, listed)
    turns = _boxes.orientations(file, listed, pictures, orientation)
    _apply(turns, listed)
    return reading | turns


def _apply(reading: Mapping[str, Any], listed: Mapping[str, Labelled]) -> None:
    def as_meant(annotation: Annotation) -> Annotation:
        if annotation.iscrowd and not reading.get("crowds", True):
            annotation = replace(annotation, iscrowd=False)
        is_rotated = annotation.rotation and reading.get("rotated")
        return _boxes.rotated(annotation) if is_rotated else annotation

    upright = set(reading.get("upright", ()))
    for file, sample in listed.items():
        sample.objects = [(name, as_meant(each)) for name, each in sample.objects]
        if file in upright:
            picture = sample.picture
            sample.picture = replace(picture, width=picture.height, height=picture.width)


def _check_crowds(file: Path, objects: list[tuple[str, Annotation]]) -> None:
    """CVAT marks each mask that was painted as a crowd. Real crowds are few, beside single ones."""
    single = {name for name, each in objects if not each.iscrowd}
    painted = Counter(
        name for name, each in objects if each.iscrowd and isinstance(each.segmentation, RunLengths)
    )
    unlearned = [name for name, count in painted.items() if count > 2 and name not in single]
    if not single:
        which = "every annotation"
    elif unlearned:
        which = f"every {unlearned[0]!r}"
    elif painted.total() > max(2, len(objects) / 2):
        which = "most annotations"
    else:
        return
    raise DataError(
        f"{file} says `iscrowd` of {which}, and a crowd is neither learned nor scored. If each is "
        "one object, as CVAT's painted masks are, give data.prepare `crowds: false`; if they are "
        "crowds, `crowds: true`"
    )


def _check_something_to_find(
    file: Path, listed: Mapping[str, Labelled], names: list[str], purpose: str
) -> None:
    objects = (each for name in names for _, each in listed[name].objects)
    if not any(min(each.bbox[2:]) > 0 and not each.iscrowd for each in objects):
        raise DataError(
            f"{file}: the {len(names)} images to {purpose} have no object that has an area and is "
            "not `iscrowd`; label more images, or change the split"
        )


def _warn_of_many_objects(file: Path, listed: Mapping[str, Labelled]) -> None:
    fullest = max(listed.values(), key=lambda sample: len(sample.objects))
    if len(fullest.objects) > _USUAL_DETECTIONS:
        log.warning(
            "%s: %s has %d objects. torchvision's detectors give at most %d, unless "
            "model.args.box_detections_per_img is higher",
            file,
            fullest.picture.file_name,
            len(fullest.objects),
            _USUAL_DETECTIONS,
        )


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


def _wrong_size(file: Path, path: Path, size: tuple[int, int], picture: Picture) -> DataError:
    return DataError(
        f"{path} is {size[0]}x{size[1]}, but {file} says {picture.width}x{picture.height}"
    )


def _draw(annotation: Annotation, picture: Picture) -> Image.Image:
    shape, sides = annotation.segmentation, (picture.height, picture.width)
    if isinstance(shape, RunLengths):
        runs = asdict(shape)
        if isinstance(shape.counts, list):
            runs = coco_mask.frPyObjects(runs, *sides)
    elif polygons := annotation.polygons:
        runs = coco_mask.merge(coco_mask.frPyObjects(polygons, *sides))
    else:
        return Image.new("L", (picture.width, picture.height))
    return Image.fromarray(coco_mask.decode(runs))
