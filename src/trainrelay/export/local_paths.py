"""Keeps this machine's paths out of what ships."""

import os
import re
from collections.abc import Sequence
from pathlib import Path, PurePath
from typing import Any

from trainrelay.secrets import without_credentials

# A path may begin the text, or follow a separator, the `:-` of a variable's default, or the `://`
# of a file's address.
_PATH = re.compile(
    r"""(?:^|(?<=[\s'"=(\[,])|(?<=:-)|(?<=:(?://))|(?<=:///))"""
    r"""((?:~\w*(?=/)|/[^/\s'"(){},]+))((?:/[^/\n'"{}]*(?=/))*)(?:/([^/\s'"(){},]*))?"""
)


def without_paths(value: Any, elsewhere_too: bool = False) -> Any:
    """`value` with each absolute path cut down to its last part, and no credentials.

    Text such as "/255" is no path, so a path's first folder must exist here. `elsewhere_too` also
    cuts longer paths that do not, since a recipe may have been written on another machine.
    """

    def cut(match: re.Match[str]) -> str:
        top, middle, last = match.groups("")
        if top[0] == "~" or os.path.exists(top) or (elsewhere_too and (middle or last)):  # noqa: PTH110
            return f".../{last or PurePath(top + middle).name}"
        return match[0]

    def clean(item: Any) -> Any:
        if isinstance(item, dict):
            keys = [clean(key) for key in item]
            distinct = keys if len(set(keys)) == len(item) else item
            return dict(zip(distinct, map(clean, item.values()), strict=True))
        if isinstance(item, list | tuple):
            return [clean(each) for each in item]
        if isinstance(item, str | PurePath):
            return _PATH.sub(cut, without_credentials(str(item)))
        return item

    return clean(value)


def without_own_paths(value: Any, folders: Sequence[Path]) -> Any:
    """The user's JSON data, in which only the path of something inside `folders` is cut down.

    Any other text may be data, such as the token /usr/bin in a vocabulary. Keys are never cut.
    """
    if isinstance(value, dict):
        return {key: without_own_paths(item, folders) for key, item in value.items()}
    if isinstance(value, list):
        return [without_own_paths(item, folders) for item in value]
    is_own = isinstance(value, str) and any(_is_inside(value, each) for each in folders)
    return f".../{PurePath(value).name}" if is_own else value


def _is_inside(text: str, folder: Path) -> bool:
    # Text can begin like a top folder, such as /app, by chance.
    is_top = folder.parent == folder.parent.parent
    return text.startswith(f"{folder}/") and (not is_top or os.path.exists(text))  # noqa: PTH110
