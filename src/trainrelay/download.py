"""Files fetched from a URL."""

import base64
import hashlib
import http.client
import logging
import shutil
import urllib.parse
import urllib.request
from pathlib import Path
from typing import Any

from filelock import FileLock

from trainrelay.errors import DataError
from trainrelay.secrets import public_url, without_credentials

log = logging.getLogger(__name__)


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _open(url: str) -> Any:
    """urllib would take a user and password for part of the host's name."""
    request, parts = urllib.request.Request(without_credentials(url)), urllib.parse.urlsplit(url)
    if parts.username:
        login = urllib.parse.unquote_to_bytes(f"{parts.username}:{parts.password or ''}")
        request.add_unredirected_header(
            "Authorization", f"Basic {base64.b64encode(login).decode()}"
        )
    return urllib.request.urlopen(request, timeout=60)


def download(url: str, path: Path, sha256: str | None = None) -> Path:
    """Fetch `url` to `path` unless it is there. The file appears whole or not at all."""
    shown = public_url(url)
    if urllib.parse.urlsplit(url).scheme not in ("http", "https"):
        raise DataError(f"cannot download {shown}: it is not an http or https address")
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_name(f".{path.name}.lock")):
        if path.exists() and (sha256 is None or file_sha256(path) == sha256.lower()):
            return path
        log.info("downloading %s", shown)
        partial = path.with_name(f".{path.name}.partial")
        try:
            with _open(url) as response, partial.open("wb") as file:
                shutil.copyfileobj(response, file)
                if response.length:  # urllib takes a connection that closed early for the end
                    raise OSError(f"the connection closed {response.length} bytes early")
            if sha256 is not None and (found := file_sha256(partial)) != sha256.lower():
                raise DataError(f"{shown} has sha256 {found}, but {sha256} was expected")
            return partial.replace(path)
        except (OSError, http.client.HTTPException) as error:
            raise DataError(f"cannot download {shown} to {path.parent}: {error}") from None
        finally:
            partial.unlink(missing_ok=True)
