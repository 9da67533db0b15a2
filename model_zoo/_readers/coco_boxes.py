"""Where the boxes of a COCO file lie, and the signs that a tool meant something else by them."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from trainrelay.errors import DataError
from trainrelay.model_zoo._readers.coco_file import Annotation, CocoImage, ImageEntry, RunLengths
from trainrelay.model_zoo._readers.duplicates import ImageInfo
from trainrelay.model_zoo._readers.image_io import Box

_BoxInImage = tuple[ImageEntry, Annotation]

_SLACK = 2
"""Pixels by which tools round, or count from 1."""

_FORM = "A bbox is [left, top, width, height], in pixels"


def are_rotated(file: Path, listed: Mapping[str, CocoImage]) -> bool:
    """Whether any box has CVAT's rotation. An angle that another tool wrote is refused."""
    for entry, each in _annotations(listed):
        if each.angle and not each.segmentation:
            raise DataError(
                f"{_where(file, entry, each)} has a `rotation` or `angle`, which tools mean in "
                "different ways; export upright boxes or polygons, or give the degrees clockwise "
                "about the box's centre as `attributes.rotation`"
            )
    return any(each.rotation for _, each in _annotations(listed))


def make_upright(annotation: Annotation) -> Annotation:
    """Make the bbox the upright box around the rotated one, unless it already fits the mask."""
    left, top, right, bottom = box = _corners(annotation)
    x, y = (left + right) / 2, (top + bottom) / 2
    angle = math.radians(annotation.rotation)
    cos, sin = round(math.cos(angle), 12), round(math.sin(angle), 12)
    corners = [(left, top), (right, top), (right, bottom), (left, bottom)]
    turned = [
        coordinate
        for across, down in ((across - x, down - y) for across, down in corners)
        for coordinate in (x + across * cos - down * sin, y + across * sin + down * cos)
    ]
    around = _extent([turned])
    if polygons := annotation.polygons:
        points = {*zip(polygons[0][::2], polygons[0][1::2], strict=True)}
        is_the_box = len(polygons) == 1 and len(points) == 4
        if is_the_box and all(min(math.dist(p, c) for c in corners) < 1 for p in points):
            annotation = replace(annotation, segmentation=[turned])
        elif _distance(_extent(polygons), box) <= _distance(_extent(polygons), around):
            return annotation
    elif isinstance(annotation.segmentation, RunLengths):
        return annotation
    bbox = (around[0], around[1], around[2] - around[0], around[3] - around[1])
    return replace(annotation, bbox=bbox, area=None)


def orientations(
    file: Path, listed: Mapping[str, CocoImage], infos: Mapping[str, ImageInfo], told: str | None
) -> dict[str, list[str]]:
    """Which way up the photos that EXIF turns were labelled, where the file's size does not say.

    A tool that gives a photo's stored size either ignored EXIF, or showed the photo upright. Boxes
    that fit only one way tell which. `upright` lists the photos whose sides the file has swapped.
    """
    signs: dict[str, str | None] = {}
    same_size, sized_upright = [], False
    for name, found in infos.items():
        entry, objects = listed[name].entry, [each for _, each in listed[name].objects]
        if found.orientation == 1:
            continue
        if found.size == found.stored_size:
            same_size.append(name)
        elif found.size == (entry.width, entry.height):
            sized_upright = True
        else:
            fits = {
                way: all(_overhang(_corners(each), size) <= _SLACK for each in objects)
                for way, size in (("upright", found.size), ("stored", found.stored_size))
            }
            sign = None if fits["upright"] == fits["stored"] else max(fits, key=fits.__getitem__)
            # Run lengths have the file's size, so they can only lie on the stored pixels.
            is_painted = any(isinstance(each.segmentation, RunLengths) for each in objects)
            signs[name] = "stored" if is_painted else told or sign
    seen = set(signs.values()) - {None}
    usual = told or (next(iter(seen)) if len(seen) == 1 else None)
    ways: dict[str, list[str]] = {}
    for name, sign in signs.items():
        if not (sign or usual) and listed[name].objects:
            width, height = infos[name].stored_size
            raise DataError(
                f"{file} gives {name} its stored size, {width}x{height}, but EXIF turns it to "
                f"{height}x{width}, and its boxes do not show which way up it was labelled. Give "
                "data.prepare `orientation: upright` if the labelling tool showed photos upright, "
                "or `orientation: stored` if it showed them on their side"
            )
        ways.setdefault(sign or usual or "stored", []).append(name)
    if same_size and usual == "stored" and (told or not sized_upright):
        ways.setdefault("stored", []).extend(same_size)
    return ways


def check(file: Path, listed: Mapping[str, CocoImage]) -> None:
    """Refuses boxes that are in another form than COCO's, or that miss their image."""
    boxes = [(entry, each) for entry, each in _annotations(listed) if min(each.bbox[2:]) > 0]
    if found := next(_faults(boxes), None):
        entry, annotation, fault = found
        raise DataError(
            f"{_where(file, entry, annotation)} {fault}. {_FORM}. Correct the file; or, if the "
            "boxes are right, give data.prepare `check_boxes: false`, and they are cut to the image"
        )


