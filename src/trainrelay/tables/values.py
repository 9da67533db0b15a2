"""A row's values as JSON, and as the text of a cell."""

import base64
import json
import math
from typing import Any


def as_json_text(value: Any) -> str:
    """Bytes become base64, and a number that is not finite becomes null."""
    try:
        text = _ENCODER.encode(value)
    except ValueError:
        text = _ENCODER.encode(_finite(value))
    return _encodable(text)


def as_text(value: Any) -> str:
    if isinstance(value, str | bytes):
        return _encodable(_plain(value))
    return as_json_text(value)


def _plain(value: Any) -> str:
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _encodable(text: str) -> str:
    """Half a character, as in a file's name that is not UTF-8, gets the escape that JSON has."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


_ENCODER = json.JSONEncoder(ensure_ascii=False, allow_nan=False, default=_plain)
