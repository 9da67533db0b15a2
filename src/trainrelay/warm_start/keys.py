"""Dotted keys, such as `backbone.layer1.0.conv1.weight`."""

import re
from collections import Counter
from collections.abc import Iterable

_WRAPPER = re.compile(r"(?<![^.])(?:module|_orig_mod)\.")


def without_wrappers(text: str) -> str:
    """`text` without the levels that DistributedDataParallel and torch.compile add."""
    return _WRAPPER.sub("", text)


def unwrapped(keys: Iterable[str]) -> dict[str, str]:
    """Each key by its name without wrappers, unless a wrapper is all that tells two apart."""
    names = {key: without_wrappers(key) for key in keys}
    uses = Counter(names.values())
    return {name if uses[name] == 1 else key: key for key, name in names.items()}


def within(key: str, module: str) -> bool:
    return not module or key == module or key.startswith(f"{module}.")


def relative(key: str, module: str) -> str:
    return key.removeprefix(module).removeprefix(".")


def join(*parts: str) -> str:
    return ".".join(part for part in parts if part)


def prefixes(key: str) -> list[str]:
    """The sub-modules that hold `key`, outermost first, and then `key` itself."""
    parts = key.split(".")
    return [".".join(parts[:end]) for end in range(1, len(parts) + 1)]


def suffixes(key: str) -> list[str]:
    return [relative(key, prefix) for prefix in prefixes(key)[:-1]]


def differing_prefixes(first: str, second: str) -> tuple[str, str]:
    """What is left of two keys without the ending that they share."""
    left, right = first.split("."), second.split(".")
    while left and right and left[-1] == right[-1]:
        del left[-1], right[-1]
    return ".".join(left), ".".join(right)


def group(keys: Iterable[str], others: Iterable[str]) -> dict[str, list[str]]:
    """`keys` grouped under the largest sub-modules that hold none of the `others`."""
    mixed = {prefix for key in others for prefix in prefixes(key)}
    groups: dict[str, list[str]] = {}
    for key in keys:
        groups.setdefault(next((p for p in prefixes(key) if p not in mixed), key), []).append(key)
    return groups
