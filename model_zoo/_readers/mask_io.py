"""Segmentation masks: which class each pixel has."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trainrelay.errors import DataError, RecipeError
from trainrelay.model_zoo._readers import image_io
from trainrelay.model_zoo._readers.pillow import Image, ImageColor, ImageOps

UNLABELLED = WHITE = 255
_GREY = 0x010101
_LOOKS_BLACK = 32
_COLORS_SHOWN = 12

Colors = dict[str, int]
"""The class index of each colour, which is written as #rrggbb."""


class MaskInfo(NamedTuple):
    path: Path
    size: tuple[int, int]
    mode: str
    values: frozenset[int]
    palette: bytes

    def color(self, value: int) -> int:
        """What a viewer shows for `value`, as 0xrrggbb."""
        if not self.palette:
            return value * _GREY
        return int.from_bytes(self.palette[3 * value : 3 * value + 3])


def read_mask(path: Path, colors: Colors | None) -> tuple[Image.Image, str, bytes]:
    """Each pixel's class (by `colors`, or else as stored), and the file's mode and palette."""
    with image_io.open_image(path) as mask:
        if mask.format in ("JPEG", "MPO"):
            raise DataError(f"{path} is a JPEG, which blurs class indices; save masks as PNG")
        ImageOps.exif_transpose(mask, in_place=True)
        values = _by_color(path, mask, colors) if colors else _as_stored(path, mask)
        return Image.fromarray(values), mask.mode, bytes(mask.getpalette() or ())


def inspect_masks(paths: Sequence[Path], colors: Colors | None) -> list[MaskInfo]:
    def one(path: Path) -> MaskInfo:
        image, mode, palette = read_mask(path, colors)
        values = frozenset(np.flatnonzero(image.histogram()).tolist())
        return MaskInfo(path, image.size, mode, values, palette)

    return image_io.decode_each(paths, one)


def parse_colors(given: Mapping[str, int]) -> Colors:
    colors = {}
    for name, index in given.items():
        try:
            color = "#{:02x}{:02x}{:02x}".format(*ImageColor.getrgb(str(name)))
        except ValueError:
            raise RecipeError(f"colors: {name!r} is no colour; write it as '#ff8000'") from None
        if not isinstance(index, int) or not 0 <= index <= UNLABELLED:
            raise RecipeError(f"colors: {name} needs a class index from 0 to 255, not {index!r}")
        colors[color] = index
    return colors


def infer_colors(masks: Sequence[MaskInfo]) -> Colors | None:
    """The class of each colour, or None if the masks agree on colours and so store the classes.

    Editors and PNG optimisers order a palette anew for each file. Where it holds only greys, they
    are the classes. Of other colours, only the user knows which class each is.
    """
    indexed = [mask for mask in masks if mask.palette]
    shown = {mask.color(value) for mask in indexed for value in mask.values}
    are_shades = all(color == (color & 255) * _GREY for color in shown) and all(
        len({mask.color(value) for value in mask.values}) == len(mask.values) for mask in indexed
    )
    # Nobody chooses greys that look black to tell classes apart: they were the numbers once.
    dark = {color // _GREY for color in shown} - {0, WHITE}
    conflict = next(_conflicts(masks), None)
    if are_shades and (conflict or (dark and max(dark) < _LOOKS_BLACK)):
        every = {mask.color(value) for mask in masks for value in mask.values}
        return {_hex(color): color // _GREY for color in sorted(every)}
    if conflict:
        raise DataError(
            f"{conflict}. If colours mark the classes, give data.prepare each one's index, as in "
            f"{_example(shown)}. If the stored numbers do, give it `colors: false`"
        )
    return None


def white_is_a_class(masks: Sequence[MaskInfo]) -> bool:
    """Whether black and white masks are among `masks`, rather than ones with unlabelled parts."""
    black_and_white = [mask for mask in masks if mask.values == {0, WHITE}]
    numbered = [mask for mask in masks if mask.values - {0, WHITE}]
    if not numbered:
        return {value for mask in masks for value in mask.values} == {0, WHITE}
    # Where 255 marks unlabelled pixels, it is found beside the classes, in files stored alike.
    modes = {mask.mode for mask in numbered if WHITE in mask.values}
    doubtful = [mask for mask in black_and_white if mask.mode not in modes]
    if not doubtful:
        return False
    classes = {value for mask in numbered for value in mask.values} - {0}
    stored_alike = {mask.mode for mask in doubtful} <= {mask.mode for mask in numbered}
    if classes == {1} and not stored_alike:
        return True
    if classes != {1} and stored_alike:
        return False
    raise DataError(
        f"{doubtful[0].path} is black and white, but {numbered[0].path} holds the class indices "
        f"{sorted(numbered[0].values)}, so white may be a class or unlabelled. If it is a class, "
        "give data.prepare each colour's index, as in "
        "`colors: {black: 0, white: 1, '#010101': 1}`. If it is unlabelled, give it `colors: false`"
    )


def _conflicts(masks: Sequence[MaskInfo]) -> Iterator[str]:
    """Two masks that store one colour as different numbers, or show one number differently."""
    with_value: dict[int, MaskInfo] = {}
    with_color: dict[int, tuple[int, MaskInfo]] = {}
    for mask in sorted(masks, key=lambda mask: not mask.palette):
        for value in sorted(mask.values):
            color = mask.color(value)
            stored, other = with_color.setdefault(color, (value, mask))
            # One palette may give several classes the same colour.
            if stored != value and other.color(value) != color:
                here = f"but as {value} in {mask.path}"
                yield f"{_hex(color)} is stored as {stored} in {other.path}, {here}"
            if mask.palette and (other := with_value.setdefault(value, mask)).color(value) != color:
                here = f"but as {_hex(color)} in {mask.path}"
                yield f"{value} is shown as {_hex(other.color(value))} in {other.path}, {here}"


def _as_stored(path: Path, mask: Image.Image) -> NDArray[np.uint8]:
    values = np.asarray(mask.convert("L") if mask.mode in ("1", "LA") else mask)
    if values.ndim == 3:
        if mask.mode != "PA" and (values[..., 1:3] != values[..., :1]).any():
            raise DataError(
                f"{path} is in colour; save masks as grey or palette images of class indices, or "
                f"give data.prepare each colour's index, as in {_example(np.unique(_packed(mask)))}"
            )
        values = values[..., 0]
    indices = values.astype(np.uint8)
    if (indices != values).any():
        raise DataError(f"{path} has values that are not class indices from 0 to {UNLABELLED}")
    return indices


def _by_color(path: Path, mask: Image.Image, colors: Colors) -> NDArray[np.uint8]:
    known, indices = np.array(sorted((int(name[1:], 16), colors[name]) for name in colors)).T
    pixels = _packed(mask)
    places = np.searchsorted(known, pixels).clip(max=len(known) - 1)
    if (unknown := pixels[known[places] != pixels]).size:
        raise DataError(
            f"{path} has the colour {_hex(unknown[0])}, which is no class; correct the mask, "
            "or add the colour to data.prepare's `colors`"
        )
    return np.asarray(indices.astype(np.uint8)[places])


def _packed(mask: Image.Image) -> Any:
    """Each pixel as 0xrrggbb."""
    return np.asarray(mask.convert("RGBA")).view(">u4")[..., 0] >> 8


def _hex(color: int) -> str:
    return f"#{color:06x}"


def _example(colors: Iterable[int]) -> str:
    indices = {_hex(color): index for index, color in enumerate(sorted(colors)[:_COLORS_SHOWN])}
    return f"`colors: {indices}`"
