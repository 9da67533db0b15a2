"""A promotion that waits for a person: where its answer is, and a plain run that asks."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from uuid import UUID, uuid4

import pytest
from prefect import get_client, states

from trainrelay.errors import TrainrelayError
from trainrelay.flows.approval import find_open_question, reconcile
from trainrelay.registry.approval_requests import ApprovalRequest, read_requests, write_requests
from trainrelay.runs.report import describe
from trainrelay.store.mlflow.client import Connection
from trainrelay.store.mlflow.registered_model import RegisteredModel

START = [states.Scheduled(), states.Pending(), states.Running()]
KEY = "promote-2-over-1"


def asked(key):
    keys = {"response": key, "schema": "", "description": ""}
    return states.Suspended(pause_key=key, state_details={"run_input_keyset": keys})


@pytest.mark.parametrize(
    ("history", "answer"),
    [
        ([], None),
        ([asked(KEY)], KEY),  # as release 0.1.0 asked
        ([asked(f"{KEY}-at-3"), *START, states.Crashed()], f"{KEY}-at-3"),
        ([asked(f"{KEY}-at-3"), *START, states.Suspended()], f"{KEY}-at-3"),
        ([asked(f"{KEY}-at-3"), *START, states.Failed()], f"{KEY}-at-3"),
        ([asked(f"{KEY}-at-3"), *START, asked(f"{KEY}-at-7")], f"{KEY}-at-7"),
        ([asked(f"{KEY}-at-3"), *START, states.Cancelled()], None),
        ([asked(f"{KEY}-at-3"), *START, states.Completed()], None),
        ([asked(f"{KEY}0-at-3")], None),
    ],
)
def test_answer_outlives_a_crash_but_not_a_cancel_or_its_use(history, answer):
    found = find_open_question(START + history + START, KEY)
    assert (found and found["response"]) == answer


def test_plain_run_stops_waiting_when_it_is_cancelled_and_a_resume_asks_again(project):
    def when_asked(act):
        deadline = time.monotonic() + 300
        with get_client(sync_client=True) as client:
            while not (asking := [each for each in read_requests(model, 1) if asks(client, each)]):
                assert time.monotonic() < deadline
                time.sleep(0.2)
            act(client, id := UUID(asking[0].flow_run))
        return id

    def asks(client, request):
        path = f"/flow_runs/{request.flow_run}/input/filter"
        return client.request("POST", path, json={"prefix": "paused"}).json()

    def cancel(client, id):
        client.set_flow_run_state(id, states.Cancelling())

    def approve(client, id):
        client.resume_flow_run(id, {"approve": "yes"})

    resume, model = project.flows.resume, RegisteredModel(Connection.from_environment(), "tiny")
    with ThreadPoolExecutor(1) as person, get_client(sync_client=True) as client:
        cancelled = person.submit(copy_context().run, when_asked, cancel)
        with pytest.raises(TrainrelayError, match="cancelled in Prefect"):
            project.flow("promote.approval=true")
        assert client.read_flow_run(cancelled.result()).state.is_cancelled()
        assert "approval was cancelled" in describe(project.run())["reason"]
        assert model.tags(1)["trainrelay.outcome.champion"] == "cancelled"

        person.submit(copy_context().run, when_asked, approve)
        assert resume("one")["promoted"]
    assert read_requests(model, 1) == []

    # A deleted flow run has ended too, but one that another Prefect server runs may still wait.
    elsewhere = ApprovalRequest("champion", str(uuid4()), str(uuid4()))
    with get_client(sync_client=True) as client:
        own_flow = str(client.read_flow_run(cancelled.result()).flow_id)
        write_requests(model, 1, [ApprovalRequest("champion", str(uuid4()), own_flow), elsewhere])
        reconcile(client)
    assert read_requests(model, 1) == [elsewhere]
