"""A run whose process was killed gets its outcome from the state of its flow run."""

import pytest
from prefect import get_client, states

from trainrelay.flows import outcomes
from trainrelay.flows.links import FLOW_RUN_TAG
from trainrelay.store.status import RunOutcome, mark_running, read_status, record_outcome


@pytest.fixture
def client(prefect_url):
    with get_client(sync_client=True) as client:
        yield client


@pytest.fixture
def crashed(project, client):
    """A flow run that has crashed, and its run, which still says that it is running."""
    id = client.create_flow_run(project.flows.run, state=states.Crashed(message="No memory.")).id
    run = project.store.open("tiny", str(id))
    run.set_tags({FLOW_RUN_TAG: str(id)})
    mark_running(run)
    return id, run


def test_giving_up_fails_a_run_that_its_crash_had_marked_as_interrupted(client, crashed):
    id, run = crashed
    outcomes.record_killed_runs(client)
    assert read_status(run.info()) == RunOutcome.because(
        "interrupted", "killed", "its flow run is Crashed. No memory."
    )
    assert outcomes.record_end(id, states.Failed(message="It crashed twice.")) == run
    assert read_status(run.info()) == RunOutcome.because(
        "failed", "killed", "its flow run is Failed. It crashed twice."
    )


def test_giving_up_during_an_approval_leaves_the_run_finished(client, crashed):
    id, run = crashed
    record_outcome(run, RunOutcome("finished"))
    outcomes.record_end(id, states.Failed())
    assert read_status(run.info()) == RunOutcome("finished")
