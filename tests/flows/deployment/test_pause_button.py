import pytest
from prefect import get_client, states

from trainrelay import flows
from trainrelay.flows.deployment.pause_button import notice_pause, was_paused
from trainrelay.flows.deployment.recovery import UNRESPONSIVE

START = [states.Scheduled(), states.Pending(), states.Running()]
QUESTION = states.Suspended(state_details={"run_input_keyset": {"response": "key"}})


@pytest.mark.parametrize(
    ("later", "paused"),
    [
        ([], False),
        ([states.Suspended()], True),
        ([states.Paused()], True),
        ([states.Suspended(), states.Scheduled(name="Resuming")], True),
        ([states.Suspended(), states.Failed()], True),
        ([states.Suspended(), states.Scheduled(name="Resuming"), states.Pending()], False),
        ([QUESTION], False),
        ([QUESTION, states.Scheduled(name="Resuming")], False),
        ([states.Paused(name=UNRESPONSIVE)], False),
    ],
)
def test_only_a_pause_by_hand_stops_the_present_process(later, paused):
    assert was_paused(START + later) == paused


@pytest.mark.parametrize("pause", [states.Paused, states.Suspended])
def test_pause_loses_its_timeout_and_becomes_one_that_resume_starts_again(prefect_url, pause):
    with get_client(sync_client=True) as client:
        id = client.create_flow_run(flows.run, state=states.Running()).id
        assert not notice_pause(client, id)
        client.set_flow_run_state(id, pause(timeout_seconds=600), force=True)
        assert notice_pause(client, id) and notice_pause(client, id)
        *_, pressed, lasting = client.read_flow_run_states(id)
    assert pressed.state_details.pause_timeout and not lasting.state_details.pause_timeout
    assert lasting.state_details.pause_reschedule
