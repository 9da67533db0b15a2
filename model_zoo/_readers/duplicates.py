"""Which image files are copies of one picture, so that no picture both trains and validates."""

import itertools
import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from trainrelay.extras import require
from trainrelay.model_zoo._readers import image_io, splits
from trainrelay.model_zoo._readers.pillow import ExifTags, Image
from trainrelay.model_zoo.processors.images import check_not_truncated, to_rgb

fft = require("scipy.fft", "vision")
hierarchy = require("scipy.cluster.hierarchy", "vision")
spatial = require("scipy.spatial", "vision")

_LOSSY = {"JPEG", "MPO", "WEBP", "AVIF", "HEIF", "JPEG2000", "JXL", "GIF"}
_AUGMENTED = re.compile(r"(.+_(?:jpe?g|png|bmp|webp))\.rf\.[0-9a-f]{32}", re.IGNORECASE)
"""Roboflow exports several augmented versions of a photo, named alike up to their hashes."""
_COMPARE_PIXELS = 128
_MAX_DISTANCE = 12.0
"""How far apart the descriptors of two copies may be, in levels of 255 over all their numbers."""
_MAX_ARTEFACT = 24
"""The most that compression changes a spot by, in levels of 255, at half the size or less."""
_MAX_COLOR_SHIFT = 3
"""The most that compression changes a picture's mean red, green or blue by."""
_MAX_COPIES = 8
"""More pictures than this that are alike come from one camera or template, and are no copies."""


class ImageInfo(NamedTuple):
    path: Path
    stored_size: tuple[int, int]
    orientation: int
    """EXIF's: 1 for none, and from 5 on it swaps the sides."""
    is_lossy: bool
    is_blank: bool
    digest: bytes
    descriptor: bytes
    """The brightness on a 4x4 grid and the mean colour, which compression hardly changes."""

    @property
    def size(self) -> tuple[int, int]:
        width, height = self.stored_size
        return (height, width) if self.orientation >= 5 else (width, height)


ImageInfos = Mapping[str, ImageInfo]  # by file name


def inspect_images(root: Path, files: Sequence[str]) -> dict[str, ImageInfo]:
    """Decodes each file, so that one that is cut short or damaged stops a run before it trains."""
    found = image_io.decode_each([root / file for file in files], _inspect)
    return dict(zip(files, found, strict=True))


def split(
    source: Path, infos: ImageInfos, listings: Sequence[Collection[str]], fraction: float
) -> tuple[list[str], list[str]]:
    """The files that train and those that validate. Two `listings` are a ready-made split."""
    train, val, originals = [*listings[0]], [*listings[-1]], _originals(infos)
    if not listings[1:]:
        # A copy goes where its original goes.
        held = {file for file in train if splits.held_out(splits.stem(originals[file]), fraction)}
        splits.check_split(source, len(train), len(held), fraction)
        val = [file for file in train if file in held]
        return [file for file in train if file not in held], val
    trained = {originals[file]: file for file in train}
    if shared := [file for file in val if originals[file] in trained]:
        example = f"{shared[0]}, which is {trained[originals[shared[0]]]}"
        splits.warn_of_overlap(source, len(shared), example)
    return train, val


def _inspect(path: Path) -> ImageInfo:
    with image_io.open_image(path) as stored:
        size, is_lossy = stored.size, stored.format in _LOSSY
        check_not_truncated(stored)
        # A JPEG is still read to its end, but into as little as a 64th of the pixels.
        stored.draft(None, (_COMPARE_PIXELS, _COMPARE_PIXELS))
        stored.load()
        orientation = stored.getexif().get(ExifTags.Base.Orientation)
        orientation = int(orientation or 1) if orientation in range(9) else 1
        image = to_rgb(stored)
        digest = xxhash.xxh3_128(repr((sorted(size), image.size)).encode())
        for top in range(0, image.height, 256):
            digest.update(image.crop((0, top, image.width, min(top + 256, image.height))).tobytes())
        small = np.asarray(image.resize((32, 32), Image.Resampling.BILINEAR), np.float32)
    is_blank = bool((small == small[0, 0]).all()) and image.getcolors(1) is not None
    descriptor = _descriptor(small)
    return ImageInfo(path, size, orientation, is_lossy, is_blank, digest.digest(), descriptor)


def _descriptor(small: NDArray[np.float32]) -> bytes:
    """Compression shifts colour and the overall brightness most, so those count for least."""
    cells = small.reshape(4, 8, 4, 8, 3).mean((1, 3))
    light = (cells * (0.299, 0.587, 0.114)).sum(-1)
    colour = cells.mean((0, 1))
    # The transform keeps distances, and gives a search tree axes that vary independently.
    pattern = fft.dctn(light, norm="ortho").flat[1:]
    return np.array([*pattern, *colour / 4], np.float32).tobytes()


def _originals(infos: ImageInfos) -> dict[str, str]:
    """For each file, the first of the files that show its picture."""
    originals = {file: file for file in infos}
    for group in _connected(pair for same in _copies(infos) for pair in itertools.pairwise(same)):
        originals |= dict.fromkeys(group, _oldest(group, infos))
    return originals


