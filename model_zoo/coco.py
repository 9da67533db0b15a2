"""Images with boxes, and perhaps masks, in COCO's JSON."""

import io
import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from trainrelay.errors import DataError, RecipeError, suggestion
from trainrelay.extras import require
from trainrelay.model_zoo._readers import coco_boxes, coco_file, duplicates, image_io, splits
from trainrelay.model_zoo._readers.coco_file import Annotation, ImageEntry, Listing
from trainrelay.model_zoo._readers.duplicates import ImageInfos
from trainrelay.model_zoo._readers.files import as_path, digest_files
from trainrelay.model_zoo._readers.pillow import Image
from trainrelay.model_zoo._readers.spelling import class_key, find_two_spellings
from trainrelay.model_zoo.processors.images import resize, scaled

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
    files = [coco_file.read(root / file) for file, _ in sources]
    listings = [listed for listed, _ in files]
    classes = _classes(root / annotations, files[0][1], listings)
    masks = masks and any(each.segmentation for _, _, each in coco_file.objects(listings[0]))
    pins, infos = [], []
    for (file, folder), listed in zip(sources, listings, strict=True):
        _check_files(root / file, root / folder, listed)
        _check_objects(root / file, listed, classes, masks)
        infos.append(duplicates.inspect_images(root / folder, [*listed]))
        corrections = _find_corrections(root / file, listed, infos[-1], crowds, orientation)
        if check_boxes:
            coco_boxes.check(root / file, listed)
        pins.append({"annotations": file, "images": folder, "masks": masks, **corrections})
    train, val = sorted(listings[0]), sorted(listings[-1])
    if val_annotations:
        # The two folders may have different pictures under one name.
        by_path = [{str(one.path): one for one in found.values()} for found in infos]
        duplicates.split(root, by_path[0] | by_path[1], by_path, val_fraction)
    else:
        train, val = duplicates.split(root / annotations, infos[0], [train], val_fraction)
    for at, names, purpose in ((0, train, "train on"), (-1, val, "validate on")):
        objects = (each for name in names for _, each in listings[at][name].objects)
        if not any(min(each.bbox[2:]) > 0 and not each.iscrowd for each in objects):
            raise DataError(
                f"{root / sources[at][0]}: the {len(names)} images to {purpose} have no object "
                "that has an area and is not `iscrowd`; label more images, or change the split"
            )
    summary = splits.describe(root / annotations, classes, len(train), len(val))
    fullest = max((listings[0] | listings[-1]).values(), key=lambda sample: len(sample.objects))
    if (count := len(fullest.objects)) > _USUAL_DETECTIONS:
        limit = f"at most {_USUAL_DETECTIONS}, unless model.args.box_detections_per_img is higher"
        found = f"{fullest.entry.file_name} has {count} objects"
        log.warning("%s: %s. torchvision's detectors give %s", root / annotations, found, limit)
    read = [root / file for file, _ in sources] + [i.path for each in infos for i in each.values()]
    return summary | {
        "digest": digest_files(read),
        "masks": masks,
        "train": {**pins[0], "files": train},
        "val": {**pins[-1], "files": val},
    }


