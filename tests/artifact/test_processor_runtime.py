import json

import numpy as np
import pytest

from tests.harness import pages
from trainrelay.artifact.processor_runtime import (
    Processor,
    ProcessorError,
    RowError,
    as_json,
    parse_fields,
    read_row,
)

SIGNATURE = {
    "inputs": [{"name": "x", "dtype": "float32", "shape": ["batch", 1]}],
    "outputs": [{"name": "y", "dtype": "float32", "shape": ["batch", 1]}],
}


def read(kind, value):
    return read_row({"a": value, "other": object()}, parse_fields({"a": kind}))["a"]


@pytest.mark.parametrize(
    ("kind", "given", "expected"),
    [
        ("number", [3, " 3.0 ", "3e0", np.float32(3), np.array(3)], 3.0),
        ("integer", [3.0, "3", "3.0", np.int8(3)], 3),
        ("integer", [2**53 + 1, "9007199254740993"], 2**53 + 1),
        ("boolean", [True, 1, 1.0, "TRUE", np.True_], True),
        ("string", ["7", 7, 7.0, np.str_("7")], "7"),
        ("string", ["NA"], "NA"),
        ("bytes", [b"hi!?", bytearray(b"hi!?"), "aGkh\nPw=="], b"hi!?"),
        ("json", [{"k": (1, np.int64(2))}], {"k": [1, 2]}),
        ("number?", [None, "", " ", float("nan"), "NA", "#N/A", "?"], None),
        ("string?", [None, "", float("nan")], None),
        ("bytes?", [None, "", b""], None),
    ],
)
def test_a_field_is_the_same_however_it_came(kind, given, expected):
    for value in given:
        assert (found := read(kind, value)) == expected and type(found) is type(expected)


@pytest.mark.parametrize(
    ("kind", "given"),
    [
        ("number", ["1,5", "1_000", "inf", float("inf"), 10**400, True, [1], None, "NA"]),
        ("integer", [1.5, "x"]),
        ("boolean", [2, "maybe"]),
        ("string", [["a"], b"a", "\ud800", ""]),
        ("bytes", ["not base64!", 5, [1]]),
        ("json", [object()]),
    ],
)
def test_a_value_that_does_not_fit_is_refused_by_its_field(kind, given):
    for value in given:
        with pytest.raises(RowError, match="the field a ") as caught:
            read(kind, value)
        assert caught.value.field == "a"


def test_predictions_become_strict_json():
    value = {1: np.array([0.5, np.nan]), "mask": np.eye(2, dtype=np.uint8), "n": [np.int64(1), 2]}
    text = json.dumps(as_json(value), allow_nan=False)
    assert text == '{"1": [0.5, null], "mask": [[1, 0], [0, 1]], "n": [1, 2]}'


@pytest.mark.parametrize(
    ("change", "says"),
    [
        ({"fields": {"a": float}}, "its field a has the type <class 'float'>; choose from string"),
        ({"fields": None}, "it needs fields"),
        ({"postprocess": None}, "it has no method postprocess"),
        ({"preprocess": lambda _, rows: {"z": 1}}, "preprocess gave z; the model takes x"),
        ({"postprocess": lambda *_: [{}, {}]}, "a dict for each of 1 rows"),
        ({"postprocess": lambda *_: [{"a": b""}]}, "bytes is no JSON value"),
    ],
)
def test_a_broken_contract_is_named(change, says):
    right = {
        "fields": {"a": "number"},
        "preprocess": lambda *_: [[1]],
        "postprocess": lambda *_: [{}],
    }
    with pytest.raises(ProcessorError, match=says):
        Processor(type("Mine", (), right | change)()).predict(list, [{"a": 1.0}], SIGNATURE)


def test_the_manuals_example_answers_with_a_name():
    exec(pages.files("processors.md")["churn_rows.py"], module := {})
    processor = Processor(module["Churn"](mean_age=40, classes=["stays", "leaves"]))
    rows = [processor.read(row) for row in ({"age": 20, "plan": "basic"}, {"plan": "gold"})]
    found = processor.predict(list, rows, SIGNATURE | {"outputs": [{"name": "output"}]})
    assert [each["label"] for each in found] == ["leaves", "stays"]
