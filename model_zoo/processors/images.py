"""Processors that take an image's bytes: a classifier, a segmenter and a detector.

A version holds a copy of this file, so it imports neither torch nor trainrelay. The zoo's data sets
read and resize their images with its functions, so that training and serving cannot drift apart.
"""

import io
import math
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile, ImageOps, UnidentifiedImageError

Rows = Sequence[Mapping[str, Any]]
Outputs = Mapping[str, NDArray[Any]]
Size = tuple[int, int]
"""Width and height."""

MAX_PIXELS = 125_000_000
# Pillow warns from 89 million pixels, which a phone's photo may have. The limit here replaces that.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


class _ImageProcessor:
    fields: ClassVar = {"image": "bytes"}

    def __init__(self, classes: Sequence[str], size: int) -> None:
        self.classes, self.size = list(classes), size


class ImageClassifier(_ImageProcessor):
    """Gives the `label`, its probability as `score`, and both for the `top` few classes."""

    def __init__(self, classes: Sequence[str], size: int, top: int = 5) -> None:
        super().__init__(classes, size)
        if top < 1:
            raise ValueError(f"top must be 1 or more, not {top}")
        self.top = top

    def preprocess(self, rows: Rows) -> NDArray[np.float32]:
        return to_pixels(center_square(decode(row["image"]), self.size) for row in rows)

    def postprocess(self, outputs: Outputs, rows: Rows) -> list[dict[str, Any]]:
        logits = next(iter(outputs.values())).astype(np.float64)
        shares = np.exp(logits - logits.max(1, keepdims=True))
        shares /= shares.sum(1, keepdims=True)
        ranks = np.argsort(-logits, axis=1, kind="stable")[:, : self.top].tolist()
        tops = [
            [{"label": self.classes[index], "score": float(own[index])} for index in best]
            for own, best in zip(shares, ranks, strict=True)
        ]
        return [{**top[0], "top": top} for top in tops]


class ImageSegmenter(_ImageProcessor):
    """Gives a `mask` of the image's own size, whose values are indices into `classes`."""

    def preprocess(self, rows: Rows) -> NDArray[np.float32]:
        return to_pixels(resize(decode(row["image"]), (self.size, self.size)) for row in rows)

    def postprocess(self, outputs: Outputs, rows: Rows) -> list[dict[str, Any]]:
        predictions = []
        for logits, row in zip(next(iter(outputs.values())), rows, strict=True):
            width, height = size = decode(row["image"]).size
            mask = _run_lengths(_best_classes(logits, size))
            predictions.append(
                {"width": width, "height": height, "classes": self.classes, "mask": mask}
            )
        return predictions


class Detector(_ImageProcessor):
    """Gives `detections`, each with a `label`, a `score`, a `box` and perhaps a `mask`.

    The model takes one image at a time, with no batch axis.
    """

    def preprocess(self, rows: Rows) -> NDArray[np.float32]:
        (row,) = rows
        image = decode(row["image"])
        pixels: NDArray[np.float32] = to_pixels([resize(image, scaled(image.size, self.size))])[0]
        return pixels

    def postprocess(self, outputs: Outputs, rows: Rows) -> list[dict[str, Any]]:
        (row,) = rows
        width, height = size = decode(row["image"]).size
        seen = scaled(size, self.size)
        boxes = outputs["boxes"].astype(np.float64) * np.tile(np.divide(size, seen), 2)
        # Rounded twice, so that a box at 3.125 ends up alike by whatever steps it was scaled.
        boxes = boxes.clip(0, size * 2).round(9).round(2)
        found = zip(outputs["labels"], outputs["scores"].tolist(), boxes.tolist(), strict=True)
        detections: list[dict[str, Any]] = [
            {"label": self.classes[label], "score": score, "box": box}
            for label, score, box in found
        ]
        for each, (mask,) in zip(detections, outputs.get("masks", ()), strict=False):
            # The zoo's masks cover their box. Those of torchvision's own models cover the input.
            box = (0, 0, *size) if mask.shape == seen[::-1] else each["box"]
            each["mask"] = _run_lengths(_paste(mask, box, size))
        return [{"width": width, "height": height, "detections": detections}]


