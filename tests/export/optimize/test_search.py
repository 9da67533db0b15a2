"""Which file ships. No test depends on a clock: each says how fast the candidates are."""

import json
import logging
import math

import numpy as np
import onnx
import pytest
import torch

from tests.export.optimize import taught
from trainrelay.export import report_text
from trainrelay.export.formats import onnx as onnx_format
from trainrelay.export.optimize import methods, search
from trainrelay.export.optimize.answers import changed_answers
from trainrelay.export.optimize.sensitivity import fewest_layers
from trainrelay.export.optimize.validation import _drop

TAUGHT = "tests.export.optimize.taught"
INT8 = "dynamic_int8", "static_int8", "weight_only_int8"


@pytest.fixture
def speeds(monkeypatch):
    """By method, the speedup in each round. Any other is as fast as full precision."""
    speeds = {}

    def speedups(_, candidate):
        return np.resize(speeds.get(candidate.method.name, 1.0), 8).tolist()

    monkeypatch.setattr(search.CandidateSearch, "_speedups", speedups)
    monkeypatch.setattr(search.timing, "_ENOUGH", [(3, 0)])
    monkeypatch.setattr(search, "_FEWEST_SECONDS", math.inf)
    return speeds


@pytest.fixture
def optimized(ship, speeds):
    def optimized(model="dense", *overrides, fastest=None, only="trace", **settings):
        speeds.update({fastest: 3.0} if fastest else {})
        teacher = model if model == "convolutional" else "dense"
        parts = [f"model.target={TAUGHT}:{model}"]
        for seed, key in enumerate(("train", "val")):
            rows = {"target": f"{TAUGHT}:Rows", "args": {"teacher": teacher, "seed": seed}}
            parts.append(f"data.{key}={json.dumps(rows)}")
        settings = {"max_drop": 0.02} | settings
        shipped = ship("Any", "Rows", *parts, *overrides, only=only, optimize=settings)
        assert shipped.passed, shipped.text
        return shipped

    return optimized


def candidates(shipped):
    """Of a method that was mended, the mended one."""
    return {each["method"]: each for each in shipped.report["optimization"]["candidates"]}


def accuracy(shipped, teacher="dense"):
    return taught.accuracy(lambda rows: shipped.run([rows])[0], taught.Rows(teacher, seed=1))


def operations(shipped):
    return [node.op_type for node in onnx.load(shipped.folder / "model.onnx").graph.node]


@pytest.mark.parametrize("only", ["trace", "dynamo"])
def test_the_fastest_ships_and_the_report_has_every_candidate(optimized, speeds, only):
    speeds["dynamic_int8"] = 2.0
    handlers = list(logging.getLogger().handlers)
    shipped = optimized("convolutional", fastest="static_int8", only=only)
    found, size = candidates(shipped), (shipped.folder / "model.onnx").stat().st_size
    assert shipped.report["optimized"] == shipped.metadata["optimized"]
    assert shipped.report["optimized"] == {
        "method": "static_int8",
        "speedup": 3.0,
        "size_ratio": size / found["full_precision"]["bytes"],
        "metric_drop": pytest.approx(1 - accuracy(shipped, "convolutional")),
    }
    assert shipped.report["bytes"] == size and "QuantizeLinear" in operations(shipped)
    assert shipped.metadata["metrics"] == found["static_int8"]["metrics"]
    assert {name: each["reason"] for name, each in found.items()} == {
        "full_precision": "static_int8 is faster",
        "fused": "it is not clearly faster than full precision",
        "dynamic_int8": "static_int8 is faster",
        "static_int8": "no other that keeps accuracy is faster",
        "weight_only_int8": "it is not clearly faster than full precision",
        "fp16": "not tried: it needs the CUDA provider",
    }
    del found["fp16"]
    assert all(x["bytes"] and x["latency_ms"] and x["metrics"]["accuracy"] for x in found.values())
    [given], [answer] = shipped.session.get_inputs(), shipped.session.get_outputs()
    assert (given.shape, answer.shape) == (["batch", 96], ["batch", 3])
    page, hardware = (
        report_text.markdown(shipped.report),
        shipped.report["optimization"]["hardware"],
    )
    assert report_text.escape_markdown(hardware) in page and "| weight_only_int8 |" in page
    assert logging.getLogger().handlers == handlers


