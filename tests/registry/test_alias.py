"""The ledger, on a real registry whose versions have no files."""

import json

import pytest
from mlflow import MlflowClient
from mlflow.tracking._tracking_service.utils import _get_store

from trainrelay.errors import Outage, UsageError
from trainrelay.registry import launch
from trainrelay.registry.alias import Alias, Move
from trainrelay.registry.request import VersionPromotion
from trainrelay.store.base import LEDGER_TAG
from trainrelay.store.mlflow.registered_model import RegisteredModel


@pytest.fixture
def alias(registry):
    for _ in range(4):
        registry.foreign()
    return Alias(registry.model, "champion")


def promote(alias, *versions):
    for version in versions:
        seen = alias.state()
        assert alias.move(seen, Move("promote", seen.holder, version, "better"))


def rollbacks(registry):
    """Where the alias goes, until there is nowhere left."""
    found = []
    while len(found) < 9:
        try:
            found.append(launch.roll_back(registry.name, "champion")["version"])
        except UsageError as error:
            assert "has no earlier champion" in str(error)
            break
        assert registry.champion() == found[-1]
    return found


def once_before(monkeypatch, owner, method, action):
    real = getattr(owner, method)

    def late(*args, **kwargs):
        monkeypatch.setattr(owner, method, real)
        action()
        return real(*args, **kwargs)

    monkeypatch.setattr(owner, method, late)


def fail():
    raise ConnectionError("reset")


def test_rollback_twice_goes_back_two_champions(registry, alias):
    promote(alias, 1, 2, 4)
    assert rollbacks(registry) == [2, 1]
    outcomes = [registry.outcome(version) for version in (1, 2, 3, 4)]
    assert outcomes == ["restored", "rolled_back", None, "rolled_back"]


def test_rolled_back_version_is_not_gone_back_to(registry, alias):
    promote(alias, 1, 2)
    alias.roll_back()
    promote(alias, 3)
    assert rollbacks(registry) == [1]


def test_version_that_was_champion_twice_is_rolled_back_for_good(registry, alias):
    promote(alias, 1, 2, 3, 2)
    assert rollbacks(registry) == [3, 1]


def test_rollback_passes_over_deleted_versions(registry, alias):
    promote(alias, 1, 2, 3, 4)
    for version in "34":
        registry.client.delete_model_version(registry.name, version)
    assert rollbacks(registry) == [2, 1]


def test_rollback_undoes_moves_by_hand_too(registry, alias):
    registry.model.set_alias("champion", 1)
    promote(alias, 2)
    registry.model.set_alias("champion", 3)
    assert alias.state().holder == 3
    assert rollbacks(registry) == [2, 1]


def test_each_alias_has_its_own_history(registry, alias):
    promote(alias, 1, 2)
    promote(Alias(registry.model, "staging"), 3, 4)
    assert rollbacks(registry) == [1]
    assert (registry.champion("staging"), registry.outcome(2, "staging")) == (4, None)


def test_move_loses_to_a_move_by_hand_since_the_decision(registry, alias):
    promote(alias, 1)
    seen = alias.state()
    registry.model.set_alias("champion", 2)
    assert not alias.move(seen, Move("promote", 1, 3, "better"))
    assert registry.champion() == 2


def test_only_one_of_two_entries_with_a_number_moves_the_alias(registry, alias, monkeypatch):
    once_before(monkeypatch, RegisteredModel, "record", lambda: promote(alias, 2))
    assert not alias.move(alias.state(), Move("promote", None, 1, "better"))
    assert (registry.champion(), [move.to for move in registry.moves()]) == (2, [2])


def test_slow_mover_puts_a_later_move_right(registry, alias, monkeypatch):
    once_before(monkeypatch, RegisteredModel, "set_alias", lambda: promote(alias, 2))
    promote(alias, 1)
    assert (registry.champion(), [move.to for move in registry.moves()]) == (2, [1, 2])


def test_move_that_is_repeated_after_an_outage_counts_once(registry, alias, monkeypatch):
    seen, move = alias.state(), Move("promote", None, 1, "better")
    once_before(monkeypatch, MlflowClient, "set_registered_model_alias", fail)
    with pytest.raises(Outage):
        alias.move(seen, move)
    assert alias.move(seen, move)
    assert (registry.champion(), len(registry.moves())) == (1, 1)


def test_unfinished_move_does_not_undo_a_later_one_by_hand(registry, alias, monkeypatch):
    promote(alias, 1)
    once_before(monkeypatch, MlflowClient, "set_registered_model_alias", fail)
    with pytest.raises(Outage):
        promote(alias, 2)
    registry.model.set_alias("champion", 3)
    assert alias.state().holder == registry.champion() == 3


def test_rollback_that_was_cut_short_and_repeated_goes_back_once(registry, alias, monkeypatch):
    promote(alias, 1, 2, 3)
    once_before(monkeypatch, MlflowClient, "set_registered_model_alias", fail)
    with pytest.raises(Outage):
        alias.roll_back()
    assert rollbacks(registry) == [2, 1]


def test_rollback_that_loses_a_race_changes_nothing(registry, alias, monkeypatch):
    promote(alias, 1, 2)
    once_before(monkeypatch, RegisteredModel, "record", lambda: promote(alias, 3))
    with pytest.raises(UsageError, match="to version 3 just now"):
        alias.roll_back()
    assert registry.champion() == 3


@pytest.mark.parametrize("character", ["😀", "\x01"])
def test_entry_with_a_long_reason_is_stored_whole(registry, alias, character):
    alias.move(alias.state(), Move("force", None, 1, character * 5000))
    entries = registry.model.entries()
    entry = json.loads(entries["move.champion.1"])
    assert entries.keys() == {"move.champion.1", "done.champion.1"}
    assert list(entry) == ["kind", "before", "to", "reason", "time", "user", "token"]
    assert entry["reason"] == character * 800
    assert Move.decode(json.dumps(entry | {"added_later": 1})) == registry.moves()[0]


def test_ledger_survives_deletion_and_is_replaced_after_a_purge(registry, alias):
    promote(alias, 1, 2)
    ledger = registry.client.get_registered_model(registry.name).tags[LEDGER_TAG]
    registry.client.delete_run(ledger)
    assert alias.roll_back().to == 1
    registry.client.delete_run(ledger)
    _get_store(registry.model.connection.uri)._hard_delete_run(ledger)  # as `mlflow gc` does
    promote(alias, 3)
    assert rollbacks(registry) == [1]


def test_model_made_again_under_its_name_has_no_history(registry, alias):
    promote(alias, 1, 2)
    registry.client.delete_registered_model(registry.name)
    registry.foreign()
    promote(alias, registry.foreign())
    assert rollbacks(registry) == []


@pytest.mark.parametrize(
    ("name", "version", "given", "message"),
    [
        ("nothing", 1, None, "there is no registered model nothing"),
        ("a/b", 1, None, "there is no registered model a/b"),
        (None, 9, None, "has no version 9"),
        (None, 10**30, None, "has no version 1000"),
        (None, 1, "latest", "the alias 'latest' should be letters"),
        (None, 1, "", "the alias '' should be letters"),
    ],
)
def test_bad_arguments_are_named(registry, alias, name, version, given, message):
    with pytest.raises(UsageError, match=message):
        launch.promote(VersionPromotion(name or registry.name, version, given, force=True))