def decode(content: bytes) -> Image.Image:
    """The image that a client sent, or a ValueError that says what is wrong with it."""
    too_large = f"it has more than the limit of {MAX_PIXELS:,} pixels"
    try:
        with Image.open(io.BytesIO(content)) as image:
            if image.width * image.height > MAX_PIXELS:
                raise ValueError(too_large)
            check_not_truncated(image)
            return to_rgb(image)
    except UnidentifiedImageError:
        problem = "it is damaged, or not an image that Pillow reads"
    except Image.DecompressionBombError:
        problem = too_large
    except Exception as error:  # Pillow's decoders raise all kinds of errors on damaged files.
        problem = str(error) or type(error).__name__
    raise ValueError(f"the field image cannot be read: {problem}")


def check_not_truncated(image: ImageFile.ImageFile) -> None:
    """An unfinished download may end in zeros, which decode as JPEG with no error."""
    if image.format in ("JPEG", "MPO") and image.fp:
        header = image.fp.tell()  # It may hold a thumbnail, which has an end of its own.
        content = image.fp.read()
        image.fp.seek(header)
        if content.endswith(bytes(16)) and b"\xff\xd9" not in content:
            raise ValueError("it ends in zeros, as a half-copied file does")


def to_rgb(image: Image.Image, upright: bool = True) -> Image.Image:
    """Decode an opened image as a viewer shows it. It is turned in place, which spares a copy."""
    if image.format == "EPS":  # Pillow would hand it to Ghostscript, which runs it.
        raise ValueError("it is a PostScript program")
    image.load()
    if upright:
        ImageOps.exif_transpose(image, in_place=True)
    if image.mode in ("I", "F"):
        raise ValueError("32-bit pixels have no fixed range, so it needs 8 or 16 bits")
    if image.mode.startswith("I;16"):  # convert() would clip these at 255
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        layer = image if image.mode == "RGBA" else image.convert("RGBA")
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), layer)
    return image.convert("RGB")


def center_square(image: Image.Image, side: int) -> Image.Image:
    return ImageOps.fit(image, (side, side), Image.Resampling.BICUBIC)


def resize(
    image: Image.Image, size: Size, box: tuple[float, float, float, float] | None = None
) -> Image.Image:
    return image.resize(size, Image.Resampling.BICUBIC, box)


def scaled(size: Size, longer_side: int) -> Size:
    scale = longer_side / max(size)
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


def to_pixels(images: Iterable[Image.Image]) -> NDArray[np.float32]:
    """(images, 3, height, width), from 0 to 1."""
    stacked = np.stack([np.asarray(image) for image in images]).transpose(0, 3, 1, 2)
    pixels = stacked.astype(np.float32, order="C")
    pixels /= 255
    return pixels


def _best_classes(logits: NDArray[Any], size: Size) -> NDArray[Any]:
    """Stretches the logits of one class at a time, since all of them might not fit in memory."""
    winners = np.unique(logits.argmax(0)).tolist()
    best = np.full(size[::-1], -np.inf, np.float32)
    classes = np.full(size[::-1], winners[0], np.min_scalar_type(len(logits)))
    for index in winners:
        plane = Image.fromarray(logits[index].astype(np.float32))
        stretched = np.asarray(plane.resize(size, Image.Resampling.BILINEAR))
        classes[stretched > best] = index
        np.maximum(best, stretched, out=best)
    return classes


def _paste(mask: NDArray[Any], box: Sequence[float], size: Size) -> NDArray[np.uint8]:
    """The image's pixels at whose centres `mask`, stretched over `box`, is above a half."""

    def sampling(start: float, end: float, cells: int) -> tuple[slice, NDArray[np.float32]]:
        first, last = math.floor(start), math.ceil(end)
        places = (np.arange(first, last) + 0.5 - start) / (end - start) * cells - 0.5
        weights = 1 - np.abs(places[:, None] - np.arange(cells))
        return slice(first, last), weights.clip(min=0).astype(np.float32)

    left, top, right, bottom = box
    pixels = np.zeros(size[::-1], np.uint8)
    if right > left and bottom > top:
        rows, down = sampling(top, bottom, mask.shape[0])
        columns, across = sampling(left, right, mask.shape[1])
        pixels[rows, columns] = down @ mask @ across.T > 0.5
    return pixels


def _run_lengths(pixels: NDArray[Any]) -> dict[str, list[int]]:
    """Row after row, so that `np.repeat(values, counts).reshape(height, width)` restores it."""
    flat = pixels.ravel()
    starts = np.append(0, np.flatnonzero(flat[1:] != flat[:-1]) + 1)
    return {"values": flat[starts].tolist(), "counts": np.diff(starts, append=flat.size).tolist()}