def test_full_precision_ships_unless_a_candidate_is_clearly_better(optimized, speeds):
    speeds.update(static_int8=1.05, dynamic_int8=[0.9, 2.0, 2.0])
    shipped = optimized()
    assert "optimized" not in shipped.report and "optimized" not in shipped.metadata
    assert "ships in full precision, since no candidate is clearly faster" in shipped.text
    assert set(operations(shipped)) == {"Gemm", "Relu"}


def test_the_goal_size_takes_the_smallest_however_slow(optimized):
    shipped = optimized("convolutional", fastest="dynamic_int8", goal="size")
    sizes = [each["bytes"] for each in candidates(shipped).values() if each["bytes"]]
    assert shipped.report["bytes"] == min(sizes) and shipped.report["optimized"]["size_ratio"] < 0.4


@pytest.mark.parametrize("method", ["dynamic_int8", "static_int8"])
def test_layers_with_outliers_stay_in_full_precision(optimized, method):
    shipped = optimized("dense", "model.args.outliers=[4, 10]", fastest=method)
    report = shipped.report["optimization"]
    whole, mended = (each for each in report["candidates"] if each["method"] == method)
    assert whole["metric_drop"] > 0.2 and "and max_drop is 0.02" in whole["reason"]
    assert mended["ships"] and sorted(mended["full_precision_layers"]) == ["model.10", "model.4"]
    assert accuracy(shipped) >= 0.98 and shipped.report["optimized"]["size_ratio"] < 0.65
    assert 2 <= len(report["trials"]) <= report["max_trials"]


@pytest.mark.parametrize("trials", [0, 1])
def test_the_search_stops_at_its_budget(optimized, trials):
    outliers = "model.args.outliers=[2, 4, 6, 8, 10]"
    shipped = optimized("dense", outliers, fastest="static_int8", trials=trials)
    assert len(shipped.report["optimization"]["trials"]) == trials
    assert "optimized" not in shipped.report and accuracy(shipped) == 1


@pytest.mark.parametrize("objective", [(), [f"objective.target={TAUGHT}:Error"]])
def test_the_drop_has_an_interval_and_the_share_of_changed_answers(optimized, objective):
    outliers = "model.args.outliers=[4]"
    shipped = optimized("dense", outliers, *objective, fastest="static_int8", max_drop=1)
    drop = 1 - accuracy(shipped)
    assert drop > 0.1 and shipped.report["optimized"]["metric_drop"] == pytest.approx(drop)
    assert candidates(shipped)["static_int8"]["changed_answers"] == pytest.approx(drop)
    low, high = shipped.report["optimization"]["drop_interval"]
    assert (high - low) / 2 == pytest.approx(2 * (drop * (1 - drop) / 120) ** 0.5, rel=0.5)
    assert (high + low) / 2 == pytest.approx(drop) and "95% interval" in shipped.text


@pytest.mark.parametrize("method", ["dynamic_int8", "static_int8"])
def test_int8_cannot_saturate_without_vnni(optimized, method):
    shipped = optimized("saturating", fastest=method, max_drop=1)
    graph = onnx.load(shipped.folder / "model.onnx").graph
    [weights] = [x for x in map(onnx.numpy_helper.to_array, graph.initializer) if x.size == 288]
    assert weights.dtype == np.int8 and 2 * 255 * int(abs(weights).max()) < 2**15
    [sums] = shipped.run([torch.full((4, 96), 3.0)])
    torch.testing.assert_close(sums, torch.full((4, 3), 288.0), rtol=0.02, atol=0)


def test_calibration_takes_training_rows(optimized):
    shifted = f"data.train={{target: '{TAUGHT}:shifted'}}", "data.train.args=null"
    found = candidates(optimized("dense", *shifted))
    assert found["static_int8"]["metric_drop"] > 0.2 > found["dynamic_int8"]["metric_drop"]


