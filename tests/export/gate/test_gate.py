"""What a handful of ordinary batches would miss, and what the gate may cost."""

import gc
import weakref

import pytest
import torch

from tests.export import data, models
from trainrelay.export.formats.onnx import OnnxFormat

HUGE_ROW = torch.tensor([[90.0, 1, 2, 3, 4, 5]])


def rows(**args):
    return "Rows", {"count": 200, **args}


def sentences(**args):
    return "Sentences", {"count": 100, **args}


def test_one_wrong_row_of_many_is_found_and_named(ship):
    shipped = ship("WrongOnRareRows", rows(rare=157, value=0.25), only="dynamo")
    assert not shipped.passed
    assert "in row 157 of the data" in shipped.text


def test_a_cap_on_rows_is_in_the_report(ship):
    shipped = ship("WrongOnRareRows", rows(rare=157, value=0.25), only="trace", max_rows=20)
    assert (shipped.report["rows"], shipped.report["capped"]) == (20, True)
    assert "on the first 20 rows" in shipped.text


@pytest.mark.parametrize("cap", [24, 25, 1000])
def test_a_cap_that_cuts_nothing_is_not_reported(ship, cap):
    report = ship("Linear", only="trace", max_rows=cap).report
    assert (report["rows"], report["capped"]) == (24, False)


def test_a_cap_of_one_row_still_tries_other_batch_sizes(ship):
    assert not ship("LenAsBatch", only="trace", max_rows=1).passed


def test_without_validation_data_training_rows_are_compared(ship):
    shipped = ship("Linear", rows(count=1100), "data.val=null", only="trace")
    shipped.assert_right()
    assert (shipped.report["rows"], shipped.report["capped"]) == (1024, True)
    assert shipped.report["metrics"] == {}


def test_an_error_on_padding_alone_is_found(ship):
    assert not ship("WrongOnPadding", "Sentences", collate="pad", only="trace").passed
    unpadded = ("Sentences", {"shortest": 5, "longest": 5})
    assert ship("WrongOnPadding", unpadded, collate="pad", only="trace").passed


@pytest.mark.parametrize("rare", [157, None])
@pytest.mark.parametrize("format", ["onnx", "torchscript"])
def test_a_branch_that_few_inputs_take_ships_with_both_sides(ship, format, rare):
    shipped = ship("RareBranch", rows(rare=rare), format=format)
    assert shipped.report["exporter"] == "script"
    shipped.assert_right()
    shipped.assert_right_on(HUGE_ROW)


@pytest.mark.parametrize("format", ["onnx", "torchscript", "pt2"])
def test_a_branch_that_no_exporter_can_keep_is_refused(ship, line_of, format):
    shipped = ship("RareBranchBeyondScripting", rows(rare=157), format=format)
    assert not shipped.passed
    lines = [line_of(models.RareBranchBeyondScripting, text) for text in ("if x.max()", "flip")]
    assert any(line in shipped.text for line in lines)


def test_a_frozen_branch_that_no_row_takes_is_refused_unless_allowed(ship, line_of):
    place = line_of(models.RareBranchBeyondScripting, "if x.max()")
    refused = ship("RareBranchBeyondScripting", only="trace")
    assert not refused.passed
    assert place in refused.text and "export.allow_frozen" in refused.text
    allowed = ship("RareBranchBeyondScripting", only="trace", allow_frozen=True)
    assert allowed.passed
    assert place in allowed.report["notes"][0]


def test_a_branch_that_a_row_takes_only_alone_is_found_even_if_frozen_is_allowed(ship):
    shipped = ship("SentinelBranch", rows(rare=157, value=0.25), only="trace", allow_frozen=True)
    assert not shipped.passed
    assert "in row 157" in shipped.text


@pytest.mark.parametrize("model", ["AnswersInItsBuffer", "ReadsItsBuffer"])
def test_a_buffer_that_the_model_keeps_hides_no_frozen_branch(ship, model):
    refused = ship(model, format="torchscript", only="trace")
    assert not refused.passed
    assert "the trace froze a value" in refused.text


