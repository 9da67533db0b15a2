"""Expands `${NAME}` and `${NAME:-default}` in a recipe."""

import json
import os
import re
from collections.abc import Callable
from typing import Any

from trainrelay.errors import RecipeError
from trainrelay.recipe.reader import KeyPath, dotted

_VARIABLE = re.compile(r"(\$?)\$\{([A-Za-z_]\w*)(?::-([^}]*))?\}")
_LITERAL = re.compile(r"true|false|null|-?(0|[1-9]\d{0,18})(\.\d+)?([eE][-+]?\d+)?")


def expand_variables(data: Any, where: Callable[[KeyPath], str], path: KeyPath = ()) -> Any:
    """`data` with variables read. A value that is one variable may be a number or a boolean."""
    if path == ("notify", "urls"):  # These are read when a message is sent, and may be unset.
        return data
    if isinstance(data, dict):
        return {key: expand_variables(value, where, (*path, key)) for key, value in data.items()}
    if isinstance(data, list):
        return [expand_variables(value, where, (*path, index)) for index, value in enumerate(data)]
    if not isinstance(data, str):
        return data

    def read(match: re.Match[str]) -> str:
        escaped, name, default = match.groups()
        if escaped:
            return match[0][1:]
        if (value := _value(name, default)) is None:
            raise RecipeError(
                f"{where(path)}: {dotted(path)} needs the environment variable {name}; "
                f"set it, or give a default: ${{{name}:-value}}"
            )
        return value

    text = _VARIABLE.sub(read, data)
    if _VARIABLE.fullmatch(data) and _LITERAL.fullmatch(text):
        return json.loads(text)
    # What a variable holds is text, never a placeholder.
    return "$" + text if text != data and re.fullmatch(r"\$+\w[\w.]*", text) else text


def variables_in(written: str) -> dict[str, str]:
    """The text that each variable in `written` stands for."""
    found = _VARIABLE.finditer(written)
    return {each[2]: _value(each[2], each[3]) or "" for each in found if not each[1]}


def _value(name: str, default: str | None) -> str | None:
    return os.environ.get(name) if default is None else os.environ.get(name) or default