def test_a_stream_is_calibrated_on_and_max_rows_bounds_the_rows(optimized, monkeypatch):
    monkeypatch.setattr(taught, "shifted", lambda: iter(list(taught.Rows())))
    stream = f"data.train={{target: '{TAUGHT}:shifted'}}", "data.train.args=null"
    shipped = optimized("dense", *stream, "export.max_rows=40", fastest="static_int8", max_drop=1)
    assert shipped.report["optimized"]["method"] == "static_int8"
    assert shipped.report["rebuilt_metrics"] is None and shipped.metadata["metrics"] == {}


def test_sequences_keep_their_dynamic_axes(ship, speeds):
    speeds["dynamic_int8"] = 2.0
    model = f"model.target={TAUGHT}:Recurrent"
    shipped = ship("Any", "Sentences", model, collate="pad", only="trace", optimize={"max_drop": 1})
    found = candidates(shipped)
    assert all(found[name]["metrics"] for name in ("fused", *INT8))
    assert "DynamicQuantizeLSTM" in operations(shipped) and shipped.metadata["batch_dependent"]
    assert found["dynamic_int8"]["metric_drop_alone"] is not None
    shipped.assert_right(tolerance=0.1, longest=30)


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (
            lambda x, y: y / 0 if len(x) == 7 else y,
            "output is not finite on inputs of shape [7, 96]",
        ),
        (lambda x, y: y[:8], "output has shape [8, 3], not [17, 3]"),
        (lambda x, y: -y if len(x) == 7 else y, "output is far from the full-precision one"),
        (lambda x, y: y[99] if len(x) == 1 else y, "IndexError"),
    ],
)
def test_a_candidate_must_work_at_each_checked_size(optimized, monkeypatch, spoil, reason):
    run = search.run_on_tensors
    monkeypatch.setattr(search, "run_on_tensors", lambda file, x: [spoil(x[0], run(file, x)[0])])
    shipped = optimized(fastest="static_int8")
    assert "optimized" not in shipped.report
    assert reason in candidates(shipped)["static_int8"]["reason"]


def test_an_output_that_the_metric_does_not_read_is_kept_too(optimized):
    shipped = optimized("TwoHeads", fastest="static_int8")
    whole, mended = shipped.report["optimization"]["candidates"][3:5]
    assert whole["metric_drop"] <= 0.02 and "is off by more than 25%" in whole["reason"]
    assert mended["ships"] and mended["full_precision_layers"] == ["model.side.4"]
    shipped.assert_right_on(taught.Rows(seed=1).rows, tolerance=0.3)


def test_a_tensor_that_an_int8_layer_reads_stays_exact_for_its_other_readers(optimized):
    shipped = optimized("WithFeatures", fastest="static_int8", max_drop=1)
    assert shipped.report["optimized"]["method"] == "static_int8"
    rows = 10 * torch.randn(5, 96)
    _, features, residual = shipped.run([rows])
    torch.testing.assert_close([features, residual], [rows.tanh() + rows, rows.tanh() + 2 * rows])


def test_a_stream_that_gives_another_order_on_each_pass_hides_no_drop(optimized):
    stream = f"data.val={{target: '{TAUGHT}:Reshuffled'}}", "data.val.args=null"
    shipped = optimized(
        "dense", "model.args.outliers=[4]", *stream, fastest="static_int8", trials=0
    )
    assert "optimized" not in shipped.report
    assert candidates(shipped)["static_int8"]["metric_drop"] > 0.1
    assert candidates(shipped)["fused"]["metric_drop"] == 0


def test_max_changed_bounds_the_share_of_changed_answers(optimized):
    outliers = "model.args.outliers=[4]"
    shipped = optimized("dense", outliers, fastest="static_int8", max_drop=1, max_changed=0.02)
    whole, mended = shipped.report["optimization"]["candidates"][3:5]
    assert "of the answers change, and max_changed is 0.02" in whole["reason"]
    assert mended["ships"] and mended["changed_answers"] <= 0.02


def test_when_time_runs_out_the_fastest_has_been_scored_and_no_other_ships(
    optimized, speeds, monkeypatch
):
    def has_time(self):
        return not any(each.measured for each in self.candidates)

    monkeypatch.setattr(search.CandidateSearch, "_has_time", has_time)
    speeds["fused"] = 2.0
    shipped = optimized("dense", "model.args.outliers=[4]", fastest="static_int8", max_seconds=9)
    found = candidates(shipped)
    assert "optimized" not in shipped.report and shipped.report["optimization"]["trials"] == []
    assert found["static_int8"]["metric_drop"] > 0.1 and found["fused"]["speedup"] == 2
    assert "not scored: the search has used its 9 s" in found["fused"]["reason"]


