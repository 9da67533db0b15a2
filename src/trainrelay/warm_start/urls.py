"""Weights at an http address. The cache keeps each content under its digest.

An address may get new content at any time. So a run that has not pinned a digest yet always asks
the server, and one that has never does while the cache has that content.
"""

import hashlib
import json
import logging
import posixpath
import shutil
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, unquote, urlsplit

from trainrelay.disk import cache, dirs
from trainrelay.disk.download import Unavailable, requested
from trainrelay.disk.scratch import scratch_folder
from trainrelay.errors import DataError
from trainrelay.process import child
from trainrelay.secrets import public_url
from trainrelay.store.local_files import write_durably
from trainrelay.warm_start import files, formats

log = logging.getLogger(__name__)

_CHUNKS_BETWEEN_CHECKS = 100

Validator = list[str]
"""What tells that a file is unchanged: its strong ETag, and a digest of where redirects ended."""


class _Seen(NamedTuple):
    """An intact copy of what the address gave last, and the validator of each file."""

    path: Path
    sha256: str
    validators: dict[str, Validator | None]


def locate(url: str, expected: str | None) -> tuple[Path, str]:
    """The file and its digest. Content that is not the `expected` one is not kept."""
    try:
        if expected and (path := _cached(url, expected)):
            return path, expected
        seen = None if expected else _last_seen(url)
        try:
            return _download(url, expected, seen)
        except Unavailable as error:
            if seen is None:
                raise
            raise Unavailable(
                f"{error}\nIts content may have changed since it was last downloaded. To start "
                f"from that copy, name it in the recipe:\nwarm_start:\n  sha256: {seen.sha256}"
            ) from None
    except OSError as error:
        problem = f"cannot download {public_url(url)} to {dirs.cache()}: {error.strerror}"
        raise DataError(f"{problem}; make room there, or set XDG_CACHE_HOME") from None


def _cached(url: str, sha256: str) -> Path | None:
    # Release 0.1.0 filed downloads under their address, and its unfinished runs may need them.
    for entry, inner in ((sha256, ""), (_key(url), "first"), (_key(url), sha256)):
        if (cache.folder("weights") / entry / inner / _name(url)).is_file():
            path = cache.use("weights", entry) / inner / _name(url)
            with suppress(DataError, FileNotFoundError):  # it is damaged, or was being evicted
                if files.digest(path) == sha256:
                    return path
    return None


def _last_seen(url: str) -> _Seen | None:
    with suppress(ValueError, FileNotFoundError):
        notes = cache.folder("weights").glob(f"*/{_note(url)}")
        note = max(notes, key=lambda each: each.stat().st_mtime_ns)
        if path := _cached(url, sha256 := note.parent.name):
            return _Seen(path, sha256, json.loads(note.read_bytes()))
    return None


def _download(url: str, expected: str | None, seen: _Seen | None) -> tuple[Path, str]:
    parts, name = urlsplit(url), _name(url)
    with scratch_folder("download", dirs.cache()) as folder:
        validators = {name: _receive(url, folder / name, seen)}
        for shard in files.shards(folder / name):
            beside = posixpath.join(posixpath.dirname(parts.path), quote(shard))
            validators[shard] = _receive(parts._replace(path=beside).geturl(), folder / shard, seen)
        found = files.digest(folder / name)
        if expected and found != expected:
            return folder / name, found
        entry = cache.use("weights", found)
        for file in validators:
            (folder / file).replace(entry / file)
    write_durably(entry / _note(url), json.dumps(validators).encode())
    cache.trim()
    return entry / name, found


def _receive(url: str, path: Path, seen: _Seen | None) -> Validator | None:
    known = seen.validators.get(path.name) if seen else None
    with requested(url, known[0] if known else None) as response:
        # Two files that an address redirects to in turn may happen to have one ETag.
        target = _key(str(response.url).partition("?")[0])
        if response.status_code == 200:
            size = int(response.headers.get("Content-Length", 0))
            chunks = response.iter_raw(1 << 16)
            head = next(chunks, b"")
            formats.by_head(public_url(url), path.name, head, size)
            if size > (free := shutil.disk_usage(path.parent).free):
                raise DataError(
                    f"{public_url(url)} has {size / 1e9:.3g} GB, and {dirs.cache()} has room "
                    f"for {free / 1e9:.3g} GB; make room there, or set XDG_CACHE_HOME"
                )
            log.info("downloading %s", public_url(url))
            with path.open("wb") as file:
                for count, chunk in enumerate(child.beating(chain([head], chunks)), 1):
                    file.write(chunk)
                    if count % _CHUNKS_BETWEEN_CHECKS == 0:  # a server need not state a length
                        formats.by_head(public_url(url), path.name, head, file.tell())
            # A weak ETag and Last-Modified can both stay the same when the bytes change.
            etag = response.headers.get("ETag", "W/")
            return [etag, target] if etag.isascii() and not etag.startswith("W/") else None
    assert seen and known
    if known[1] != target:
        return _receive(url, path, None)
    try:
        path.hardlink_to(seen.path.with_name(path.name))
    except OSError:  # the file system has no hard links
        shutil.copyfile(seen.path.with_name(path.name), path)
    return known


def _name(url: str) -> str:
    return Path(unquote(urlsplit(url).path)).name.lstrip(".") or "weights"


def _note(url: str) -> str:
    return f".from-{_key(url)}.json"


def _key(url: str) -> str:
    return hashlib.sha256(url.encode()).hexdigest()
