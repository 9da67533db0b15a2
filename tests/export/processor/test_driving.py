"""A user's own processor with predict(run, rows), on a model that does not generate."""

import pytest

ROWS = [{"age": 20, "visits": 3}, {"age": 70, "visits": 0, "plan": "007"}]


@pytest.mark.parametrize("calls", ["once", "by_row", "with_variants"])
def test_it_ships_and_answers_as_the_pair_of_methods_does(prove, answer, calls):
    shipped = prove("Driving", calls=calls)
    assert shipped.metadata["processor"]["prediction_fields"] == ["label", "score"]
    pairs = zip(answer(shipped, ROWS), answer(prove("Table"), ROWS), strict=True)
    for found, expected in pairs:
        assert found == expected | {"score": pytest.approx(expected["score"], abs=0.01)}


@pytest.mark.parametrize(
    ("args", "problem"),
    [
        ({"mean": 41}, "in row 0, the input 'input' has"),
        ({"softmax_axis": 0}, "row 0 depends on the others in its batch"),
        ({"jitter": True}, "row 0 depends on the others in its batch"),
        ({"classes": ["wasp", "bee", "ant"]}, "which is"),
        ({"classes": []}, "predict fails on rows 0 to"),
    ],
)
def test_a_wrong_one_is_refused(prove, args, problem):
    assert problem in prove("Driving", **args).refusal("processor")["problem"]
