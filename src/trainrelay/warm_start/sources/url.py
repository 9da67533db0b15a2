"""Weights at an http address. The cache keeps each content under its digest.

An address may get new content at any time, so a run that has not pinned a digest always asks the
server. A run that has pinned one asks only if the cache no longer has that content.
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
from trainrelay.disk.download import DownloadError, http_get
from trainrelay.disk.scratch import scratch_folder
from trainrelay.errors import DataError
from trainrelay.process import child
from trainrelay.secrets import public_url
from trainrelay.store.local_files import write_durably
from trainrelay.warm_start.readers import dispatch
from trainrelay.warm_start.readers.base import FileHead

log = logging.getLogger(__name__)

_CHUNKS_BETWEEN_CHECKS = 100

Validator = list[str]
"""What tells that a file is unchanged: its strong ETag, and a digest of where redirects ended."""


class _CachedCopy(NamedTuple):
    """An intact copy of what the address gave last, and the validator of each file."""

    path: Path
    sha256: str
    validators: dict[str, Validator | None]


def locate(url: str, expected: str | None) -> tuple[Path, str]:
    """The file and its digest. Content that is not the `expected` one is not kept."""
    try:
        if expected and (path := _cached(url, expected)):
            return path, expected
        copy = None if expected else _last_copy(url)
        try:
            return _download(url, expected, copy)
        except DownloadError as error:
            if copy is None:
                raise
            raise DownloadError(
                f"{error}\nIts content may have changed since it was last downloaded. To start "
                f"from that copy, name it in the recipe:\nwarm_start:\n  sha256: {copy.sha256}"
            ) from None
    except OSError as error:
        problem = f"cannot download {public_url(url)} to {dirs.cache()}: {error.strerror}"
        raise DataError(f"{problem}; make room there, or set XDG_CACHE_HOME") from None


def _cached(url: str, sha256: str) -> Path | None:
    # Release 0.1.0 filed downloads under their address, and its unfinished runs may need them.
    for entry, inner in ((sha256, ""), (_url_digest(url), "first"), (_url_digest(url), sha256)):
        if (cache.folder("weights") / entry / inner / _file_name(url)).is_file():
            path = cache.use("weights", entry) / inner / _file_name(url)
            with suppress(DataError, FileNotFoundError):  # it is damaged, or was being evicted
                if dispatch.digest(path) == sha256:
                    return path
    return None


def _last_copy(url: str) -> _CachedCopy | None:
    with suppress(ValueError, FileNotFoundError):
        notes = cache.folder("weights").glob(f"*/{_validators_file(url)}")
        note = max(notes, key=lambda each: each.stat().st_mtime_ns)
        if path := _cached(url, sha256 := note.parent.name):
            return _CachedCopy(path, sha256, json.loads(note.read_bytes()))
    return None


def _download(url: str, expected: str | None, copy: _CachedCopy | None) -> tuple[Path, str]:
    parts, name = urlsplit(url), _file_name(url)
    with scratch_folder("download", dirs.cache()) as folder:
        validators = {name: _receive(url, folder / name, copy)}
        for shard in dispatch.reader_for(folder / name).shards(folder / name):
            beside = posixpath.join(posixpath.dirname(parts.path), quote(shard))
            validators[shard] = _receive(parts._replace(path=beside).geturl(), folder / shard, copy)
        found = dispatch.digest(folder / name)
        if expected and found != expected:
            return folder / name, found
        entry = cache.use("weights", found)
        for file in validators:
            (folder / file).replace(entry / file)
    write_durably(entry / _validators_file(url), json.dumps(validators).encode())
    cache.trim()
    return entry / name, found


def _receive(url: str, path: Path, copy: _CachedCopy | None) -> Validator | None:
    known = copy.validators.get(path.name) if copy else None
    with http_get(url, known[0] if known else None) as response:
        # Two files that an address redirects to in turn may happen to have one ETag.
        target = _url_digest(str(response.url).partition("?")[0])
        if response.status_code == 200:
            size = int(response.headers.get("Content-Length", 0))
            chunks = response.iter_raw(1 << 16)
            first = next(chunks, b"")
            head = FileHead(public_url(url), path.suffix, first[: dispatch.HEAD_BYTES], size)
            dispatch.recognize(head)
            if size > (free := shutil.disk_usage(path.parent).free):
                raise DataError(
                    f"{public_url(url)} has {size / 1e9:.3g} GB, and {dirs.cache()} has room "
                    f"for {free / 1e9:.3g} GB; make room there, or set XDG_CACHE_HOME"
                )
            log.info("downloading %s", public_url(url))
            with path.open("wb") as file:
                for count, chunk in enumerate(child.with_heartbeats(chain([first], chunks)), 1):
                    file.write(chunk)
                    if count % _CHUNKS_BETWEEN_CHECKS == 0:  # a server need not state a length
                        dispatch.recognize(head._replace(size=file.tell()))
            # A weak ETag and Last-Modified can both stay the same when the bytes change.
            etag = response.headers.get("ETag", "W/")
            return [etag, target] if etag.isascii() and not etag.startswith("W/") else None
    assert copy and known
    if known[1] != target:
        return _receive(url, path, None)
    try:
        path.hardlink_to(copy.path.with_name(path.name))
    except OSError:  # the file system has no hard links
        shutil.copyfile(copy.path.with_name(path.name), path)
    return known


def _file_name(url: str) -> str:
    return Path(unquote(urlsplit(url).path)).name.lstrip(".") or "weights"


def _validators_file(url: str) -> str:
    return f".from-{_url_digest(url)}.json"


def _url_digest(url: str) -> str:
    return hashlib.sha256(url.encode()).hexdigest()
