"""What may change between two versions that take rows."""

import pytest

from trainrelay.registry.interface import breaking_changes

FIELDS = {"age": "number", "plan": "string?"}


def version(fields=FIELDS, gives=("label", "score"), classes=("a", "b"), width=6):
    tensors = [{"name": "x", "dtype": "float32", "shape": ["batch", width]}]
    return {
        "signature": {"inputs": tensors, "outputs": tensors},
        "classes": list(classes) if isinstance(classes, tuple) else classes,
        "preprocessing": {"width": width},
        "processor": {"fields": fields, "prediction_fields": list(gives)},
    }


@pytest.mark.parametrize(
    "new",
    [
        version(width=9),
        version(classes=("b", "new", "a")),
        version(FIELDS | {"region": "string?"}),
        version(FIELDS | {"age": "number?"}),
        version(FIELDS | {"age": "string"}),
        version({"plan": "string?"}),
        version(gives=("top", "score", "label")),
    ],
)
def test_changes_that_no_caller_notices_are_allowed(new):
    assert breaking_changes(new, version()) == []


@pytest.mark.parametrize(
    ("new", "change"),
    [
        (version(FIELDS | {"region": "string"}), 'it now requires the field "region"'),
        (version(FIELDS | {"plan": "string"}), 'it now requires the field "plan"'),
        (version(FIELDS | {"plan": "number?"}), "the field plan changed from string to number"),
        (version(gives=["label"]), 'its predictions lack the field "score"'),
        (version(classes=("a", "c", "d")), 'it lacks the class "b"'),
        (version(classes=None), 'it lacks the classes "a", "b"'),
    ],
)
def test_changes_that_break_callers_are_named(new, change):
    assert breaking_changes(new, version()) == [change]


def test_classes_that_are_no_list_must_stay_as_they_are():
    old, new = version(classes={"0": "a"}), version(classes={"0": "b"})
    assert breaking_changes(new, old) == ['classes.0 changed from "a" to "b"']


def test_versions_of_rows_and_of_tensors_are_held_to_the_same_tensors():
    old = {key: value for key, value in version().items() if key != "processor"}
    assert breaking_changes(version(), old) == []
    assert "inputs changed" in breaking_changes(version(width=9), old)[0]
