import json
import signal
from contextlib import nullcontext

import pytest

from tests.faults.scene import status
from trainrelay import errors
from trainrelay.runs import report


@pytest.mark.parametrize(
    ("error", "expected", "in_mlflow"),
    [
        (None, ("finished", None), "FINISHED"),
        (errors.Diverged("nan"), ("failed", "diverged"), "FAILED"),
        (errors.Refused("wrong"), ("refused", "refused"), "FAILED"),
        (errors.Interrupted(signal.SIGTERM), ("interrupted", "interrupted"), "KILLED"),
        (KeyboardInterrupt(), ("interrupted", "interrupted"), "KILLED"),
        (ValueError("é" * 9000), ("failed", "exception"), "FAILED"),
    ],
)
def test_status_is_true_after_each_ending(project, error, expected, in_mlflow):
    store = project.use_mlflow()
    context = project.open()
    with pytest.raises(type(error)) if error else nullcontext(), context.tracked():
        assert status(context.run) == ("running", None)
        if error:
            raise error
    assert status(context.run) == expected
    with store.connection.to("read the run") as client:
        assert client.get_run(context.run.run_id).info.status == in_mlflow


@pytest.mark.parametrize("error", [None, errors.Damaged("pruned"), errors.Killed("killed")])
def test_superseded_attempt_writes_no_status_and_blames_nothing_else(project, error):
    older, newer = project.open(), project.open()
    with pytest.raises(errors.Superseded), older.tracked():
        older.claim()
        newer.claim()
        if error:
            raise error
    assert status(newer.run) == ("running", None)


def test_report_has_the_same_keys_at_every_point(project):
    fresh = report.describe(project.open().run)
    assert (fresh["step"], fresh["attempts"], fresh["checkpoints"]) == (0, [], [])
    done = report.describe(project.train().run)
    assert fresh.keys() == done.keys() == report.empty_report().keys()
    assert json.loads(json.dumps(done, allow_nan=False)) == done
    assert (done["step"], [each["resumed_from"] for each in done["attempts"]]) == (21, [None])
    assert sum(each["best"] for each in done["checkpoints"]) == 1
    assert done["metrics"].keys() == {"accuracy", "loss", "f1", "auroc"}