def test_an_assertion_is_no_branch(ship):
    ship("Asserts", only="trace").assert_right()


@pytest.mark.parametrize(("limits", "length"), [({"high": 30}, 31), ({"low": 2}, 1)])
def test_the_longest_and_the_shortest_row_are_tried_alone(ship, limits, length):
    model = ("ByLengthBeyondScripting", limits)
    shipped = ship(model, sentences(rare=90, value=length), collate="pad", only="trace")
    assert not shipped.passed
    assert "a size that the data does not have" not in shipped.text


@pytest.mark.parametrize("limits", [{"high": 30}, {"low": 2}])
def test_a_branch_on_a_length_that_the_data_lacks_ships_with_both_sides(ship, limits):
    shipped = ship(("ByLength", limits), "Sentences", collate="pad")
    assert "a size that the data does not have" in shipped.refusal("trace")["problem"]
    for length in (1, 5, 31):
        shipped.assert_right(shortest=length, longest=length)


def test_a_wrong_answer_beyond_the_data_may_be_allowed(ship):
    model = ("ByLengthBeyondScripting", {"high": 30})
    shipped = ship(model, "Sentences", collate="pad", only="trace", allow_frozen=True)
    assert "[2, 36]" in shipped.report["notes"][0]
    assert shipped.metadata["checked_sizes"]["tokens_1"] == [1, 18]
    assert shipped.report["errors"]["output"] < 1e-4


def test_a_file_that_fails_beyond_the_data_ships_with_a_note(ship):
    shipped = ship(("ByLength", {"high": 30}), "Sentences", collate="pad", format="pt2")
    assert "fails on inputs of shape [2, 36]" in shipped.report["notes"][0]
    with pytest.raises((RuntimeError, AssertionError)):
        shipped.run([torch.ones(2, 31, dtype=torch.int64)])


def test_a_length_that_first_varies_in_a_late_row_becomes_dynamic(ship):
    late = sentences(shortest=5, longest=5, rare=90, value=12)
    shipped = ship("Bag", late, collate="pad", only="trace")
    assert shipped.shapes("inputs") == {"tokens": ["batch", "tokens_1"]}
    shipped.assert_right(shortest=1, longest=20)


@pytest.mark.parametrize("size", [1, 3, 7, 8, 17])
def test_a_branch_on_the_batch_size_is_found(ship, size):
    assert not ship(("ByBatchSize", {"sizes": [size]}), only="trace").passed


def test_a_row_that_pytorch_cannot_take_alone_is_no_reason_to_refuse(ship):
    shipped = ship("Convolves", "Sentences", collate="pad", only="trace")
    shipped.assert_right(shortest=4)
    assert shipped.report["latency_ms"]["export"] > 0


def test_an_input_that_is_no_tensor_and_varies_is_refused(ship):
    shipped = ship("DividesByNumber", "Sentences", collate="pad_with_number", only="trace")
    assert not shipped.passed
    assert "An input that is no tensor is fixed" in shipped.text


def test_a_model_that_changes_as_it_runs_is_refused(ship):
    assert "two answers for the same inputs" in ship("Counts").text


def test_an_operation_that_cannot_be_exported_is_named(ship):
    shipped = ship("Unexportable")
    assert not shipped.passed
    assert "bessel_j0" in shipped.text and "export.prepare" in shipped.text


def test_a_model_that_rounds_badly_in_pytorch_too_passes_with_a_note(ship, monkeypatch):
    alter_outputs(monkeypatch, lambda outputs: [outputs[0] * (1 + 3e-4)])
    assert "PyTorch's own rounding" in ship("Cancels", only="trace").text
    assert not ship("Linear", only="trace").passed


