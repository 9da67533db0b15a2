"""Looks for credentials in the files that are about to ship."""

import re
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO

from trainrelay import secrets

_CHUNK = 1 << 22
_PRIVATE_KEY = re.compile(rb"PRIVATE KEY-----(\s|\\n)+[A-Za-z0-9+/]{32}")


def find_leak(files: Mapping[str, Path], known: Mapping[str, str]) -> str | None:
    """Which file holds a private key or one of `known`, which maps secrets to their variables."""
    wanted = {
        spelling.encode(errors="surrogateescape"): variable
        for secret, variable in known.items()
        for spelling in secrets.spellings(secret)
    }
    overlap = max([128, *map(len, wanted)])
    for name, file in files.items():
        for stream in _streams(file):
            tail = b""
            while chunk := stream.read(_CHUNK):
                window, tail = tail + chunk, chunk[-overlap:]
                if variable := next((v for each, v in wanted.items() if each in window), None):
                    return f"{name} holds the credential in the variable {variable}"
                if _PRIVATE_KEY.search(window):
                    return f"{name} holds a private key"
    return None


def _streams(file: Path) -> Iterator[IO[bytes]]:
    """The file, and what is compressed in it: TorchScript and pt2 files are zip archives."""
    with file.open("rb") as stream:
        yield stream
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(file) as archive:
        for entry in archive.infolist():
            is_encrypted = entry.flag_bits & 1
            if entry.compress_type == zipfile.ZIP_DEFLATED and not is_encrypted:
                with archive.open(entry) as member:
                    yield member
