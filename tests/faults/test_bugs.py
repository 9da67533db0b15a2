import pytest

from tests.faults import scene
from tests.faults.scene import at, hooks, resumed_from
from trainrelay.errors import CodeError
from trainrelay.runs import lifecycle

BUGGY = """\
import tiny

class Report:
    def after_step(self, training):
        if training.step == 12:
            print(1 / 0)

class Points(tiny.Points):
    def __getitem__(self, index):
        if index == 17:
            print(1 / 0)
        return super().__getitem__(index)
"""
IN_DATA = "data.train={target: mine:Points, args: {noise: 0.1}}"


def mend(project):
    project.write("mine.py", BUGGY.replace("1 / 0", "1 / 1"))


def test_bug_fails_fast_with_its_traceback_and_resumes_once_mended(
    project, assert_unharmed, caplog, monkeypatch
):
    """Through the flow, so that the retries are Prefect's."""
    file = project.write("mine.py", BUGGY)
    overrides = hooks({"target": "mine:Report"}), "train.retries=50", "export.formats=[]"
    with pytest.raises(CodeError) as raised:
        project.flow(*overrides)
    lines = str(raised.value).splitlines()
    assert lines[0] == "ZeroDivisionError in step 12: division by zero"
    assert lines[2:4] == [f'  File "{file}", line 6, in after_step', "    print(1 / 0)"]
    assert resumed_from(project.run()) == [None, 10]
    assert scene.status(project.run()) == ("failed", "exception")
    mend(project)
    # Prefect replaces the root logger's handlers, pytest's too, when it first sets up logging.
    monkeypatch.setattr(lifecycle.log, "handlers", [caplog.handler])
    report = project.flows.resume()
    assert [each["resumed_from"] for each in report["attempts"]] == [None, 10, 10]
    assert f"{file} has changed since the run last used it" in caplog.text
    assert project.run().files.get("code/mine.py") == BUGGY.encode()
    assert project.run().files.get("code-2/mine.py") == file.read_bytes()
    assert_unharmed(project.run())


@pytest.mark.slow
def test_bug_in_a_loader_worker_fails_fast_too(project, assert_unharmed):
    project.write("mine.py", BUGGY)
    with pytest.raises(CodeError, match=r'mine.py", line 11, in __getitem__'):
        project.train(IN_DATA, "data.workers=1", "train.retries=50")
    assert len(resumed_from(project.run())) == 2
    mend(project)
    assert_unharmed(project.train(IN_DATA).run)


def test_same_exception_at_other_steps_is_retried(project, assert_unharmed):
    run = project.train(hooks(at(6, "fail"), at(12, "fail"), at(18, "fail"))).run
    assert resumed_from(run) == [None, 5, 10, 15]
    assert_unharmed(run)


def test_killed_trainer_is_a_retry_of_the_flows_task(project, assert_unharmed):
    kill = {"target": "trainrelay.model_zoo.faults:KillOnce", "args": {"step": 12}}
    report = project.flow(hooks(kill), "export.formats=[]")
    assert len(report["attempts"]) == 2
    assert_unharmed(project.run())
