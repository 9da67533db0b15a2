"""Image files, read as a viewer shows them, and what the data sets of images share."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils.data import Dataset

from trainrelay.disk.listing import walk
from trainrelay.errors import DataError
from trainrelay.model_zoo._readers.files import reading
from trainrelay.model_zoo._readers.pillow import Image, ImageFile, UnidentifiedImageError
from trainrelay.model_zoo._readers.splits import digest
from trainrelay.model_zoo.processors.images import MAX_PIXELS, to_pixels, to_rgb

Box = tuple[float, float, float, float]
_T = TypeVar("_T")

_PIXELS_AT_ONCE = 100_000_000

# Some of these need a Pillow plug-in. They are listed so that such a file is refused, not skipped.
_SUFFIXES = {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp"}
_SUFFIXES |= {".avif", ".jp2", ".pbm", ".pgm", ".ppm", ".pnm", ".heic", ".heif", ".jxl"}


class ImageDataset(Dataset[_T]):
    """`preprocessing` goes into an export's metadata. Normalising is left to the model."""

    def __init__(
        self, samples: Sequence[Any], classes: Sequence[str], resize: str, size: int | list[int]
    ) -> None:
        self._samples = samples
        self.classes = list(classes)
        self.size = size if isinstance(size, int) else size[0]
        pixels = {"exif_transpose": True, "color": "RGB", "background": "white", "divide_by": 255}
        self.preprocessing = pixels | {"resize": resize, "size": size, "interpolation": "bicubic"}

    def __len__(self) -> int:
        return len(self._samples)

    def fingerprint(self) -> str:
        """Of names and labels. What the files hold is in the `digest` that `prepare` gives."""
        return digest([self._samples, self.classes])


def raw_row(path: Path) -> dict[str, bytes]:
    with reading(path):
        return {"image": path.read_bytes()}


def image_files(folder: Path) -> list[Path]:
    return [path for path in walk(folder) if path.suffix.lower() in _SUFFIXES]


def decode_each(paths: Sequence[Path], decode: Callable[[Path], _T]) -> list[_T]:
    """Calls `decode` on several threads, once every header has been found within the limit."""
    largest = max(map(_checked_pixels, paths), default=1)
    threads = max(1, min(os.cpu_count() or 1, 8, _PIXELS_AT_ONCE // largest))
    with ThreadPoolExecutor(threads) as pool:
        # A few at a time, since `map` would make a future for every file at once.
        batches = (paths[at : at + 256] for at in range(0, len(paths), 256))
        return [found for batch in batches for found in pool.map(decode, batch)]


def _checked_pixels(path: Path) -> int:
    with open_image(path) as image:
        if image.width * image.height > MAX_PIXELS:
            raise _too_large(path, f"{image.width}x{image.height}")
        return image.width * image.height


def _too_large(path: Path, pixels: str) -> DataError:
    return DataError(
        f"the image {path} is too large: it has {pixels} pixels, and the limit is {MAX_PIXELS:,}; "
        "scale it down, or cut it into tiles"
    )


@contextmanager
def open_image(path: Path) -> Iterator[ImageFile.ImageFile]:
    try:
        with Image.open(path) as image:
            yield image
    except Image.DecompressionBombError:
        raise _too_large(path, f"over {2 * (Image.MAX_IMAGE_PIXELS or 0):,}") from None
    except FileNotFoundError:
        raise DataError(f"the image {path} is missing; put it back, or start a new run") from None
    except UnidentifiedImageError:
        raise DataError(
            f"{path} is damaged, or not an image that Pillow reads; save it as PNG or JPEG"
        ) from None
    except MemoryError:
        raise DataError(f"{path} does not fit in this machine's memory; scale it down") from None
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        raise DataError(f"cannot read the image {path}: {error}; replace or remove it") from None


def read_image(path: Path, upright: bool = True) -> Image.Image:
    with open_image(path) as stored:
        return to_rgb(stored, upright)


def to_tensor(image: Image.Image) -> Tensor:
    return torch.from_numpy(to_pixels([image])[0])


def random_box(width: int, height: int) -> Box:
    """At least half of a `width` by `height` picture, of nearly its shape."""
    area, stretch, across, down = torch.rand(4).tolist()
    side = math.sqrt(0.5 + 0.5 * area)
    stretch = (4 / 3) ** (stretch - 0.5)
    wide, high = width * min(1, side * stretch), height * min(1, side / stretch)
    left, top = (width - wide) * across, (height - high) * down
    return left, top, min(width, left + wide), min(height, top + high)


def random_flip() -> bool:
    return bool(torch.rand(()) < 0.5)
