import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trainrelay.export.gate.compare import difference, metrics_agree, tied_order, typical_scale

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)


def floats(*rows):
    return np.array(rows, np.float32)


def error(expected, actual):
    return difference(expected, actual, 0, typical_scale([expected], 0)).error


@seeded
@given(st.integers(0, 10**6), st.integers(-30, 30), st.integers(2, 10))
def test_at_any_scale_rounding_passes_and_one_wrong_value_does_not(seed, power, classes):
    generator = np.random.default_rng(seed)
    logits = (generator.normal(size=(16, classes)) * 10.0**power).astype(np.float32)
    noise = generator.normal(size=logits.shape) * 10.0 ** (power - 6)
    # Some values agree exactly, as they do between two runtimes.
    rounded = (logits + noise * generator.integers(0, 2, logits.shape)).astype(np.float32)
    assert error(logits, rounded) < 1e-4
    rounded[row := generator.integers(16), 1] += 10.0 ** (power - 2)
    found = difference(logits, rounded, 0, typical_scale([logits], 0))
    assert found.error > 1e-4 and found.row == row


@pytest.mark.parametrize("mask", [-1e4, -9997.5, -1e9, 1e9, np.finfo(np.float32).min, -np.inf])
def test_a_mask_hides_no_error_in_the_rest_of_its_row(mask):
    assert error(floats([1, 2, mask]), floats([1, 2.01, mask])) == pytest.approx(0.005, rel=0.01)
    assert error(floats([1, 2, mask]), floats([1, 2, 0])) >= 1


def test_a_price_and_a_ratio_are_each_measured_by_their_own_size():
    assert error(floats([3e5, 0.5]), floats([3e5 + 0.1, 0.5])) < 1e-6
    assert error(floats([3e5, 0.5]), floats([3e5 + 0.1, 0.6])) > 0.1


def test_a_large_row_hides_no_error_in_another():
    expected = floats([900, 800], [1, 2], [1, 2])
    assert error(expected, floats([900, 800], [1, 2.01], [1, 2])) > 1e-3


def test_a_row_near_zero_is_measured_against_the_usual_rows():
    assert error(floats([1], [2], [1e-9]), floats([1], [2], [1e-7])) < 1e-6


def test_non_finite_values_must_be_the_same_ones():
    odd = floats([np.nan, np.inf, -np.inf, 1])
    assert error(odd, odd.copy()) == 0
    for column in range(4):
        other = odd.copy()
        other[0, column] = odd[0, column - 1]
        assert error(odd, other) == np.inf


def test_zeros_must_be_zeros():
    assert error(floats([0, 0]), floats([0, 0])) == 0
    assert error(floats([0, 0]), floats([0, 1e-20])) == np.inf


@pytest.mark.parametrize("dtype", [np.int64, np.uint8, np.bool_])
def test_a_label_must_be_equal_and_a_map_of_labels_nearly_so(dtype):
    assert difference(np.array([0, 1], dtype), np.array([0, 0], dtype), 0).error == 1
    pixels = np.zeros((1, 100_000), dtype)
    other = pixels.copy()
    other[0, 5] = 1
    assert difference(pixels, other, 0).error == 1e-5


def test_scalars_complex_numbers_and_empty_outputs_compare():
    assert difference(np.float32(2).reshape(()), np.float32(3).reshape(())).error == 0.5
    assert difference(np.array([1j]), np.array([-1j])).error == 2
    assert difference(np.zeros((0, 4)), np.zeros((0, 4)), 0).error == 0
    assert difference(np.zeros((0, 4)), np.zeros((1, 4)), 0).error == np.inf


def test_only_items_of_equal_score_are_reordered():
    scores, labels = floats(0.9, 0.5, 0.5, 0.1), np.arange(4)
    assert tied_order([labels, scores], [labels[[0, 2, 1, 3]], scores], 1e-4) == [0, 2, 1, 3]
    assert tied_order([labels, scores], [labels[[3, 1, 2, 0]], scores], 1e-4) == [0, 1, 2, 3]
    assert tied_order([labels, scores[::-1]], [labels, scores[::-1]], 1e-4) is None
    assert tied_order([labels], [labels[::-1]], 1e-4) is None


@pytest.mark.parametrize(
    ("expected", "actual", "tolerance", "agree"),
    [
        (0.9, 0.9005, 1e-4, True),
        (0.9, 0.89, 1e-4, False),
        (0.9, 0.85, 0.5, False),
        (1e8, 1.00001e8, 1e-4, True),
        (np.nan, np.nan, 1e-4, True),
        (0.9, np.nan, 1e-4, False),
    ],
)
def test_metrics_agree(expected, actual, tolerance, agree):
    assert metrics_agree(expected, actual, tolerance) == agree
