"""A recipe is stored and shipped as it is written, so no credential may be written in it."""

import re
from collections.abc import Mapping
from typing import Any

from trainrelay import secrets
from trainrelay.errors import RecipeError
from trainrelay.recipe.reader import KeyPath, dotted, leaves

_DEFAULT = re.compile(r"\$\{\w+:-([^}]*)\}")
# Under a name such as `token` or `auth`, these are settings: a word, a phrase or a file's name.
_SETTING = re.compile(r"[A-Za-z][a-z]{0,11}|[A-Z]{1,12}|(?!Bearer |Basic ).*\s.*|\S*\.[a-z]{2,4}")


def refuse_credentials(data: Any, path: KeyPath, places: Mapping[KeyPath, str]) -> None:
    """`data` is what a file or an override gives for `path`."""
    variables = secrets.distinctive_secrets()
    for key, value in leaves(data, path):
        variable = next((name for each, name in variables.items() if each in str(value)), None)
        if variable or _is_credential(key, value):
            known = (places[key[:n]] for n in range(len(key), -1, -1) if key[:n] in places)
            raise RecipeError(
                f"{next(known, 'the recipe')}: {dotted(key)} holds a credential, and a recipe is "
                "stored with its run and its model. Put it in an environment variable, and write "
                f"'${{{variable or 'NAME'}}}' in its place, with the quotes"
            )


def mask_credentials(data: Any, path: KeyPath = ()) -> Any:
    """A recipe that an earlier release stored may hold a credential, which must not be shown."""
    if isinstance(data, dict):
        return {key: mask_credentials(item, (*path, key)) for key, item in data.items()}
    if isinstance(data, list):
        return [mask_credentials(item, (*path, index)) for index, item in enumerate(data)]
    return "***" if _is_credential(path, data) else data


def _is_credential(path: KeyPath, value: Any) -> bool:
    """Whether a value of the recipe spells one out, also as a variable's default."""
    name = str(path[-1]) if "args" in path else ""
    if type(value) is int:
        return value >= 1000 and path[-2:-1] == ("args",) and secrets.is_password_name(name)
    if not isinstance(value, str):
        return False
    text = _DEFAULT.sub(r"\1", value)
    if secrets.credentials_in(text):
        return True
    if "${" in text or text.startswith("$data.") or not secrets.is_secret(name, text):
        return False
    return secrets.is_password_name(name) or not _SETTING.fullmatch(text)
