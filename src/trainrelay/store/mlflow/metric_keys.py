"""Names as MLflow takes them. It rejects acc@1, and what would not be a plain relative path."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping

from trainrelay.store.base import key_of

_CURVE_TAG = "trainrelay.curve."
_WORDS = {">": "gt", "<": "lt", "=": "eq", "@": "at", "+": "plus", "%": "percent"}


def safe_key(name: str) -> str:
    parts = re.sub(r"[^\w\-. /]", "_", name)[:240].split("/")
    return "/".join(re.sub(r"^\.+|^$", "_", part) for part in parts)


def curve_key(name: str, tags: Mapping[str, str]) -> str:
    return tags.get(_tag(name)) or safe_key(name)


def new_curve_tags(
    names: Collection[str], tags: Mapping[str, str], in_use: Collection[str]
) -> dict[str, str]:
    """Tags that give each of `names` a key of its own, where that is not the name itself.

    Names that `safe_key` would merge are spelt out, so f1>0.5 and f1<0.5 become f1_gt_0.5 and
    f1_lt_0.5. `in_use` has the keys of the other curves.
    """
    taken = {*in_use, *(key for tag, key in tags.items() if tag.startswith(_CURVE_TAG))}
    untagged = [name for name in names if _tag(name) not in tags]
    wanted, added = Counter(map(safe_key, untagged)), {}
    for name in sorted(untagged):
        key = safe_key(name)
        if key in taken or (key != name and wanted[key] > 1):
            key = safe_key("".join(f"_{_WORDS[c]}_" if c in _WORDS else c for c in name))
            if key in taken or key in wanted:
                key = f"{key}_{key_of(name)[:8]}"
        taken.add(key)
        if key != name:
            added[_tag(name)] = key
    return added


class LastSteps(Mapping[str, int]):
    """Lists the curves by their keys, and also finds acc@1, which MLflow holds as acc_1."""

    def __init__(self, steps: dict[str, int], tags: Mapping[str, str]) -> None:
        self._steps, self._tags = steps, tags

    def __getitem__(self, name: str) -> int:
        return self._steps[name if name in self._steps else curve_key(name, self._tags)]

    def __iter__(self) -> Iterator[str]:
        return iter(self._steps)

    def __len__(self) -> int:
        return len(self._steps)


def _tag(name: str) -> str:
    return _CURVE_TAG + key_of(name)
