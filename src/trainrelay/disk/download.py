"""Files fetched from a URL."""

import logging
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import unquote, urlsplit

from filelock import FileLock

from trainrelay.errors import DataError
from trainrelay.secrets import public_url, without_credentials

if TYPE_CHECKING:
    import httpx

log = logging.getLogger(__name__)

# With no-cache, a proxy asks the server whether its own copy is still current.
_HEADERS = {"Accept-Encoding": "identity", "Cache-Control": "no-cache"}


class DownloadError(DataError):
    """The server did not deliver the file."""


@contextmanager
def http_get(url: str, etag: str | None = None) -> Iterator["httpx.Response"]:
    """The response, whose body is still to be read. It is 304 if the file still has `etag`."""
    import httpx  # Every training process imports this module, and few download anything.

    # httpx logs each address whole, and a signed one has its secret in the query.
    logging.getLogger("httpx").setLevel(logging.WARNING)
    problem = f"cannot download {public_url(url)}"
    try:
        parts = urlsplit(url)
        user = parts.username
        with httpx.stream(
            "GET",
            parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl(),
            auth=(unquote(user), unquote(parts.password or "")) if user else None,
            headers=_HEADERS | ({"If-None-Match": etag} if etag else {}),
            follow_redirects=True,
            timeout=60,
            verify=ssl.create_default_context(),  # the system's certificates, a company's too
        ) as response:
            if response.status_code not in ((200, 304) if etag else (200,)):
                status = f"{response.status_code} {response.reason_phrase}"
                raise DownloadError(f"{problem}: the server answered {status}")
            yield response
    except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
        cause = without_credentials(str(error) or type(error).__name__)
        raise DownloadError(f"{problem}: {cause}") from None


def download(url: str, path: Path) -> Path:
    """Fetch `url` to `path` unless it is there. The file appears whole or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_name(f".{path.name}.lock")):
        if path.exists():
            return path
        shown, partial = public_url(url), path.with_name(f".{path.name}.partial")
        log.info("downloading %s", shown)
        try:
            with http_get(url) as response, partial.open("wb") as file:
                file.writelines(response.iter_raw())
            return partial.replace(path)
        except OSError as error:
            raise DataError(f"cannot download {shown} to {path.parent}: {error}") from None
        finally:
            partial.unlink(missing_ok=True)
