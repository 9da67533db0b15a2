"""Tries a version before it gets any request."""

from collections import deque
from typing import Any

import numpy as np

from trainrelay.artifact.processor_runtime import RowError
from trainrelay.serving.predictor import VERSION_FAULT, Answer, VersionPredictor
from trainrelay.serving.tensors import read_tensor

TrialRow = dict[str, Any]

_MADE_UP = {"string": "a", "number": 1, "integer": 1, "boolean": True, "bytes": b"a", "json": [1]}


def try_version(predictor: VersionPredictor, examples: deque[TrialRow]) -> str | None:
    """What is wrong, if it answers none of the `examples` that fit its interface.

    Without such a one it gets a made-up row, which a sound version is free to refuse. If it
    answers, that row becomes an example, in case no request comes before the next version.
    """
    problem = None
    for example in examples.copy():
        if isinstance(answer := _answer(predictor, example), RowError):
            problem = f"it answers none of the last rows that were answered: {answer}"
        elif answer is not None:
            return None
    if problem is None:
        answer = _answer(predictor, made_up := _make_up(predictor))
        if isinstance(answer, RowError):
            return answer.message if answer.kind == VERSION_FAULT else None
        examples.append(made_up)
    return problem


def _make_up(predictor: VersionPredictor) -> TrialRow:
    if predictor.generates and "prompt" in predictor.fields:
        return {"prompt": _MADE_UP["string"], "max_new_tokens": 2}
    if not predictor.takes_tensors:
        return {name: _MADE_UP[field.type] for name, field in predictor.fields.items()}
    checked = predictor.metadata["checked_sizes"]

    def ones(shape: list[int | str]) -> Any:
        return np.ones([checked.get(n, [1])[0] if isinstance(n, str) else n for n in shape])

    return {spec["name"]: ones(spec["shape"]) for spec in predictor.signature["inputs"]}


def _answer(predictor: VersionPredictor, example: TrialRow) -> Answer | None:
    """None if `example` was meant for another interface."""
    if not predictor.takes_tensors:
        row = predictor.read(example)
        return None if isinstance(row, RowError) else predictor.predict([row])[0]
    try:
        inputs = [read_tensor(example.get(s["name"]), s) for s in predictor.signature["inputs"]]
    except RowError:
        return None
    return predictor.predict_tensors(inputs)