def _copies(infos: ImageInfos) -> Iterator[Collection[str]]:
    """Groups of files that each show one picture. They may overlap."""
    equal = _grouped(infos, lambda file: infos[file].digest)
    # The empty tiles of a map or a scan are all equal, so that alone makes no copies of them.
    blank = [same for same in equal if same[1:] and infos[same[0]].is_blank]
    drawn = [same for same in equal if not infos[same[0]].is_blank]
    yield from drawn
    alike = set(_look_alike([same[0] for same in drawn], infos))
    saved_again = _connected((a, b) for a, b in alike if _is_saved_again(infos[a], infos[b]))
    # If much of a class looks alike, that is how the class looks, and no sign of copies.
    top = {file: file[: file.find("/") + 1] for file in infos}
    in_folder = Counter(top.values())
    for group in (*blank, *saved_again):
        if len(group) <= min(_MAX_COPIES, max(in_folder[top[file]] for file in group) / 4):
            yield group
    yield from (group for group in _connected(_named_alike(infos)) if len(group) <= _MAX_COPIES)
    photos = {file: name[1] for file in infos if (name := _AUGMENTED.fullmatch(splits.stem(file)))}
    yield from _grouped(photos, photos.get)


def _named_alike(infos: ImageInfos) -> Iterator[tuple[str, str]]:
    """The pairs in one folder that look roughly alike, where one is named after the other."""
    places = {(info.path.parent, _words(file)): file for file, info in infos.items()}
    for file, info in infos.items():
        for name in _original_names(file):
            if (other := places.get((info.path.parent, name))) is not None:
                both = (np.frombuffer(each.descriptor, np.float32) for each in (info, infos[other]))
                if math.dist(*both) < _MAX_DISTANCE:
                    yield file, other


def _connected(pairs: Iterable[tuple[str, str]]) -> list[set[str]]:
    """The groups that `pairs` link."""
    links = [*pairs]
    groups = hierarchy.DisjointSet(itertools.chain.from_iterable(links))
    for one, other in links:
        groups.merge(one, other)
    return list(groups.subsets())


def _grouped(files: Iterable[str], key: Callable[[str], Hashable]) -> list[list[str]]:
    groups = defaultdict(list)
    for file in files:
        groups[key(file)].append(file)
    return list(groups.values())


def _oldest(files: set[str], infos: ImageInfos) -> str:
    """The file that was there before the others, so that a copy never moves it to another side.

    Names come before times, which may be lost when a folder is copied.
    """
    names = {*map(_words, files)}

    def age(file: str) -> tuple[bool, int, int, str]:
        status = infos[file].path.stat()
        is_named_after_one = bool(names & _original_names(file))
        return is_named_after_one, status.st_mtime_ns, status.st_ctime_ns, file

    return min(files, key=age)


def _words(file: str) -> tuple[str, ...]:
    return tuple(re.findall(r"[^\W_]+", splits.stem(file)))


def _original_names(file: str) -> set[tuple[str, ...]]:
    """The names that `file` may be a copy of: "x (1)", "x - Kopie" and "Copy of x" come of "x"."""
    words = _words(file)
    starts = {words[:at] for at in range(1, len(words))}
    return starts | {words[2:]} if words[:2] == ("Copy", "of") else starts


def _look_alike(files: list[str], infos: ImageInfos) -> Iterator[tuple[str, str]]:
    """The pairs whose descriptors are near, and far nearer than those of other images."""
    if not files:
        return
    joined = np.frombuffer(b"".join(infos[file].descriptor for file in files), np.float32)
    descriptors = joined.reshape(len(files), -1).astype(float)
    # A tree is slow among equal points, and so many equal images would not count as copies.
    _, kinds, counts = np.unique(descriptors, axis=0, return_inverse=True, return_counts=True)
    kept = np.flatnonzero(counts[kinds.ravel()] <= _MAX_COPIES)
    if not len(kept):
        return
    tree = spatial.KDTree(descriptors[kept])
    # An exact search would take quadratic time. Copies are mostly far nearer than the bound.
    points = tree.data[tree.indices]
    nearest, _ = tree.query(points, k=[2], eps=2, distance_upper_bound=_MAX_DISTANCE)
    for one in tree.indices[np.isfinite(nearest[:, 0])]:
        distances, others = tree.query(
            tree.data[one], k=_MAX_COPIES + 1, eps=1, distance_upper_bound=3 * _MAX_DISTANCE
        )
        for other in others[distances < min(_MAX_DISTANCE, distances[-1] / 3)]:
            if other != one:
                yield files[kept[min(one, other)]], files[kept[max(one, other)]]


def _is_saved_again(one: ImageInfo, other: ImageInfo) -> bool:
    """Whether compression or scaling explains all that differs, in the whole and in every spot."""
    small, large = sorted((one.size, other.size))
    if small == large and not (one.is_lossy or other.is_lossy):
        return False
    if abs(large[1] * small[0] / large[0] - small[1]) > 1 + small[1] / 100:
        return False
    scale = min(0.5, _COMPARE_PIXELS / max(small))
    size = max(1, round(small[0] * scale)), max(1, round(small[1] * scale))
    images = (image_io.read_image(info.path) for info in (one, other))
    first, second = (image.resize(size, Image.Resampling.BILINEAR) for image in images)
    light = np.asarray(first.convert("L"), np.float32)
    difference = np.abs(light - np.asarray(second.convert("L")))
    # JPEG keeps colour at half the resolution, and roughly.
    colours = [np.asarray(image.reduce(8), np.float32) for image in (first, second)]
    typical = np.sqrt(np.mean(difference**2))
    # Compression touches all of a picture. A spot that stands out is a change, such as a digit.
    return bool(
        difference.max() <= min(_MAX_ARTEFACT, 3 + 12 * typical)
        and typical < light.std() / 4
        and np.abs(colours[0] - colours[1]).max() <= _MAX_ARTEFACT
        and np.abs((colours[0] - colours[1]).mean((0, 1))).max() <= _MAX_COLOR_SHIFT
    )
