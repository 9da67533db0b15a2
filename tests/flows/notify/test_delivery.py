"""Addresses, and what happens to a message on its way to them."""

import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks.nights.inbox import Inbox
from trainrelay.errors import CodeError, Interrupted, Outage, RecipeError, Refused, Superseded
from trainrelay.flows.notify import delivery
from trainrelay.flows.notify.failures import FailureNotifier
from trainrelay.flows.notify.message import Notice, decision_message
from trainrelay.flows.notify.receipts import HomeReceipts, deliver_once
from trainrelay.recipe.load import load
from trainrelay.registry.request import PromotionResult
from trainrelay.secrets import without_credentials


def fail(project, error, *overrides, id="one"):
    with pytest.raises(type(error)), FailureNotifier(id).watching() as notifier:
        notifier.use_recipe(load(project.recipe, overrides).recipe)
        raise error


@pytest.mark.parametrize("url", ["slack://T1/B2/s3cr3t", "${CHAT:-json://s3cr3t}", "x${CHAT}"])
def test_address_that_is_written_out_is_refused_and_not_quoted(project, url):
    with pytest.raises(RecipeError, match=r"only variables in notify\.urls") as refusal:
        load(project.recipe, [f'notify.urls=["{url}"]'])
    assert "s3cr3t" not in str(refusal.value)


@pytest.mark.parametrize(
    "section", ["slack://s3cr3t", "[slack://s3cr3t]", "{urls: [[x://s3cr3t]]}"]
)
def test_address_in_a_misshapen_section_is_not_quoted(project, section):
    with pytest.raises(RecipeError, match=r"notify.* should be") as refusal:
        load(project.recipe, [f"notify={section}"])
    assert "s3cr3t" not in str(refusal.value)


@pytest.mark.parametrize("address", ["pover://user@s3cr3t", "json://host/s3cr3t?token=abcdefgh"])
def test_address_is_masked_whole_although_a_part_is_a_credential_too(
    project, inbox, monkeypatch, address
):
    monkeypatch.setenv("CHAT", address)
    load(project.recipe)
    assert without_credentials(f"posting to {address}") == "posting to ***"


@pytest.mark.parametrize(
    ("addition", "overrides"),
    [("extends: moved.yaml", []), ("extends: ${BASE}", []), ("stages: 3", []), ("", ["seed"])],
)
def test_recipe_that_fails_before_it_is_validated_is_told(project, inbox, addition, overrides):
    project.write("recipe.yaml", project.recipe.read_text() + addition)
    fail(project, RecipeError(), *overrides)
    assert inbox.titles == ["tiny failed"]


def test_events_may_come_from_a_variable_also_without_a_valid_recipe(project, inbox):
    fail(project, RecipeError(), "notify.events=${EVENT:-failed}", "seed=many")
    assert inbox.titles == ["tiny failed"]


def test_receipts_of_the_home_and_of_the_run_add_up(project, inbox):
    places = [HomeReceipts("tiny", "one"), HomeReceipts("tiny", "two")]
    message = Notice("failed", "failed", "tiny failed", "down")
    places[1].write('{"failed": ["PAGER"]}')
    for reachable in (places[:1], places):
        deliver_once(["CHAT"], message, [], reachable)
    assert inbox.titles == ["tiny failed"]


def test_decline_against_another_champion_is_another_event():
    def key(reason, champion):
        result = PromotionResult("tiny", 5, "champion", False, reason, False, champion, {}, {}, {})
        return decision_message(result, 0).key

    # Once the version has been freed, a retry of its run knows only the reason.
    assert key("3 is better", 3) == key("3 is better", None) != key("4 is better", 4)


def test_address_is_masked_and_read_only_when_sending(project, inbox, monkeypatch):
    monkeypatch.delenv("CHAT")
    loaded = load(project.recipe)
    monkeypatch.setenv("CHAT", inbox.address)
    assert inbox.address not in f"{loaded.recipe} {loaded.yaml()}"
    assert without_credentials(f"posting to {inbox.address}") == "posting to ***"


def test_message_has_the_cause_without_its_traceback_or_credentials(project, inbox):
    cause = f"ValueError: no {inbox.address} for bad\udcff.csv"
    fail(project, CodeError(f"{cause}\nTraceback (most recent call last):\n  File ..."))
    (message,) = inbox.messages
    assert (message["title"], message["type"]) == ("tiny failed", "failure")
    assert message["message"].splitlines() == [
        r"ValueError: no *** for bad\udcff.csv",
        "",
        "MLflow: http://127.0.0.1:5000/#/experiments?workflowType=machine_learning",
    ]


def test_long_cause_leaves_room_for_the_link(project, inbox):
    fail(project, Refused("x" * 100_000))
    (message,) = inbox.messages
    assert len(message["message"]) < 2000 and "http://" in message["message"]


def test_only_the_chosen_events_are_sent_and_a_stop_is_none(project, inbox):
    fail(project, Interrupted(15))
    fail(project, Superseded("a later attempt has the run"))
    fail(project, Refused("it differs"), "notify.events=[failed]")
    assert inbox.messages == []
    fail(project, Refused("it differs"))
    assert inbox.titles == ["tiny: its export was refused"]


def test_retry_repeats_a_message_only_to_the_address_that_missed_it(
    project, inbox, monkeypatch, caplog
):
    both = 'notify.urls=["${CHAT}", "${PAGER}", "${UNSET}", "${MISTYPED}"]'
    with Inbox() as pager:
        monkeypatch.setenv("PAGER", pager.address)
        monkeypatch.setenv("MISTYPED", "slak://s3cr3t")
        pager.status = 500
        fail(project, Outage("down"), both)
        assert (len(inbox.messages), len(pager.messages)) == (1, 0)
        pager.status = 200
        for _ in range(2):
            fail(project, Outage("down"), both)
        assert (len(inbox.messages), len(pager.messages)) == (1, 1)
        fail(project, Outage("down"), both, id="two")
        assert (len(inbox.messages), len(pager.messages)) == (2, 2)
    assert "cannot notify ${PAGER} that tiny failed" in caplog.text and "500" in caplog.text
    assert "${UNSET} that tiny failed: that variable is not set" in caplog.text
    assert "${MISTYPED} that tiny failed: it holds no address" in caplog.text
    assert "s3cr3t" not in caplog.text and "T0K3N" not in caplog.text


def test_attempts_that_fail_at_once_send_one_message(project, inbox):
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda _: fail(project, Outage("down")), range(4)))
    assert inbox.titles == ["tiny failed"]


def test_service_that_never_answers_is_given_up(project, inbox, monkeypatch, caplog):
    monkeypatch.setattr(delivery, "SEND_SECONDS", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("CHAT", f"json://127.0.0.1:{silent.getsockname()[1]}/?rto=3600")
        fail(project, Outage("down"))
    assert "no answer in 0.2 s" in caplog.text


def test_message_goes_out_although_the_home_cannot_be_made(project, inbox):
    project.home.write_text("a file")
    fail(project, Outage("down"))
    assert inbox.titles == ["tiny failed"]
