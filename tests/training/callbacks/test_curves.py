import statistics

import pytest
from mlflow import MlflowClient

from tests.training.support import assert_exact, key, own, scheduler, steps, values


def test_mlflow_has_one_point_a_step_although_a_resume_repeats_steps(project):
    overrides = (scheduler("StepLR", step_size=10),)
    straight = project.train(*overrides, id="straight").run
    store = project.use_mlflow()
    # With no checkpoint since step 7, the points up to 13 are stored and then trained again.
    hooks = key("train.hooks", [own("FlushAndKill", step=13)])
    run = project.train(*overrides, hooks, "checkpoint.every.steps=7").run
    client = MlflowClient(store.connection.uri)
    names = {n for n in client.get_run(run.run_id).data.metrics if not n.startswith("system/")}
    validated = {f"val/{name}" for name in ("accuracy", "loss", "f1", "auroc")}
    assert names == {"train/loss", "train/lr", *validated}
    for name in names:
        points = sorted((p.step, p.value) for p in client.get_metric_history(run.run_id, name))
        assert points == list(zip(steps(straight, name), values(straight, name), strict=True))


def test_a_long_run_logs_means_which_a_resume_does_not_change(project):
    overrides = "train.steps=600", "monitor.every.steps=8", "monitor.patience=1"
    scores = key("objective", own("Scripted", scores=[1, 0]))
    run = assert_exact(project, *overrides, scores, at=[4])
    each = values(project.train("train.steps=16").run, "train/loss")
    assert steps(run, "train/loss") == [3, 6, 9, 12, 15, 16]
    means = [statistics.fmean(each[start : start + 3]) for start in range(0, 16, 3)]
    assert values(run, "train/loss") == pytest.approx(means)