def alter_outputs(monkeypatch, change, runner=None):
    """As a fault of the runtime would: in every way to run the file, or in one."""
    load = OnnxFormat.load

    def altered(*args):
        return [
            (lambda inputs, run=run: change(run(inputs))) if runner in (None, number) else run
            for number, run in enumerate(load(*args))
        ]

    monkeypatch.setattr(OnnxFormat, "load", altered)


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        (lambda outputs: [outputs[0].double()], "is float64 and should be float32"),
        (lambda outputs: [outputs[0][:, :2]], "has shape [1, 2] and should have [1, 3]"),
        (lambda outputs: [outputs[0] * torch.nan], "has nan where PyTorch has"),
        (lambda outputs: [outputs[0].flip(0)], "where PyTorch has"),
        (lambda outputs: outputs * 2, "gives 2 outputs, not 1"),
    ],
)
def test_structure_types_and_non_finite_values_must_match(ship, monkeypatch, change, problem):
    alter_outputs(monkeypatch, change)
    shipped = ship("Linear", only="trace")
    assert not shipped.passed
    assert problem in shipped.text


@pytest.mark.parametrize("runner", [0, 1])
def test_the_file_must_be_right_with_and_without_graph_optimisation(ship, monkeypatch, runner):
    alter_outputs(monkeypatch, lambda outputs: [outputs[0] + 0.01], runner)
    shipped = ship("Linear", only="trace")
    assert not shipped.passed
    assert ("without graph optimisation" in shipped.text) == bool(runner)


def test_outputs_within_the_tolerance_are_refused_if_the_metric_differs(ship, monkeypatch):
    alter_outputs(monkeypatch, lambda outputs: [outputs[0] + torch.tensor([4.0, 0, 0])])
    shipped = ship("Offset", only="trace")
    assert not shipped.passed
    assert "and PyTorch's is" in shipped.text
    assert shipped.report["metrics"]["pytorch"] != shipped.report["metrics"]["export"]


def spots(ship, **args):
    options = {"collate": "listed", "objective": "Boxes", "batch_size": 1, "only": "trace"}
    return ship(("Spots", args), ("Pictures", {"count": 6}), **options)


def test_boxes_of_equal_score_may_change_places_and_no_others(ship, monkeypatch):
    alter_outputs(monkeypatch, lambda outputs: [each.flip(0) for each in outputs])
    assert "equal score in another order" in spots(ship, ceiling=-5.0).text
    assert not spots(ship).passed


def test_a_box_on_the_threshold_may_fall_on_either_side(ship, monkeypatch):
    torch.manual_seed(7)
    with torch.no_grad():
        best = float(models.Spots()([data.Pictures()[2][0]])[0]["scores"][0])
    forward = models.Spots.forward

    def traced_with(offset):
        def shifted(self, images):
            self.threshold = best - 1e-7 + offset * torch._C._is_tracing()
            return forward(self, images)

        monkeypatch.setattr(models.Spots, "forward", shifted)
        return spots(ship)

    assert "lie on a tie" in traced_with(3e-7).text
    assert "has shape" in traced_with(1e-3).text


def test_the_cost_is_one_pass_and_samples_that_do_not_grow(ship, monkeypatch):
    seen = []
    alter_outputs(monkeypatch, lambda outputs: seen.append(len(outputs[0])) or outputs)
    fetch, fetched = data.Rows.__getitem__, []
    monkeypatch.setattr(data.Rows, "__getitem__", lambda s, i: fetched.append(i) or fetch(s, i))
    assert ship("Linear", rows(count=3000), only="trace").report["rows"] == 3000
    assert 3000 < sum(seen) < 3200
    assert len(fetched) == 3000 + 64 + 2 * 8  # Both sides read the evidence's rows.


def test_rows_and_outputs_are_not_kept(ship, monkeypatch):
    alive, most = weakref.WeakSet(), []
    fetch = data.Rows.__getitem__

    def watched(self, index):
        if index % 500 == 499:
            gc.collect()
            most.append(len(alive))
        alive.add((row := fetch(self, index))[0])
        return row

    monkeypatch.setattr(data.Rows, "__getitem__", watched)
    alter_outputs(monkeypatch, lambda outputs: alive.update(outputs) or outputs)
    assert ship("Linear", rows(count=1000), only="trace").passed
    assert len(most) == 2 and 64 <= max(most) < 100
