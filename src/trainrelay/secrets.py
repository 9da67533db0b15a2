"""Keeps credentials out of what is shown and stored."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from urllib.parse import quote, unquote

_USER = re.compile(r"(?<=://)[^/\s]*@")
_IN_ADDRESS = re.compile(
    r"://[^/\s:]*:([^/\s]+)@|[?&;][\w-]*(?:password|pwd|token|secret|key|sig|signature)=([^&;\s]+)",
    re.IGNORECASE,
)
_SECRET_NAME = re.compile(
    r"PASSW(OR)?D|SECRET|(TOKEN|API_?KEY|ACCESS_KEY|_KEY|_PASS|_AUTH|AUTH_STRING|CREDENTIALS?)$",
    re.IGNORECASE,
)
# Masking a shorter value would garble ordinary words and numbers.
_SHORTEST = 6


def without_credentials(text: str) -> str:
    """`text` without the user and password of any address, and with the environment's masked."""
    text = _USER.sub("", text)
    for secret in _secrets(tuple(os.environ.items())):
        text = text.replace(secret, "***")
    return text


def public_url(url: str) -> str:
    """`url` without its credentials and its query, where signed addresses keep theirs."""
    return without_credentials(url).partition("?")[0]


@contextmanager
def redacting() -> Iterator[None]:
    """Take credentials out of an error's message, before a library records it."""
    try:
        yield
    except Exception as error:
        if (text := without_credentials(str(error))) != str(error):
            error.args = (text,)
        raise


@lru_cache(maxsize=1)
def _secrets(variables: tuple[tuple[str, str], ...]) -> list[str]:
    """The longest first, because one may hold another."""
    found = {value for name, value in variables if _SECRET_NAME.search(name)}
    for _, value in variables:
        if "://" in value:
            found |= {password or key for password, key in _IN_ADDRESS.findall(value)}
    spellings = {
        spelling
        for value in found
        if len(value) >= _SHORTEST
        for spelling in (value, unquote(value), quote(value, safe="", errors="surrogateescape"))
    }
    return sorted(spellings, key=len, reverse=True)
