"""Where the boxes of a COCO file lie, and the signs that a tool meant something else by them."""

import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from trainrelay.errors import DataError
from trainrelay.model_zoo._readers.coco_file import Annotation, ImageEntry, Listing, objects
from trainrelay.model_zoo._readers.duplicates import ImageInfos
from trainrelay.model_zoo._readers.image_io import Box

_SLACK = 2  # Tools round by a pixel, and some count from 1.
_FORM = "A bbox is [left, top, width, height], in pixels"


def are_rotated(file: Path, listed: Listing) -> bool:
    """Whether any box has CVAT's rotation. An angle that another tool wrote is refused."""
    for entry, _, each in objects(listed):
        if each.angle and not each.segmentation:
            raise DataError(
                f"{_where(file, entry, each)} has a `rotation` or `angle`, which tools mean in "
                "different ways; export upright boxes or polygons, or give the degrees clockwise "
                "about the box's centre as `attributes.rotation`"
            )
    return any(each.rotation for _, _, each in objects(listed))


def make_upright(annotation: Annotation) -> Annotation:
    """Make the bbox the upright box around the rotated one, unless it already fits the mask."""
    left, top, right, bottom = box = _corners(annotation)
    x, y = (left + right) / 2, (top + bottom) / 2
    angle = math.radians(annotation.rotation)
    cos, sin = round(math.cos(angle), 12), round(math.sin(angle), 12)
    corners = [(left, top), (right, top), (right, bottom), (left, bottom)]
    turned = []
    for across, down in ((across - x, down - y) for across, down in corners):
        turned += [x + across * cos - down * sin, y + across * sin + down * cos]
    around = _extent([turned])
    if polygons := annotation.polygons:
        points = {*zip(polygons[0][::2], polygons[0][1::2], strict=True)}
        is_the_box = len(polygons) == 1 and len(points) == 4
        if is_the_box and all(min(math.dist(p, c) for c in corners) < 1 for p in points):
            annotation = replace(annotation, segmentation=[turned])
        elif _distance(_extent(polygons), box) <= _distance(_extent(polygons), around):
            return annotation
    elif annotation.run_lengths:
        return annotation
    bbox = (around[0], around[1], around[2] - around[0], around[3] - around[1])
    return replace(annotation, bbox=bbox, area=None)


def orientations(
    file: Path, listed: Listing, infos: ImageInfos, told: str | None
) -> dict[str, list[str]]:
    """Which way up the photos that EXIF turns were labelled, where the file's size does not say.

    A tool that gives a photo's stored size either ignored EXIF, or showed the photo upright. Boxes
    that fit only one way tell which. `upright` lists the photos whose sides the file has swapped.
    """
    signs: dict[str, str | None] = {}
    same_size, sized_upright = [], False
    for name, found in infos.items():
        image = listed[name]
        if found.orientation == 1:
            continue
        if found.size == found.stored_size:
            same_size.append(name)
        elif found.size == image.entry.size:
            sized_upright = True
        else:
            boxes = [_corners(each) for _, each in image.objects]
            sizes = {"upright": found.size, "stored": found.stored_size}
            fits = [way for way in sizes if all(_overhang(b, sizes[way]) <= _SLACK for b in boxes)]
            sign = fits[0] if len(fits) == 1 else None
            # Run lengths have the file's size, so they can only lie on the stored pixels.
            is_painted = any(each.run_lengths for _, each in image.objects)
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


def check(file: Path, listed: Listing) -> None:
    """Refuses boxes that are in another form than COCO's, or that miss their image."""
    for entry, annotation, fault in _faults(listed):
        raise DataError(
            f"{_where(file, entry, annotation)} {fault}. {_FORM}. Correct the file; or, if the "
            "boxes are right, give data.prepare `check_boxes: false`, and they are cut to the image"
        )


def _faults(listed: Listing) -> Iterator[tuple[ImageEntry, Annotation, str]]:
    """A file-wide form comes first, since it explains the single boxes that are out of place."""
    boxes = [(entry, each) for entry, _, each in objects(listed) if min(each.bbox[2:]) > 0]
    if boxes and all(max(each.bbox) <= 1 < entry.width for entry, each in boxes):
        yield *boxes[0], "lies within one pixel, as all do: they seem to run from 0 to 1"
    if all(_could_be_corners(entry, each) for entry, each in boxes):
        over = [
            (entry, each)
            for entry, each in boxes
            if _overhang(_corners(each), entry.size) > _SLACK + max(entry.size) / 50
        ]
        if len(over) > len(boxes) / 20:
            yield *over[0], "reaches outside the image, but all would fit as two corners"
    # Without its mask, `area` may still be the mask's, so a few boxes match by chance.
    matching = [box for box in boxes if _could_be_corners(*box) and _has_area_of_corners(box[1])]
    if len(matching) > len(boxes) / 4:
        yield *matching[0], "has the `area` that it would have as two corners"
    astray, outlined = [], 0
    for entry, each in boxes:
        extent = _extent(polygons) if (polygons := each.polygons) else None
        if fault := _fault(entry.size, each, extent):
            yield entry, each, fault
        if extent:
            outlined += 1
            if _distance(extent, _corners(each)) > _SLACK + max(each.bbox[2:]) / 2:
                astray.append((entry, each))
    if len(astray) > outlined / 2:
        yield *astray[0], "is far from its polygon, as most are"


def _fault(size: tuple[int, int], annotation: Annotation, extent: Box | None) -> str | None:
    """What is wrong with one box. `extent` is the box around its polygons."""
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
    if _overhang(_corners(annotation), size) > _SLACK:
        across = max(0, min(x + width, size[0]) - max(x, 0)) / width
        down = max(0, min(y + height, size[1]) - max(y, 0)) / height
        if across * down < 0.5:
            return f"lies mostly outside the image, which is {size[0]}x{size[1]}"
    if extent and _overhang(extent, size) > max(size):
        return f"has a polygon that reaches far outside the image, which is {size[0]}x{size[1]}"
    return None


def _has_area_of_corners(annotation: Annotation) -> bool:
    left, top, right, bottom = annotation.bbox
    area = (right - left) * (bottom - top)
    return not annotation.segmentation and min(left, top) > _SLACK and annotation.area == area


def _could_be_corners(entry: ImageEntry, annotation: Annotation) -> bool:
    left, top, right, bottom = annotation.bbox
    return left < right and top < bottom and _overhang(annotation.bbox, entry.size) <= _SLACK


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