def _faults(boxes: list[_BoxInImage]) -> Iterator[tuple[ImageEntry, Annotation, str]]:
    """A file-wide form comes first, since it explains the single boxes that are out of place."""
    if boxes and all(max(each.bbox) <= 1 < entry.width for entry, each in boxes):
        yield *boxes[0], "lies within one pixel, as all do: they seem to run from 0 to 1"
    if all(_could_be_corners(entry, each) for entry, each in boxes):
        over = [
            (entry, each)
            for entry, each in boxes
            if _overhang(_corners(each), (entry.width, entry.height))
            > _SLACK + max(entry.width, entry.height) / 50
        ]
        if len(over) > len(boxes) / 20:
            yield *over[0], "reaches outside the image, but all would fit as two corners"
    # Without its mask, `area` may still be the mask's, so a few boxes match by chance.
    matching = [box for box in boxes if _has_area_of_corners(*box)]
    if len(matching) > len(boxes) / 4:
        yield *matching[0], "has the `area` that it would have as two corners"
    astray, outlined = [], 0
    for entry, each in boxes:
        extent = _extent(polygons) if (polygons := each.polygons) else None
        if fault := _other_form(entry, each, extent) or _outside(entry, each, extent):
            yield entry, each, fault
        if extent:
            outlined += 1
            if _distance(extent, _corners(each)) > _SLACK + max(each.bbox[2:]) / 2:
                astray.append((entry, each))
    if len(astray) > outlined / 2:
        yield *astray[0], "is far from its polygon, as most are"


def _other_form(entry: ImageEntry, annotation: Annotation, extent: Box | None) -> str | None:
    x, y, width, height = bbox = annotation.bbox
    if min(bbox) >= 0 and max(bbox) <= 1 and min(width, height) < 1:
        return "lies within one pixel: it seems to run from 0 to 1"
    if extent and max(extent) <= 1 and max(width, height) > 2 * _SLACK:
        return "has a polygon within one pixel, which seems to run from 0 to 1"
    if extent and _distance(extent, _corners(annotation)) > _SLACK + 1:
        if _distance(extent, bbox) <= 1:
            return "is the two corners of its polygon"
        if _distance(extent, (x - width / 2, y - height / 2, x + width / 2, y + height / 2)) <= 1:
            return "begins at the centre of its polygon"
    return None


def _has_area_of_corners(entry: ImageEntry, annotation: Annotation) -> bool:
    left, top, right, bottom = annotation.bbox
    return (
        not annotation.segmentation
        and _could_be_corners(entry, annotation)
        and min(left, top) > _SLACK
        and annotation.area == (right - left) * (bottom - top)
    )


def _outside(entry: ImageEntry, annotation: Annotation, extent: Box | None) -> str | None:
    size = entry.width, entry.height
    left, top, right, bottom = box = _corners(annotation)
    if _overhang(box, size) > _SLACK:
        across = max(0, min(right, size[0]) - max(left, 0)) / annotation.bbox[2]
        down = max(0, min(bottom, size[1]) - max(top, 0)) / annotation.bbox[3]
        if across * down < 0.5:
            return f"lies mostly outside the image, which is {size[0]}x{size[1]}"
    if extent and _overhang(extent, size) > max(size):
        return f"has a polygon that reaches far outside the image, which is {size[0]}x{size[1]}"
    return None


def _could_be_corners(entry: ImageEntry, annotation: Annotation) -> bool:
    left, top, right, bottom = annotation.bbox
    return (
        -_SLACK <= left < right <= entry.width + _SLACK
        and -_SLACK <= top < bottom <= entry.height + _SLACK
    )


def _annotations(listed: Mapping[str, CocoImage]) -> Iterator[_BoxInImage]:
    return ((sample.entry, each) for sample in listed.values() for _, each in sample.objects)


def _where(file: Path, entry: ImageEntry, annotation: Annotation) -> str:
    numbers = ", ".join(f"{number:g}" for number in annotation.bbox)
    return f"{file}: the bbox [{numbers}] of {entry.file_name}"


def _corners(annotation: Annotation) -> Box:
    x, y, width, height = annotation.bbox
    return x, y, x + width, y + height


def _extent(polygons: list[list[float]]) -> Box:
    across = [x for polygon in polygons for x in polygon[::2]]
    down = [y for polygon in polygons for y in polygon[1::2]]
    return min(across), min(down), max(across), max(down)


def _distance(one: Box, other: Box) -> float:
    return max(abs(mine - theirs) for mine, theirs in zip(one, other, strict=True))


def _overhang(box: Box, size: tuple[int, int]) -> float:
    return max(-box[0], -box[1], box[2] - size[0], box[3] - size[1])
