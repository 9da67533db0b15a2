"""What a COCO JSON file says about each of its images."""

import functools
import json
import math
import re
from collections import Counter
from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import pydantic
from pydantic import AfterValidator, AliasChoices, AliasPath, BeforeValidator, Field, FiniteFloat

from trainrelay.disk.checksum import file_sha256
from trainrelay.errors import DataError
from trainrelay.model_zoo._readers.files import check_size, read_text, reading
from trainrelay.model_zoo._readers.spelling import to_nfc
from trainrelay.tables.json_file import json_problem

_MAX_GIGABYTES = 2
# pycocotools walks a polygon's outline in fifths of a pixel, and does not check its allocations.
_MAX_COORDINATE = 100_000
_MAX_OUTLINE = 2_000_000
_PACKED_NUMBER = re.compile(r"[P-o]{0,6}[0-O]")


def _degrees(given: Any) -> float:
    """A labelling tool's user may have an attribute of this name that is no angle."""
    try:
        return float(given) % 360 if math.isfinite(float(given)) else 0
    except (TypeError, ValueError, OverflowError):
        return 0


_Id = Annotated[int | str, Field(union_mode="left_to_right")]
_Degrees = Annotated[float, BeforeValidator(_degrees)]
_Name = Annotated[str, pydantic.StringConstraints(strip_whitespace=True, min_length=1)]


@dataclass(slots=True)
class RunLengths:
    size: tuple[int, int]
    counts: str | list[int]


@dataclass(slots=True, frozen=True)
class Annotation:
    image_id: _Id
    category_id: _Id
    bbox: tuple[FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat]
    segmentation: list[list[FiniteFloat]] | RunLengths | None = None
    iscrowd: bool = False
    area: Any = None
    rotation: Annotated[_Degrees, Field(validation_alias=AliasPath("attributes", "rotation"))] = 0
    """CVAT's: clockwise, about the centre of the box."""
    angle: Annotated[_Degrees, Field(validation_alias=AliasChoices("rotation", "angle"))] = 0
    """Other tools', which agree on neither its unit nor its centre."""

    @property
    def run_lengths(self) -> RunLengths | None:
        return self.segmentation if isinstance(self.segmentation, RunLengths) else None

    @property
    def polygons(self) -> list[list[float]]:
        """Those with an area. pycocotools would take a polygon of two points for a box."""
        shape = self.segmentation
        return [each for each in shape if len(each) >= 6] if isinstance(shape, list) else []


@dataclass(slots=True, frozen=True)
class ImageEntry:
    id: _Id
    file_name: Annotated[str, AfterValidator(lambda name: name.replace("\\", "/"))]
    width: Annotated[int, Field(gt=0)]
    height: Annotated[int, Field(gt=0)]

    @property
    def size(self) -> tuple[int, int]:
        return self.width, self.height


@dataclass(slots=True)
class Category:
    id: _Id
    name: Annotated[_Name, AfterValidator(to_nfc)]
    supercategory: Any = None

    @property
    def parent(self) -> str:
        return to_nfc(self.supercategory.strip()) if isinstance(self.supercategory, str) else ""


@dataclass(slots=True)
class _CocoFile:
    images: Annotated[list[ImageEntry], Field(fail_fast=True)]
    annotations: Annotated[list[Annotation], Field(fail_fast=True)]
    categories: Annotated[list[Category], Field(fail_fast=True)]


@dataclass(slots=True)
class CocoImage:
    entry: ImageEntry
    objects: list[tuple[str, Annotation]] = field(default_factory=list)


Listing = dict[str, CocoImage]  # by file name


