"""What `data.prepare` may return: JSON data of a size that can be stored, with no credential."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from trainrelay import secrets
from trainrelay.recipe.code.builder import Builder
from trainrelay.recipe.reader import KeyPath, dotted

MAX_DEPTH = 100
MAX_DIGITS = 1000
MAX_REPEATED_VALUES = 10_000_000
MAX_BYTES = 1 << 30

_TOO_LONG = 10**MAX_DIGITS
_MAX_SETTINGS = 50
_LOOKS_RANDOM = re.compile(r"(?=.*\d)(?=.*[A-Za-z])\S{8,}")
_LOGIN_KEYS = {"host", "hostname", "server", "user", "username", "dbname", "database", "url"}
_FOLDER_NAME = re.compile(r"/[\w-]+=")
_ASSIGNED_NAME = re.compile(r"(?:^|[\s;])(\w+)=")


class _OverLimit(Exception):
    pass


class _Size(NamedTuple):
    values: int
    bytes: int
    """Roughly, as JSON that is indented by one space a level."""
    depth: int


def as_json(builder: Builder, result: Any) -> Any:
    """`result` as it will be read back from the store. Refuses one that must not be stored."""
    where = ("data", "prepare")
    try:
        _check_limits(result)
        data = json.loads(json.dumps(result))
    except _OverLimit as limit:
        advice = "Return what says where the data is, such as file names, and not the data"
        raise builder.error(where, f": its result {limit}. {advice}") from None
    except (TypeError, ValueError) as error:
        raise builder.error(where, f" must return JSON data: {error}") from None
    if (path := _find_credential(data, _given_secrets(builder))) is not None:
        raise builder.error(
            where,
            f": its result has a credential in {dotted(('$data', *path))}, and that result is "
            "stored with the run. Leave it out, and give it to the data set through a variable in "
            "its args, such as '${DB_PASSWORD}'",
        )
    return data


def _check_limits(result: Any) -> None:
    """A list that is shared is measured once, but counts each time, as JSON writes it out."""
    sizes: dict[int, _Size] = {}
    repeated = 0

    def measure(value: Any, level: int) -> _Size:
        nonlocal repeated
        if isinstance(value, int) and abs(value) >= _TOO_LONG:
            raise _OverLimit(f"has a number longer than the limit of {MAX_DIGITS:,} digits")
        if not isinstance(value, dict | list | tuple):
            return _Size(1, len(value) + 4 if isinstance(value, str) else 4, 0)
        if size := sizes.get(id(value)):
            repeated += size.values
            if repeated > MAX_REPEATED_VALUES:
                limit = f"the limit of {MAX_REPEATED_VALUES:,} values"
                raise _OverLimit(f"has shared lists or dicts that repeat more than {limit}")
        # This also ends a list that holds itself.
        if level + (size.depth if size else 1) > MAX_DEPTH:
            raise _OverLimit(f"is nested deeper than the limit of {MAX_DEPTH} levels")
        if size:
            return size
        values, length, depth = 1, 4, 0
        if isinstance(value, dict):
            length += sum(measure(key, level + 1).bytes for key in value)
        for item in value.values() if isinstance(value, dict) else value:
            inner = measure(item, level + 1)
            values += inner.values
            length += inner.bytes + inner.values
            depth = max(depth, inner.depth)
            if length > MAX_BYTES:
                raise _OverLimit(f"is larger than the limit of {MAX_BYTES >> 30} GiB of JSON")
        size = _Size(values, length, depth + 1)
        if values > 3 or depth:  # to remember each of a million pairs would cost more than it saves
            sizes[id(value)] = size
        return size

    measure([result], -1)


def _given_secrets(builder: Builder) -> set[str]:
    """What the environment, or the recipe's own arguments, call a credential."""
    args = builder.recipe.data.prepare.args if builder.recipe.data.prepare else {}
    named = [*secrets.secret_variables().items(), *((key, str(each)) for key, each in args.items())]
    return {value for name, value in named if secrets.is_secret(name, value)}


def _find_credential(data: Any, given: set[str]) -> KeyPath | None:
    distinctive = set().union(*map(secrets.spellings, secrets.distinctive_secrets()))
    for path, text, beside in _texts(data, (), {}):
        if any(secret in text for secret in distinctive) or _has_inline_credential(text):
            return path
        if beside and _has_secret_name(path, text, beside, text in given):
            return path
    return None


def _has_secret_name(path: KeyPath, text: str, beside: Mapping[str, Any], is_given: bool) -> bool:
    """A name alone proves nothing: "password" and "token" are words of vocabularies too."""
    name = str(path[-1])
    is_data = len(beside) > _MAX_SETTINGS or any(type(key) is int for key in path)
    if (is_data and not is_given) or not secrets.is_secret(name, text):
        return False
    if is_given or (secrets.is_password_name(name) and not _LOGIN_KEYS.isdisjoint(beside)):
        return True
    # A random-looking value under a harmless name, such as cache_key, is taken for a digest.
    return secrets.is_secret(name, "anything") and bool(_LOOKS_RANDOM.fullmatch(text))


def _has_inline_credential(text: str) -> bool:
    """Looks in addresses and connection strings. A folder may be named auth=google."""
    if "://" in text:
        return bool(secrets.credentials_in(_FOLDER_NAME.sub("/", text)))
    names = _ASSIGNED_NAME.findall(text) if "=" in text else []
    is_connection = len(names) > 1 or any(map(secrets.is_password_name, names))
    return is_connection and bool(secrets.credentials_in(text))


def _texts(
    value: Any, path: KeyPath, beside: Mapping[str, Any]
) -> Iterator[tuple[KeyPath, str, Mapping[str, Any]]]:
    """Each text with its place and the map that it is a value of. A key has its map's place."""
    if isinstance(value, str):
        yield path, value, beside
    elif isinstance(value, dict):
        for key, item in value.items():
            yield path, key, {}
            yield from _texts(item, (*path, key), value)
    elif isinstance(value, list):
        for index, item in enumerate(value):
            if isinstance(item, str | dict | list):
                yield from _texts(item, (*path, index), {})