class Coco(image_io.ImageDataset[Sample]):
    """Images are scaled so that their longer side is `size`. `augment` flips them."""

    def __init__(
        self,
        root: str | Path,
        samples: Mapping[str, Any],
        classes: Sequence[str],
        size: int = 800,
        augment: bool = False,
    ) -> None:
        self._file = file = as_path(root) / samples["annotations"]
        self._folder = as_path(root) / samples["images"]
        listed, _ = coco_file.read(file, only=set(samples["files"]))
        if gone := [name for name in samples["files"] if name not in listed]:
            raise DataError(f"{file} no longer lists {gone[0]}; put it back, or start a new run")
        _correct(samples, listed)
        super().__init__([listed[name] for name in samples["files"]], classes, "longer_side", size)
        self._stored = set(samples.get("stored", ()))
        self._masks = samples["masks"]
        self._augment = augment
        self._indices = {name: index for index, name in enumerate(classes)}
        _check_objects(file, listed, self.classes, self._masks)

    def __getitem__(self, index: int) -> Sample:
        entry, objects = self._samples[index].entry, self._samples[index].objects
        width, height = scaled(entry.size, self.size)
        image = resize(self._read(entry)[0], (width, height))
        boxes = torch.tensor([each.bbox for _, each in objects]).reshape(-1, 4)
        boxes[:, 2:] += boxes[:, :2]
        boxes /= torch.tensor(entry.size * 2)
        target = {
            "boxes": boxes.clamp(0, 1) * torch.tensor([width, height] * 2),
            "labels": torch.tensor([self._indices[name] for name, _ in objects], dtype=torch.int64),
            "iscrowd": torch.tensor([each.iscrowd for _, each in objects], dtype=torch.int64),
        }
        if self._masks:
            masks = np.zeros((len(objects), height, width), np.uint8)
            for mask, (_, each) in zip(masks, objects, strict=True):
                drawn = _draw(each, entry).resize((width, height), Image.Resampling.NEAREST)
                mask[:] = np.asarray(drawn)
            target["masks"] = torch.from_numpy(masks)
        pixels = image_io.to_tensor(image)
        if self._augment and image_io.random_flip():
            pixels = pixels.flip(-1)
            target["boxes"][:, [0, 2]] = width - target["boxes"][:, [2, 0]]
            if self._masks:
                target["masks"] = target["masks"].flip(-1)
        # A stray click leaves a box with no area, on which torchvision stops.
        real = (target["boxes"][:, 2:] > target["boxes"][:, :2]).all(1)
        return pixels, {key: value[real] for key, value in target.items()}

    def raw(self, index: int) -> dict[str, bytes]:
        entry = self._samples[index].entry
        image, is_upright = self._read(entry)
        if is_upright:
            return image_io.raw_row(self._folder / entry.file_name)
        # It was labelled as it is stored, but a processor would turn it as its EXIF says.
        image.info.clear()
        image.save(content := io.BytesIO(), "PNG", compress_level=1)
        return {"image": content.getvalue()}

    def fingerprint(self) -> str:
        # Without the ids, which labelling tools assign anew at each export.
        digests = []
        for sample in self._samples:
            objects = [
                (self._indices[name], each.bbox, each.iscrowd, str(each.segmentation))
                for name, each in sample.objects
            ]
            digests.append(splits.digest([sample.entry.file_name, *objects]))
        return splits.digest(digests)

    def _read(self, entry: ImageEntry) -> tuple[Image.Image, bool]:
        """The image as it was labelled, and whether that is as EXIF turns it."""
        path = self._folder / entry.file_name
        # Some labelling tools ignore EXIF rotation. The size that they wrote tells which did.
        for upright in (False,) if entry.file_name in self._stored else (True, False):
            image = image_io.read_image(path, upright)
            if image.size == entry.size:
                return image, upright
        raise _wrong_size(self._file, path, image.size, entry)


def collate(samples: Sequence[Sample]) -> tuple[list[Tensor], list[dict[str, Tensor]]]:
    """Images differ in size, so a batch is a list of them and a list of their targets."""
    return [image for image, _ in samples], [target for _, target in samples]


def _classes(file: Path, known: list[coco_file.Category], listings: list[Listing]) -> list[str]:
    """A category that labels nothing yet is a class, so that its first box changes no index.

    It is not a class if it only groups other categories, or is another spelling of one.
    """
    used = {name for listed in listings for _, name, _ in coco_file.objects(listed)}
    parents = {each.parent for each in known if each.parent != each.name}
    names = {each.name for each in known} - {_BACKGROUND} - (parents - used)
    meant = {class_key(name) for name in names & used}
    names -= {name for name in names - used if len(name) > 1 and class_key(name) in meant}
    if twice := find_two_spellings(sorted(names & used)):
        raise DataError(
            f"{file} has the categories {twice[0]!r} and {twice[1]!r}; give them the same name to "
            "make one class of them, or name them further apart"
        )
    return [_BACKGROUND, *sorted(names)]