def test_a_drop_of_exactly_max_drop_is_within_it():
    old, new = (float(np.float32(right) / 200) for right in (181, 180))
    assert abs(old - new) != 0.005 and _drop(old, new, "max") == 0.005 == _drop(new, old, "min")
    assert _drop(1e-9, 1.5e-9, "min") == pytest.approx(5e-10)


def test_a_candidate_that_fails_does_not_stop_the_next_best(optimized, speeds, monkeypatch):
    def renaming(self, layers):
        (model := self.source.copy()).graph.output[0].name = "other"
        return model

    monkeypatch.setattr(methods.StaticInt8, "convert", renaming)
    speeds["fused"] = 1.5
    shipped = optimized(fastest="static_int8")
    assert shipped.report["optimized"]["method"] == "fused"
    assert "inputs or outputs have changed" in candidates(shipped)["static_int8"]["reason"]
    shipped.assert_right_on(torch.randn(5, 96))


def test_fp16_keeps_the_interface(optimized, monkeypatch):
    """It is forced onto the CPU, which shows that the file is sound and nothing of its speed."""
    monkeypatch.setattr(methods.Fp16, "why_not_tried", lambda _: None)
    shipped = optimized(fastest="fp16")
    assert shipped.report["optimized"]["size_ratio"] == pytest.approx(0.5, abs=0.05)
    shipped.assert_right_on(torch.randn(5, 96), tolerance=1e-2)


def test_weights_in_a_second_file(optimized, monkeypatch):
    monkeypatch.setattr(onnx_format, "ONE_FILE_BYTES", 1000)
    shipped = optimized(fastest="static_int8")
    assert all(candidates(shipped)[name]["metrics"] for name in ("fused", *INT8))
    assert set(shipped.report["files"]) == {"model.onnx", "model.onnx.data", "metadata.json"}
    assert shipped.report["optimized"]["size_ratio"] < 0.5 and accuracy(shipped) >= 0.98


def test_other_formats_are_left_as_they_are(ship):
    formats = ["onnx", "torchscript"]
    shipped = ship("Linear", format="torchscript", formats=formats, optimize="size")
    assert shipped.passed and "optimization" not in shipped.report


@pytest.mark.parametrize("count", [1, 2, 3, 20, 74])
def test_bisection_finds_the_fewest_layers_and_never_all(count):
    for needed in range(1, count + 1):
        found = fewest_layers(count, 12, lambda kept, needed=needed: kept >= needed)
        assert found == (needed if needed < count else None)


def test_an_answer_is_a_best_class_or_a_number():
    scores = torch.tensor([[1.0, 2.0], [1.0, 1.1]])
    assert changed_answers(scores, scores + torch.tensor([0.5, 0])).tolist() == [False, True]
    masks = scores.T.reshape(1, 2, 1, 2)
    assert changed_answers(masks, masks.flip(1)).tolist() == [[[True, True]]]
    assert changed_answers(torch.ones(2), torch.tensor([1.001, 1.1])).tolist() == [False, True]
    assert changed_answers(torch.ones(2, 4), torch.ones(3, 4)).all()


def test_the_labels_tell_what_an_answer_is():
    wanted, got = torch.tensor([[-1.0, 2.0], [3.0, 0.1]]), torch.tensor([[-1.0, 3.0], [3.0, -0.1]])
    numbers, flags = torch.full((2, 2), 7.5), torch.eye(2)
    assert changed_answers(wanted, got, numbers).tolist() == [[False, True], [False, True]]
    assert changed_answers(wanted, got, flags).tolist() == [[False, False], [False, True]]
    assert changed_answers(wanted.sigmoid(), got.sigmoid(), flags).sum() == 1
    tagged, tags = torch.rand(4, 3, 9), torch.zeros(4, 9, dtype=torch.long)
    assert changed_answers(tagged, tagged, tags).shape == tags.shape
    assert changed_answers(tagged.mT, tagged.mT, tags).shape == tags.shape
