import pytest
import torch

from trainrelay.export.generation.rounding import beyond_rounding

RIGHT, OTHER_EXPERT = [1.0, 0.999, 0.0], [0.2, 1.0, 0.5]
STEADY, UNSTEADY = [1.0, 0.999, 1e-6], [1.0, 0.999, 1e-3]


def is_excused(actual, nudged, plain=RIGHT):
    logits = map(torch.tensor, (RIGHT, actual, plain))
    return not beyond_rounding(torch.tensor(True), *logits, map(torch.tensor, nudged), 1e-4)


@pytest.mark.parametrize(
    ("actual", "nudged", "excused"),
    [
        pytest.param([1.0, 0.999, 5e-3], [STEADY, UNSTEADY], True, id="noise"),
        pytest.param([1.0, 0.999, 5e-3], [STEADY], False, id="a steady model"),
        pytest.param([1.0, 0.999, 0.02], [UNSTEADY], False, id="more than the noise"),
        pytest.param([1.0, 0.999, 5e-3], [*[STEADY] * 6, UNSTEADY], False, id="a large nudge"),
        pytest.param([1.0, 0.999, 0.06], [OTHER_EXPERT], False, id="above the cap"),
        pytest.param([1.0, 0.999, 5e-3], [[torch.nan] * 3], False, id="an overflow in PyTorch"),
        pytest.param([torch.nan] * 3, [OTHER_EXPERT], False, id="not a number"),
        pytest.param([1.0, 1.004, 0.0], [UNSTEADY], False, id="a token that PyTorch never picks"),
        pytest.param([1.0, 1.004, 0.0], [[1.0, 1.001, 0.0]], True, id="two tokens that tie"),
        pytest.param(OTHER_EXPERT, [STEADY, OTHER_EXPERT], True, id="two experts that tie"),
    ],
)
def test_a_difference_is_excused_only_if_pytorch_shows_it(actual, nudged, excused):
    assert is_excused(actual, nudged) == excused


def test_one_pass_excuses_a_file_only_if_it_can_also_give_what_generate_gave():
    assert is_excused(OTHER_EXPERT, [OTHER_EXPERT, STEADY], plain=OTHER_EXPERT)
    assert not is_excused(OTHER_EXPERT, [OTHER_EXPERT], plain=OTHER_EXPERT)


def test_noise_at_one_position_excuses_no_other():
    right, wrong = torch.tensor([RIGHT] * 2), torch.tensor([True] * 2)
    actual, nudged = torch.tensor([[1.0, 0.999, 5e-3]] * 2), torch.tensor([UNSTEADY, STEADY])
    assert beyond_rounding(wrong, right, actual, right, [nudged], 1e-4).tolist() == [False, True]