def read(path: Path, only: Container[str] | None = None) -> tuple[Listing, list[Category]]:
    """With `only`, other images and their annotations are left out, and so are their mistakes."""
    if only is None:
        check_size(path, _MAX_GIGABYTES, "a COCO file")
    with reading(path):
        file = _parse(path, file_sha256(path))
    names = {category.id: category.name for category in file.categories}
    entries = [each for each in file.images if only is None or each.file_name in only]
    by_id = {entry.id: CocoImage(entry) for entry in entries}
    by_name = {labelled.entry.file_name: labelled for labelled in by_id.values()}
    if len(names) < len(file.categories):
        raise DataError(f"{path}: two categories have the same id")
    if not file.images:
        raise DataError(f"{path} lists no images")
    ids = Counter(entry.id for entry in file.images)
    for entry in entries:
        if ids[entry.id] > 1 or by_name[entry.file_name].entry is not entry:
            raise DataError(f"{path}: another image has the id or name of {entry.file_name}")
    for index, annotation in enumerate(file.annotations):
        where, category = f"{path}: annotations.{index}", annotation.category_id
        if annotation.image_id not in by_id:
            if only is not None:
                continue
            raise DataError(f"{where} has image_id {annotation.image_id}, which no image has")
        if category not in names:
            raise DataError(f"{where} has category_id {category}, which no category has")
        labelled = by_id[annotation.image_id]
        _check_geometry(where, annotation, labelled.entry)
        labelled.objects.append((names[category], annotation))
    return by_name, file.categories


def objects(listed: Listing) -> Iterator[tuple[ImageEntry, str, Annotation]]:
    """Every annotation, with its image and the name of its category."""
    return ((image.entry, *each) for image in listed.values() for each in image.objects)


@functools.lru_cache(maxsize=1)
def _parse(path: Path, digest: str) -> _CocoFile:
    """The two splits of a file share its entries and annotations, so nothing may change them."""
    try:
        return pydantic.TypeAdapter(_CocoFile).validate_python(json.loads(read_text(path)))
    except json.JSONDecodeError as error:
        raise DataError(f"{path}:{error.lineno}: this is not JSON: {error.msg}") from None
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"][:3]))
        cause = f"{where}: {first['msg']}" if where else "it is not a JSON object"
        raise DataError(f"{path} is not a COCO file: {cause}") from None
    except (ValueError, RecursionError) as error:
        raise DataError(f"{path} cannot be read: {json_problem(error)}") from None


def _check_geometry(where: str, annotation: Annotation, entry: ImageEntry) -> None:
    if min(annotation.bbox[2:]) < 0:
        raise DataError(f"{where} has a bbox of negative size; it must be [x, y, width, height]")
    shape = annotation.segmentation
    if isinstance(shape, RunLengths):
        runs = _unpacked(shape.counts) if isinstance(shape.counts, str) else shape.counts
        # Where runs fall short, pycocotools leaves whatever was in memory.
        is_covered = sum(runs) == entry.height * entry.width and min(runs) >= 0
        if shape.size != (entry.height, entry.width) or not is_covered:
            raise DataError(f"{where} has a mask of another size than {entry.file_name}")
    elif any(len(polygon) % 2 for polygon in shape or ()):
        raise DataError(f"{where} has a polygon with an odd number of coordinates")
    if not (polygons := annotation.polygons):
        return
    low, high = min(map(min, polygons)), max(map(max, polygons))
    if abs(farthest := max(low, high, key=abs)) > _MAX_COORDINATE:
        raise DataError(
            f"{where} has a polygon point at {farthest:g}, far outside {entry.file_name}; "
            f"the limit is {_MAX_COORDINATE:,} pixels. Correct it, or delete it"
        )
    at_most = sum(map(len, polygons)) * (high - low)
    if at_most > _MAX_OUTLINE and sum(map(_outline, polygons)) > _MAX_OUTLINE:
        raise DataError(
            f"{where} has a polygon whose outline is too long; the limit is {_MAX_OUTLINE:,} "
            "pixels. Simplify it, or give the mask as run lengths"
        )


def _unpacked(counts: str) -> list[int]:
    """The runs, or none if the text is damaged. From the fourth on, it stores differences."""
    numbers = _PACKED_NUMBER.findall(counts)
    runs = [*map(_number, numbers)] if sum(map(len, numbers)) == len(counts) else []
    for at in range(3, len(runs)):
        runs[at] += runs[at - 2]
    return runs


@functools.lru_cache(maxsize=4096)
def _number(packed: str) -> int:
    """Five bits a character, the lowest first, in two's complement."""
    bits = 5 * len(packed)
    value = sum((ord(each) - ord("0")) % 32 << 5 * at for at, each in enumerate(packed))
    return value - (value >> (bits - 1) << bits)


def _outline(polygon: list[float]) -> float:
    points = list(zip(polygon[::2], polygon[1::2], strict=True))
    return sum(map(math.dist, points, [*points[1:], points[0]]))
