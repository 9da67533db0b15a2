import signal

import pytest
from prefect.exceptions import TerminationSignal

from trainrelay.flows.server import hosted_flow
from trainrelay.runs.retries import RetryPolicy
from trainrelay.tasks.decorator import task


@pytest.mark.parametrize("when", ["in the work", "between two tries"])
def test_signal_ends_a_task_without_a_crash_and_still_ends_its_flow(
    prefect_url, caplog, monkeypatch, when
):
    def stop(*_):
        signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(RetryPolicy, "for_task", lambda _: RetryPolicy(3, restored=stop))

    @task(task_run_name="work")
    def work():
        if when == "in the work":
            stop()
        raise ValueError

    @hosted_flow.flow
    def stopped():
        with pytest.raises(TerminationSignal):
            work()

    stopped()
    assert "Finished in state" in caplog.text and "Crash" not in caplog.text
