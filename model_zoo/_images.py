"""Image files, read as a viewer shows them."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from trainrelay.errors import DataError
from trainrelay.extras import require
from trainrelay.model_zoo._files import walk

if TYPE_CHECKING:
    import PIL
    from PIL import Image, ImageOps
else:
    PIL = require("PIL", "vision")
    Image = require("PIL.Image", "vision")
    ImageOps = require("PIL.ImageOps", "vision")

Box = tuple[float, float, float, float]

# Some of these need a Pillow plug-in. They are listed so that such a file is refused, not skipped.
_SUFFIXES = {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp"}
_SUFFIXES |= {".avif", ".jp2", ".pbm", ".pgm", ".ppm", ".pnm", ".heic", ".heif", ".jxl"}

# What every image data set here does before it resizes. The models normalise for themselves.
PIXELS = {"exif_transpose": True, "color": "RGB", "background": "white", "divide_by": 255}


def image_files(folder: Path) -> list[Path]:
    """The images under `folder`. Their headers are read, so that a bad one stops a run early."""
    paths = [path for path in walk(folder) if path.suffix.lower() in _SUFFIXES]
    for path in paths:
        with opened(path):
            pass
    return paths


@contextmanager
def opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as image:
            yield image
    except FileNotFoundError:
        raise DataError(f"the image {path} is missing; put it back, or start a new run") from None
    except PIL.UnidentifiedImageError:
        raise DataError(
            f"{path} is damaged, or not an image that Pillow reads; save it as PNG or JPEG"
        ) from None
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise DataError(f"cannot read the image {path}: {error}") from None


def read_image(path: Path, upright: bool = True) -> Image.Image:
    with opened(path) as stored:
        image = ImageOps.exif_transpose(stored) if upright else stored
        if image.mode in ("I", "F"):
            raise ValueError("32-bit pixels have no fixed range; save it with 8 or 16 bits")
        if image.mode.startswith("I;16"):  # convert() would clip these at 255
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        return image.convert("RGB")


def to_tensor(image: Image.Image) -> Tensor:
    return torch.from_numpy(np.array(image)).permute(2, 0, 1).contiguous() / 255


def random_box(width: int, height: int, least_area: float = 0.5) -> Box:
    """A part of a `width` by `height` picture, of nearly its shape."""
    area, stretch, across, down = torch.rand(4).tolist()
    side = math.sqrt(least_area + (1 - least_area) * area)
    stretch = (4 / 3) ** (stretch - 0.5)
    wide, high = width * min(1, side * stretch), height * min(1, side / stretch)
    left, top = (width - wide) * across, (height - high) * down
    return left, top, min(width, left + wide), min(height, top + high)


def coin() -> bool:
    return bool(torch.rand(()) < 0.5)
