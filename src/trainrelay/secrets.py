"""Keeps credentials out of what is shown and stored."""

import re

_USER = re.compile(r"(?<=://)[^/\s]*@")


def without_credentials(text: str) -> str:
    """`text` without the user and password of any address in it."""
    return _USER.sub("", text)


def public_url(url: str) -> str:
    """`url` without its credentials and its query, where signed addresses keep theirs."""
    return without_credentials(url).partition("?")[0]
