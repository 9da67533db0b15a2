"""Runs a packaged processor: rows to a model's inputs, and its outputs to predictions.

A version holds a copy of this file, so it imports nothing but NumPy and the standard library.
"""

import base64
import hashlib
import json
import math
import re
import sys
import types
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

PROCESSOR_FOLDER, PROCESSOR_SPEC = "processor", "processor.json"

RawRow = dict[str, Any]
Prediction = dict[str, Any]
Arrays = list[NDArray[Any]]

MISSING_NUMBERS = frozenset({"", "na", "n/a", "#n/a", "nan", "null", "none", "?"})
"""How tables write a missing number or boolean, in lower case."""

DECIMAL = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)
_PAIR = ("preprocess", "postprocess")
_BOOLEANS = {"true": True, "false": False, "1": True, "0": False}


class RowError(ValueError):
    """A row does not fit the processor's fields. It is the client's fault."""

    def __init__(self, kind: str, field: str | None, message: str) -> None:
        super().__init__(kind, field, message)
        self.kind, self.field, self.message = kind, field, message

    def __str__(self) -> str:
        return self.message


class ProcessorError(ValueError):
    """A processor does not keep its side of the contract."""


class _FirstCall(BaseException):
    """It stops a processor's own `predict` at its first call of `run`, with that call's inputs."""


class FieldSpec(NamedTuple):
    type: str
    optional: bool


def parse_fields(fields: Any) -> dict[str, FieldSpec]:
    if not (isinstance(fields, Mapping) and fields):
        raise ProcessorError('it needs fields, such as fields = {"age": "number?"}')
    for name, written in fields.items():
        is_text = isinstance(name, str) and isinstance(written, str)
        if not is_text or written.removesuffix("?") not in _READERS:
            known = ", ".join(_READERS)
            raise ProcessorError(f"its field {name} has the type {written!r}; choose from {known}")
    return {n: FieldSpec(t.removesuffix("?"), t.endswith("?")) for n, t in fields.items()}


def read_row(row: Any, fields: Mapping[str, FieldSpec]) -> RawRow:
    """The fields of `row` in their own types, whether they came as JSON, as cells or as Python."""
    if not isinstance(row, Mapping):
        raise RowError("row", None, f"a row should be an object with {', '.join(fields)}")
    typed = {}
    for name, (kind, optional) in fields.items():
        value: Any = row.get(name)
        if hasattr(value, "tolist") and hasattr(value, "dtype"):
            value = value.tolist()
        try:
            typed[name] = None if _is_missing(value, kind) else _READERS[kind](value)
        except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
            problem = f"the field {name} should be {_EXPECTED[kind]}, not {repr(value)[:60]}"
            raise RowError("field", name, problem) from None
        if typed[name] is None and not optional:
            raise RowError("missing", name, f"the field {name} is missing or empty")
    return typed


def _is_missing(value: Any, kind: str) -> bool:
    if isinstance(value, str) and kind in _NUMERIC:
        return value.strip().lower() in MISSING_NUMBERS
    if isinstance(value, str | bytes):
        return not value
    return value is None or (isinstance(value, float) and math.isnan(value))


