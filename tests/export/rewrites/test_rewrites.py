"""A rewrite computes what the model does, and its file is checked against the unchanged model."""

from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from torch import nn

from tests.export.rewrites import cases
from trainrelay.export.reference_model import call
from trainrelay.export.rewrites import catalog, experts

REWRITES = {each.name: each for each in catalog.REWRITES}
TEXT = {"data": "Sentences", "collate": "pad_with_mask"}
PACKED = {"data": "Sentences", "collate": "pad_with_lengths"}


def rewritten(name, model, *inputs):
    return call(model, (inputs, {}), catalog.rewriting(model, [REWRITES[name]], nullcontext))


def rewrites_in(shipped):
    notes = shipped.report["notes"]
    return {name for name, each in REWRITES.items() if catalog.note(each) in notes}


@pytest.mark.parametrize("name", cases.OPERATIONS)
def test_a_replaced_operation_gives_what_torch_gives(name):
    x = torch.randn(3, 6, 5, generator=torch.Generator().manual_seed(0))
    compute = cases.OPERATIONS[name]
    torch.testing.assert_close(rewritten(name, compute, x), compute(x), rtol=2e-5, atol=1e-30)


def test_every_replaced_operation_ships(ship):
    data = "Rows", {"shape": [6, 5], "count": 8}
    shipped = ship("Operations", data, objective="Unscored", only="dynamo")
    assert shipped.passed, shipped.text
    assert rewrites_in(shipped) == set(cases.OPERATIONS)
    shipped.assert_right()


@pytest.mark.parametrize(
    "options",
    [
        {"bidirectional": True, "num_layers": 2, "batch_first": True},
        {"bidirectional": True, "num_layers": 2, "initial": True, "total": True},
        {"proj_size": 3, "bias": False},
        {"kind": "GRU", "bidirectional": True, "num_layers": 2, "initial": True},
        {"kind": "RNN", "bidirectional": True, "nonlinearity": "relu", "total": True},
    ],
)
def test_padded_batches_give_the_outputs_and_states_of_packed_ones(options):
    torch.manual_seed(0)
    model, forward = cases.Packed(**options).eval(), nn.LSTM.forward
    inputs = torch.randint(20, (4, 9)), torch.tensor([3, 7, 1, 3])
    torch.testing.assert_close(rewritten("packed_sequences", model, *inputs), model(*inputs))
    assert nn.LSTM.forward is forward


@pytest.mark.parametrize("format", ["onnx", "torchscript", "pt2"])
def test_a_packed_lstm_that_reads_its_final_state_ships(ship, format):
    shipped = ship("FinalState", **PACKED, format=format)
    shipped.assert_right()
    shipped.assert_right(shortest=1, longest=200)


@pytest.mark.parametrize(
    ("format", "only"), [("onnx", "dynamo"), ("torchscript", "trace"), ("pt2", None)]
)
def test_mixtral_ships_without_the_operations_of_transformers(ship, format, only):
    shipped = ship("mixtral", **TEXT, format=format, only=only)
    assert shipped.passed, shipped.text
    assert rewrites_in(shipped) == {"experts"}
    shipped.assert_right()
    # One token leaves most of the experts with nothing to do.
    shipped.assert_right(sizes=[1], shortest=1, longest=1)
    assert type(shipped.model.model.layers[0].mlp.experts).forward is not experts._forward


@pytest.mark.parametrize("format", ["torchscript", "pt2"])
def test_a_wrong_rewrite_is_refused(ship, monkeypatch, format):
    right = experts._forward
    monkeypatch.setattr(experts, "_forward", lambda *args: right(*args) * 1.01)
    monkeypatch.setattr(catalog, "sets_to_try", lambda *_: [(REWRITES["experts"],)])
    shipped = ship("mixtral", **TEXT, format=format)
    [refusal] = shipped.report["refusals"]
    assert not shipped.passed and "where PyTorch has" in refusal["problem"]
    assert refusal["exporter"].endswith("with experts rewritten")


@pytest.mark.parametrize("format", ["onnx", "torchscript"])
def test_mamba_ships_for_any_length(ship, format):
    shipped = ship("mamba", **TEXT, objective="Unscored", format=format, only="trace")
    assert rewrites_in(shipped) == {"selective_scan"}, shipped.text
    shipped.assert_right(shortest=1, longest=200)


@pytest.mark.parametrize(("format", "only"), [("onnx", "dynamo"), ("pt2", None)])
def test_the_length_of_a_batch_stays_open(ship, format, only):
    shipped = ship("LastOfEach", objective="Unscored", format=format, only=only)
    assert rewrites_in(shipped) == {"len"}, shipped.text
    shipped.assert_right()
    assert not hasattr(cases, "len")


@pytest.mark.parametrize(
    ("model", "only"), [("MeanOfNeighbours", "dynamo"), ("SumOfNeighbours", "trace")]
)
def test_a_scatter_is_right_where_validation_has_no_index_twice(ship, model, only):
    shipped = ship(model, objective="Unscored", only=only)
    shipped.assert_right_on(torch.tensor([[1.0, 200, 300, 4, 5, 6]]))


def test_a_call_that_no_replacement_takes_is_left_to_torch():
    x, out = torch.randn(3), torch.empty(3)
    rewritten("sigmoid", lambda x: torch.sigmoid(x, out=out), x)
    assert torch.equal(out, x.sigmoid())


def test_a_model_that_exports_as_it_is_is_not_rewritten(ship):
    shipped = ship(("Rare", {"logit": 0}), only="trace")
    assert shipped.passed and shipped.report["notes"] == []


def test_the_manual_lists_every_rewrite():
    manual = (Path(__file__).parents[3] / "docs" / "export.md").read_text()
    assert [name for name in REWRITES if f"| `{name}` |" not in manual] == []
