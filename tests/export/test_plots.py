"""What the gate's pass does with Classification's further metrics, and with its picture."""

import pytest

from trainrelay.export import launch
from trainrelay.export.plots import read_plots
from trainrelay.model_zoo._metrics.class_metrics import MacroF1


def test_run_gets_the_confusion_matrix_of_the_exported_step(project):
    context = project.train("train.steps=2")
    (best,) = launch.chosen_checkpoints(context)
    _, report = launch.export(context, best, "onnx")
    right = round(report["metrics"]["export"]["accuracy"] * report["rows"])
    pictures = read_plots(context.run.files, best.step)
    assert f">{right} of {report['rows']} right<" in pictures["confusion_matrix"]


@pytest.mark.parametrize(("monitored", "passes"), [("accuracy", True), ("f1", False)])
def test_f1_refuses_a_file_only_if_it_is_monitored(ship, monkeypatch, monitored, passes):
    values = iter(range(100))
    monkeypatch.setattr(MacroF1, "compute", lambda self: next(values))
    shipped = ship("Linear", "Rows", f"monitor.metric={monitored}", only="trace")
    assert shipped.passed == passes, shipped.text
    assert passes or "its f1 is" in shipped.text
