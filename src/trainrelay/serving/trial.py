"""Tries a version before it gets any request."""

from collections.abc import Sequence
from typing import Any

from trainrelay.artifact.processor_runtime import RowError
from trainrelay.serving.predictor import VERSION_FAULT, Answer, Predictor
from trainrelay.serving.tensors import read_tensor

Example = dict[str, Any]

_MADE_UP = {"string": "a", "number": 1, "integer": 1, "boolean": True, "bytes": b"a", "json": [1]}


def try_version(predictor: Predictor, examples: Sequence[Example]) -> str | None:
    """What is wrong, if it answers none of the `examples` that fit its interface.

    Without such a one it gets a made-up row, which a sound version is free to refuse.
    """
    problem = None
    for example in examples:
        if isinstance(answer := _answer(predictor, example), RowError):
            problem = f"it answers none of the last requests: {answer}"
        elif answer is not None:
            return None
    if problem is None and not predictor.takes_tensors:
        made_up = {name: _MADE_UP[field.type] for name, field in predictor.fields.items()}
        answer = _answer(predictor, made_up)
        if isinstance(answer, RowError) and answer.kind == VERSION_FAULT:
            return answer.message
    return problem


def _answer(predictor: Predictor, example: Example) -> Answer | None:
    """None if `example` was meant for another interface."""
    if not predictor.takes_tensors:
        row = predictor.read(example)
        return None if isinstance(row, RowError) else predictor.predict([row])[0]
    try:
        inputs = [read_tensor(example.get(s["name"]), s) for s in predictor.signature["inputs"]]
    except RowError:
        return None
    return predictor.predict_tensors(inputs)