def _check_files(file: Path, folder: Path, listed: Listing) -> None:
    if not any(sample.objects for sample in listed.values()):
        raise DataError(f"{file} has no annotations")
    for name in listed:
        if not (folder / name).is_file():
            raise DataError(
                f"{file} lists {name}, but there is no {folder / name}; add it, or name the right "
                "folder in data.prepare's `images` or `val_images`"
            )


def _find_corrections(
    file: Path, listed: Listing, infos: ImageInfos, crowds: bool | None, orientation: str | None
) -> dict[str, Any]:
    """Decide where the file departs from plain COCO, and correct `listed` to match."""
    for name, found in infos.items():
        entry = listed[name].entry
        if entry.size not in (found.size, found.stored_size):
            raise _wrong_size(file, found.path, found.size, entry)
    if crowds is None:
        _check_crowds(file, [(name, each) for _, name, each in coco_file.objects(listed)])
    corrections: dict[str, Any] = {"crowds": False} if crowds is False else {}
    if coco_boxes.are_rotated(file, listed):
        corrections["rotated"] = True
    _correct(corrections, listed)
    turns = coco_boxes.orientations(file, listed, infos, orientation)
    _correct(turns, listed)
    return corrections | turns


def _correct(corrections: Mapping[str, Any], listed: Listing) -> None:
    upright = set(corrections.get("upright", ()))
    for file, sample in listed.items():
        for at, (name, each) in enumerate(sample.objects):
            if each.iscrowd and not corrections.get("crowds", True):
                each = replace(each, iscrowd=False)
            if each.rotation and corrections.get("rotated"):
                each = coco_boxes.make_upright(each)
            sample.objects[at] = name, each
        if file in upright:
            entry = sample.entry
            sample.entry = replace(entry, width=entry.height, height=entry.width)


def _check_crowds(file: Path, objects: list[tuple[str, Annotation]]) -> None:
    """CVAT marks each mask that was painted as a crowd. Real crowds are few, beside single ones."""
    single = {name for name, each in objects if not each.iscrowd}
    painted = Counter(name for name, each in objects if each.iscrowd and each.run_lengths)
    unlearned = [name for name, count in painted.items() if count > 2 and name not in single]
    if not single or unlearned or painted.total() > max(2, len(objects) / 2):
        which = f"every {unlearned[0]!r}" if unlearned else "most annotations"
        raise DataError(
            f"{file} says `iscrowd` of {which if single else 'every annotation'}, and a crowd is "
            "neither learned nor scored. If each is one object, as CVAT's painted masks are, give "
            "data.prepare `crowds: false`; if they are crowds, `crowds: true`"
        )


def _check_objects(file: Path, listed: Listing, classes: list[str], masks: bool) -> None:
    for entry, name, annotation in coco_file.objects(listed):
        where = f"{file}: {entry.file_name} has a {name!r}"
        if name not in (known := classes[1:]):
            raise DataError(f"{where}, which is no class of this run{suggestion(name, known)}")
        if masks and not annotation.segmentation:
            raise DataError(
                f"{where} with no segmentation, though others have one; add it, or give "
                "data.prepare `masks: false` to learn boxes only"
            )


def _wrong_size(file: Path, path: Path, size: tuple[int, int], entry: ImageEntry) -> DataError:
    return DataError(f"{path} is {size[0]}x{size[1]}, but {file} says {entry.width}x{entry.height}")


def _draw(annotation: Annotation, entry: ImageEntry) -> Image.Image:
    sides = entry.height, entry.width
    if shape := annotation.run_lengths:
        is_packed = isinstance(shape.counts, str)
        runs = asdict(shape) if is_packed else coco_mask.frPyObjects(asdict(shape), *sides)
    elif polygons := annotation.polygons:
        runs = coco_mask.merge(coco_mask.frPyObjects(polygons, *sides))
    else:
        return Image.new("L", entry.size)
    return Image.fromarray(coco_mask.decode(runs))
