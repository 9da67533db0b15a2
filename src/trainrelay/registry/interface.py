"""What a version promises its callers, and which changes would break them."""

import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal

from trainrelay.artifact.processor_runtime import parse_fields
from trainrelay.artifact.schema import TensorInfo

# The types that take every value of a narrower one, as `read_row` reads them.
_WIDER = {"integer": ("number", "string"), "number": ("string",), "boolean": ("string",)}


def interface_of(metadata: Mapping[str, Any]) -> Literal["rows", "tensors"]:
    """What a version's callers send."""
    return "rows" if "processor" in metadata else "tensors"


def breaking_changes(new: Mapping[str, Any], old: Mapping[str, Any]) -> list[str]:
    """How a version's contract with its callers differs from an older one's.

    A change between rows and tensors is not among them. Two such versions share only their tensors.
    """
    if interface_of(new) == interface_of(old) == "rows":
        return list(_row_changes(new, old))
    return _tensor_changes(new, old)


def class_names(metadata: Mapping[str, Any]) -> list[str]:
    """In the order of the model's outputs. It is empty unless its classes are a list."""
    classes = metadata["classes"] or metadata.get("processor", {}).get("classes")
    return list(map(str, classes)) if isinstance(classes, list) else []


def _row_changes(new: Mapping[str, Any], old: Mapping[str, Any]) -> Iterator[str]:
    before, after = (parse_fields(each["processor"]["fields"]) for each in (old, new))
    needed = [name for name, field in after.items() if not field.optional]
    if required := [name for name in needed if name not in before or before[name].optional]:
        yield f"it now requires {_listed('field', 'fields', required)}"
    for name, field in after.items():
        was = before.get(name, field).type
        if field.type not in (was, *_WIDER.get(was, ())):
            yield f"the field {name} changed from {was} to {field.type}"
    given, gives = (each["processor"].get("prediction_fields", []) for each in (old, new))
    if lost := [name for name in given if name not in gives]:
        yield f"its predictions lack {_listed('field', 'fields', lost)}"
    kept = set(class_names(new))
    if lost := [name for name in class_names(old) if name not in kept]:
        yield f"it lacks {_listed('class', 'classes', lost)}"
    elif old["classes"] and not class_names(old) and new["classes"] != old["classes"]:
        yield _first_difference("classes", new["classes"], old["classes"])


def _listed(one: str, several: str, names: list[str]) -> str:
    more = f" and {len(names) - 5} more" if names[5:] else ""
    return f"the {several if names[1:] else one} {', '.join(map(_format_value, names[:5]))}{more}"


def _tensor_changes(new: Mapping[str, Any], old: Mapping[str, Any]) -> list[str]:
    found = []
    for side in ("inputs", "outputs"):
        before, after = old["signature"][side], new["signature"][side]
        if not _is_compatible(after, before, side):
            change = f"from {_format_tensors(before)} to {_format_tensors(after)}"
            found.append(f"the signature's {side} changed {change}")
    changed = [key for key in ("classes", "preprocessing") if new[key] != old[key]]
    return found + [_first_difference(key, new[key], old[key]) for key in changed]


def _first_difference(where: str, new: Any, old: Any) -> str:
    """Only the first is named, because a reader cannot take in all those of a long list."""
    keys: Iterable[Any] = ()
    if isinstance(new, list) and isinstance(old, list):
        if len(new) != len(old):
            return f"{where} changed from {len(old)} entries to {len(new)}"
        keys = range(len(new))
    elif isinstance(new, dict) and isinstance(old, dict) and new.keys() == old.keys():
        keys = new
    for key in keys:
        if new[key] != old[key]:
            inner = f"{where}[{key}]" if isinstance(key, int) else f"{where}.{key}"
            return _first_difference(inner, new[key], old[key])
    return f"{where} changed from {_format_value(old)} to {_format_value(new)}"


def _is_compatible(new: list[TensorInfo], old: list[TensorInfo], side: str) -> bool:
    """Whether callers of the `old` tensors can use the `new`. An input may become wider."""

    def outline(specs: list[TensorInfo]) -> list[tuple[str, str, int]]:
        return [(each["name"], each["dtype"], len(each["shape"])) for each in specs]

    def covers(now: int | str, before: int | str) -> bool:
        # Whether an output's size was seen to vary depends on the weights, as in a detector.
        seen_to_vary = side == "outputs" and isinstance(before, str)
        return now == before or isinstance(now, str) or seen_to_vary

    return outline(new) == outline(old) and all(
        all(map(covers, a["shape"], b["shape"])) for a, b in zip(new, old, strict=True)
    )


def _format_tensors(specs: list[TensorInfo]) -> str:
    return ", ".join(f"{s['name']} {s['dtype']}[{', '.join(map(str, s['shape']))}]" for s in specs)


def _format_value(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 200 else f"{text[:200]}..."
