"""What a recipe's variables hold, as digests, so that a resume can refuse to change it.

A variable that holds a number outside the data's `args` is pinned by recipe/identity.py instead.
"""

import glob
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, TypedDict

from trainrelay import secrets
from trainrelay.recipe.environment import expand_variables, variables_in
from trainrelay.recipe.identity import free_keys, is_data_argument, value_digest
from trainrelay.recipe.load import LoadedRecipe
from trainrelay.recipe.reader import KeyPath, children, dotted

_PORT = re.compile(r"(?i)(.*[\W_])?port")
_FILE_ADDRESS = re.compile(r"^(file|sqlite)://")


class VariablePin(TypedDict):
    kind: Literal["credential", "path", "absent path", "text"]
    digest: str


def pin_variables(loaded: LoadedRecipe) -> dict[str, VariablePin]:
    """Each key names a setting and a variable, as in `model.args.act: ${ACT}`."""
    found = {}
    for stage in loaded.stages:
        prefix = ("stages", stage.index) if len(loaded.stages) > 1 else ()
        for path, written in _texts(stage.written, (), free_keys(loaded)):
            whole = expand_variables(written, loaded.where, path)
            if not isinstance(whole, str) and not is_data_argument(path):
                continue
            for name, text in variables_in(written).items():
                if type(whole) is int and any(map(_PORT.fullmatch, (name, dotted(path)))):
                    continue  # A port says where the data is, and not what it is.
                value = text if isinstance(whole, str) else whole
                key = f"{dotted((*prefix, *path))}: ${{{name}}}"
                found[key] = _pin(name, value, str(path[-1]), str(whole), loaded.folders[0])
    return found


def describe_changes(
    before: Mapping[str, VariablePin], now: Mapping[str, VariablePin], is_unused: bool = False
) -> list[str]:
    """While `is_unused`, nothing has been made from `before`, and a mistyped path may be mended."""
    return [
        f"{key} holds another value than when the run began"
        for key, pin in now.items()
        if key in before
        and not _is_same(before[key], pin)
        and not (is_unused and pin["kind"] == "path")
    ]


def _is_same(before: VariablePin, now: VariablePin) -> bool:
    kinds = {before["kind"], now["kind"]}
    # A folder that the run makes is absent on a machine where it has not run yet.
    has_moved = kinds in ({"path"}, {"path", "absent path"})
    return before["digest"] == now["digest"] or "credential" in kinds or has_moved


def _pin(name: str, value: Any, argument: str, whole: str, folder: Path) -> VariablePin:
    """`value` is that of the variable `name`, and `whole` that of the setting that uses it."""
    text = str(value)
    if _is_credential(name, text, argument, whole):
        return VariablePin(kind="credential", digest="")
    digest = value_digest(_without_login(text) if isinstance(value, str) else value, salt=name)
    if isinstance(value, str) and any(_exists(each, folder) for each in (text, whole)):
        return VariablePin(kind="path", digest=digest)
    is_path = any(each.startswith(("/", "~/", "./", "../")) for each in (text, whole))
    return VariablePin(kind="absent path" if is_path else "text", digest=digest)


def _is_credential(name: str, text: str, argument: str, whole: str) -> bool:
    login = [part for each in secrets.LOGIN.findall(whole) for part in each[:-1].split(":")]
    if text in (*login, *secrets.credentials_in(whole)):
        return True
    # The text is padded because here even a very short token counts as a secret.
    names = (name, argument) if whole == text else (name,)
    return any(secrets.is_secret(each, text.ljust(8, "-")) for each in names)


def _without_login(text: str) -> str:
    """Of an address or a connection string, only what it leads to is pinned."""
    place, _, query = (text := secrets.LOGIN.sub("", text)).partition("?")
    if "://" in place and secrets.credentials_in(f"://?{query}"):
        return place  # a new signature comes with a new date and expiry
    for credential in secrets.credentials_in(text):
        text = text.replace(f"={credential}", "=")
    return text


def _exists(text: str, folder: Path) -> bool:
    path = os.path.expanduser(_FILE_ADDRESS.sub("", text))  # noqa: PTH111
    if "*" in path and "/" in path:
        return any(glob.iglob(path, root_dir=folder))  # noqa: PTH207
    return bool(path) and os.path.exists(folder / path)  # noqa: PTH110


def _texts(value: Any, path: KeyPath, free: set[str]) -> Iterator[tuple[KeyPath, str]]:
    """Each text that decides the result, as it is written."""
    if dotted(path) in free:
        return
    if isinstance(value, str):
        yield path, value
    is_login = any(secrets.is_password_name(str(key)) for key in children(value))
    for key, item in children(value).items():
        if not (is_login and key in ("user", "username")):  # A user name changes with its password.
            yield from _texts(item, (*path, key), free)
