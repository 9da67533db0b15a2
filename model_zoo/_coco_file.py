"""What a COCO JSON file says about each of its images."""

import json
from collections import Counter
from collections.abc import Container
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

from pydantic import (
    AfterValidator,
    Field,
    FiniteFloat,
    StringConstraints,
    TypeAdapter,
    ValidationError,
)

from trainrelay.errors import DataError
from trainrelay.model_zoo._files import read_text
from trainrelay.model_zoo._splits import composed

Id = Annotated[int | str, Field(union_mode="left_to_right")]


@dataclass(slots=True)
class RunLengths:
    size: tuple[int, int]
    counts: str | list[int]


@dataclass(slots=True)
class Annotation:
    image_id: Id
    category_id: Id
    bbox: tuple[FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat]
    segmentation: list[list[FiniteFloat]] | RunLengths | None = None
    iscrowd: bool = False


@dataclass(slots=True)
class Picture:
    id: Id
    file_name: Annotated[str, AfterValidator(lambda name: name.replace("\\", "/"))]
    width: Annotated[int, Field(gt=0)]
    height: Annotated[int, Field(gt=0)]


@dataclass(slots=True)
class _Category:
    id: Id
    name: Annotated[
        str, StringConstraints(strip_whitespace=True, min_length=1), AfterValidator(composed)
    ]


@dataclass(slots=True)
class _File:
    images: list[Picture]
    annotations: list[Annotation]
    categories: list[_Category]


@dataclass(slots=True)
class Labelled:
    picture: Picture
    objects: list[tuple[str, Annotation]] = field(default_factory=list)


def read_coco(
    path: Path, only: Container[str] | None = None
) -> tuple[dict[str, Labelled], list[str]]:
    """The images by file name, and the names of the categories.

    With `only`, other images and their annotations are left out, with whatever mistakes they have.
    """
    try:
        file = TypeAdapter(_File).validate_python(json.loads(read_text(path)))
    except json.JSONDecodeError as error:
        raise DataError(f"{path}:{error.lineno}: this is not JSON: {error.msg}") from None
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"][:3]))
        cause = f"{where}: {first['msg']}" if where else "it is not a JSON object"
        raise DataError(f"{path} is not a COCO file: {cause}") from None
    names = {category.id: category.name for category in file.categories}
    pictures = [each for each in file.images if only is None or each.file_name in only]
    by_id = {picture.id: Labelled(picture) for picture in pictures}
    by_name = {labelled.picture.file_name: labelled for labelled in by_id.values()}
    if len(names) < len(file.categories):
        raise DataError(f"{path}: two categories have the same id")
    if not file.images:
        raise DataError(f"{path} lists no images")
    ids = Counter(picture.id for picture in file.images)
    for picture in pictures:
        if ids[picture.id] > 1 or by_name[picture.file_name].picture is not picture:
            raise DataError(f"{path}: another image has the id or name of {picture.file_name}")
    for index, annotation in enumerate(file.annotations):
        where = f"{path}: annotations.{index}"
        if annotation.image_id not in by_id:
            if only is not None:
                continue
            raise DataError(f"{where} has image_id {annotation.image_id}, which no image has")
        if annotation.category_id not in names:
            raise DataError(
                f"{where} has category_id {annotation.category_id}, which no category has"
            )
        labelled = by_id[annotation.image_id]
        _check_geometry(where, annotation, labelled.picture)
        labelled.objects.append((names[annotation.category_id], annotation))
    return by_name, list(names.values())


def _check_geometry(where: str, annotation: Annotation, picture: Picture) -> None:
    if min(annotation.bbox[2:]) < 0:
        raise DataError(f"{where} has a bbox of negative size; it must be [x, y, width, height]")
    shape = annotation.segmentation
    if isinstance(shape, RunLengths):
        pixels = picture.height * picture.width
        if shape.size != (picture.height, picture.width) or (
            isinstance(shape.counts, list)
            and (sum(shape.counts) != pixels or min(shape.counts) < 0)
        ):
            raise DataError(f"{where} has a mask of another size than {picture.file_name}")
    elif any(len(polygon) % 2 for polygon in shape or ()):
        raise DataError(f"{where} has a polygon with an odd number of coordinates")