def _string(value: Any) -> str:
    """A table's library may have taken a code such as 7 for a number."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int | float):
        return str(int(value) if value == int(value) else value)
    if not isinstance(value, str):
        raise TypeError
    value.encode()  # JSON can hold half of a surrogate pair, which no tokenizer takes
    return str(value)


def _number(value: Any) -> float:
    is_odd_text = isinstance(value, str) and not DECIMAL.fullmatch(value.strip())
    if is_odd_text or isinstance(value, bool | bytes) or not math.isfinite(number := float(value)):
        raise ValueError
    return number


def _integer(value: Any) -> int:
    if not (number := _number(value)).is_integer():
        raise ValueError
    is_exact = isinstance(value, int) or str(value).strip().lstrip("+-").isdigit()
    return int(value if is_exact else number)


def _boolean(value: Any) -> bool:
    return _BOOLEANS[_string(value).strip().lower()]


def _bytes(value: Any) -> bytes:
    if isinstance(value, str):
        return base64.b64decode("".join(value.split()), validate=True)
    return bytes(memoryview(value))


_READERS: dict[str, Callable[[Any], Any]] = {
    "string": _string,
    "number": _number,
    "integer": _integer,
    "boolean": _boolean,
    "bytes": _bytes,
    "json": lambda value: as_json(value),
}
_NUMERIC = ("number", "integer", "boolean")
_EXPECTED = {
    "string": "text",
    "number": "a finite number",
    "integer": "a whole number",
    "boolean": "true or false",
    "bytes": "bytes, as base64",
    "json": "JSON",
}


def as_json(value: Any) -> Any:
    """`value` in JSON's own types. A number that is not finite becomes None."""
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    if isinstance(value, np.ndarray | np.generic):
        kind = value.dtype.kind
        is_plain = kind in "biu" or (kind == "f" and np.isfinite(value).all())
        return value.tolist() if is_plain else as_json(value.tolist())
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, Mapping):
        return {str(key): as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        # A mask has a million of these, and a call for each would take longer than the model.
        is_plain = set(map(type, value)) <= {int, str, bool}
        return list(value) if is_plain else [as_json(item) for item in value]
    raise TypeError(f"{type(value).__name__} is no JSON value")


class NamedRun:
    """The `run` of a processor's own `predict`: it maps input arrays to output arrays, by name."""

    def __init__(self, run: Callable[[Arrays], Arrays], signature: Mapping[str, Any]) -> None:
        self._run, self.inputs, self.outputs = run, signature["inputs"], signature["outputs"]

    def __call__(self, inputs: Any) -> dict[str, NDArray[Any]]:
        outputs = self._run(_in_order(inputs, self.inputs, "predict gave run"))
        return {spec["name"]: each for spec, each in zip(self.outputs, outputs, strict=True)}


def _in_order(given: Any, specs: Sequence[Mapping[str, Any]], who_gave: str) -> Arrays:
    """A model's inputs, in the signature's order and types."""
    names = [spec["name"] for spec in specs]
    if not isinstance(given, Mapping) and len(names) == 1:
        given = {names[0]: given}
    if not isinstance(given, Mapping) or not given.keys() >= set(names):
        found = ", ".join(map(str, given)) if isinstance(given, Mapping) else type(given).__name__
        raise ProcessorError(f"{who_gave} {found}; the model takes {', '.join(names)}")
    return [np.asarray(given[spec["name"]], spec["dtype"], order="C") for spec in specs]


def _checked_predictions(given: Any, count: int, method: str) -> list[Prediction]:
    try:
        found: list[Prediction] = as_json(list(given))
    except TypeError as error:
        raise ProcessorError(f"{method} should give JSON values: {error}") from None
    if len(found) != count or not all(isinstance(each, dict) for each in found):
        raise ProcessorError(f"{method} should give a dict for each of {count} rows")
    return found


class Processor:
    """A user's processor, with its results checked. `signature` is that of metadata.json."""

    def __init__(self, instance: Any) -> None:
        self.instance, self.fields = instance, parse_fields(getattr(instance, "fields", None))
        lacks = [name for name in _PAIR if not callable(getattr(instance, name, None))]
        self.drives_model = bool(lacks)
        """Whether it has `predict` in place of the pair, and so no `predictions`."""
        if lacks and not callable(getattr(instance, "predict", None)):
            raise ProcessorError(f"it has no method {lacks[0]}, and no predict(run, rows)")

    @classmethod
    def load(cls, folder: Path) -> "Processor":
        """Its module is named for its content, so that two versions cannot run each other's."""
        written = (folder / PROCESSOR_SPEC).read_bytes()
        spec = json.loads(written)
        source = (file := folder / spec["source"]).read_bytes()
        module = types.ModuleType(f"processor_{hashlib.sha256(written + source).hexdigest()[:16]}")
        module.__file__ = str(file)
        sys.modules[module.__name__] = module  # dataclasses and pickle look for it there
        exec(compile(source, file, "exec"), module.__dict__)
        target: Any = module
        for attribute in spec["target"].split("."):
            target = getattr(target, attribute)
        return cls(target(**spec["args"]))

    def read(self, row: Any) -> RawRow:
        return read_row(row, self.fields)

    def inputs(self, rows: Sequence[RawRow], signature: Mapping[str, Any]) -> Arrays:
        """The model's inputs, in the signature's order and types. `rows` have been `read`."""
        if self.drives_model:
            return self._first_inputs(rows, signature)
        given = self.instance.preprocess([dict(row) for row in rows])
        return _in_order(given, signature["inputs"], "preprocess gave")

    def predictions(self, outputs: Mapping[str, Any], rows: Sequence[RawRow]) -> list[Prediction]:
        given = self.instance.postprocess(dict(outputs), list(rows))
        return _checked_predictions(given, len(rows), "postprocess")

    def predict(
        self, run: Callable[[Arrays], Arrays], rows: Sequence[RawRow], signature: Mapping[str, Any]
    ) -> list[Prediction]:
        """`run` takes and gives arrays in the signature's order, for one batch.

        A file that has no batch axis is given one row at a time.
        """
        is_batched = any("batch" in spec["shape"] for spec in signature["inputs"])
        if not rows or (len(rows) > 1 and not is_batched):
            return [each for row in rows for each in self.predict(run, [row], signature)]
        if self.drives_model:
            try:
                given = self.instance.predict(NamedRun(run, signature), list(map(dict, rows)))
            except ValueError as error:
                if (field := getattr(error, "field", None)) in self.fields:
                    raise RowError("field", field, str(error)) from error
                raise
            return _checked_predictions(given, len(rows), "predict")
        names = [spec["name"] for spec in signature["outputs"]]
        outputs = run(self.inputs(rows, signature))
        return self.predictions(dict(zip(names, outputs, strict=True)), rows)

    def _first_inputs(self, rows: Sequence[RawRow], signature: Mapping[str, Any]) -> Arrays:
        """Those of its first call. If that is not for these rows, those that each has alone."""

        def stop(inputs: Arrays) -> Arrays:
            raise _FirstCall(inputs)

        try:
            self.predict(stop, rows, signature)
            raise ProcessorError("predict never called run")
        except _FirstCall as call:
            inputs: Arrays = call.args[0]
        shapes = [spec["shape"] for spec in signature["inputs"]]
        axes = {n: shape.index("batch") for n, shape in enumerate(shapes) if "batch" in shape}
        if all(inputs[n].shape[axis : axis + 1] in ((len(rows),), ()) for n, axis in axes.items()):
            return inputs
        alone = [self._first_inputs([row], signature) for row in rows] if rows[1:] else [inputs]
        for n, axis in axes.items():
            inputs[n] = np.concatenate([each[n].take([0], axis) for each in alone], axis)
        return inputs
