import json
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from tests.registry.jobs import kill_next_job
from tests.registry.user_code import Points
from trainrelay.errors import CodeError, Damaged, Killed, UsageError
from trainrelay.registry import launch
from trainrelay.registry.request import RunPromotion
from trainrelay.runs.report import describe

pytestmark = pytest.mark.xdist_group("registry")


def accuracy(registry, run):
    data = Points(run)
    guesses = (data.points @ registry.weight_of(run).T).argmax(1)
    return pytest.approx((guesses == data.labels).float().mean().item())


def test_better_version_wins_and_the_decision_is_on_it(registry):
    assert registry.ship("fair").promoted
    assert not registry.ship("poor").promoted
    outcome = registry.ship("best", "promote.require={size_mb: {max: 1}}", "promote.min_gain=0.01")
    assert (outcome.version, outcome.promoted, registry.champion()) == (3, True, 3)
    assert [registry.outcome(each) for each in (1, 2, 3)] == ["promoted", "declined", "promoted"]
    decision = registry.decision(3)
    figures, theirs = decision.pop("figures"), decision.pop("champion_figures")
    comparison = {key: decision.pop(key) for key in outcome.comparison if key != "monitor"}
    assert (comparison["rows"], comparison["gain"]) == (
        40,
        figures["accuracy"] - theirs["accuracy"],
    )
    assert decision == {
        "promoted": True,
        "forced": False,
        "reason": outcome.reason,
        "time": decision["time"],
        "champion": 1,
        "monitor": {"metric": "accuracy", "mode": "max"},
        "require": {"size_mb": {"max": 1}},
        "min_gain": 0.01,
    }
    assert (figures["accuracy"], theirs["accuracy"]) == (1, accuracy(registry, "fair"))
    assert figures["size_mb"] == (registry.folder(3) / "model.onnx").stat().st_size / 1e6
    assert figures["latency_ms"] > 0
    assert (outcome.champion, outcome.figures, outcome.champion_figures) == (1, figures, theirs)


@pytest.mark.slow
def test_both_are_scored_on_the_data_as_it_is_now(registry, monkeypatch):
    registry.ship("best")
    assert not registry.ship("poor").promoted
    monkeypatch.setenv("POINTS", "drifted")
    assert registry.promote(2).promoted
    decision = registry.decision(2)
    assert decision["figures"]["accuracy"] == accuracy(registry, "poor")
    assert decision["champion_figures"]["accuracy"] == accuracy(registry, "best")
    assert describe(registry.project.run("poor"))["promoted"]


def test_unmet_requirements_decline_until_the_recipe_changes(registry):
    bounds = "promote.require={accuracy: {min: 0.99}, latency_ms: {max: 0}, size_mb: {max: 0}}"
    reason = registry.ship("fair", bounds).reason
    assert [part.split()[0] for part in reason.split("; ")] == ["accuracy", "latency_ms", "size_mb"]
    assert registry.champion() is None
    assert registry.ship("fair").promoted
    assert registry.versions() == [registry.champion()]


def test_same_weights_tie(registry):
    registry.ship("fair", "promote.alias=other")
    tags, source = registry.model.tags(1), f"models:/{registry.name}/1"
    registry.client.create_model_version(registry.name, source, tags=tags)
    registry.model.set_alias("champion", 2)
    assert "ties with version 2" in registry.promote(1, "champion").reason
    assert (registry.champion(), registry.outcome(1, "other")) == (2, "promoted")


@pytest.mark.parametrize(
    ("run", "change"), [("renamed", "classes[1] changed"), ("masked", "inputs changed")]
)
@pytest.mark.slow
def test_changed_contract_declines_and_force_is_recorded(registry, run, change):
    registry.ship("poor")
    declined = registry.ship(run)
    assert change in declined.reason
    assert (declined.promoted, registry.champion()) == (False, 1)
    forced = registry.promote(2, force=True)
    assert forced.reason == f"forced, although {declined.reason}"
    assert (registry.champion(), registry.outcome(2)) == (2, "forced")
    assert registry.decision(2)["forced"]
    assert {"accuracy", "loss"} < registry.decision(2)["figures"].keys()
    assert (registry.moves()[-1].kind, registry.moves()[-1].reason) == ("force", forced.reason)


def test_champion_that_cannot_be_scored_stays(registry):
    registry.ship("poor")
    registry.register("best")
    folder = registry.folder(1)

    def reason():
        outcome = registry.promote(2)
        assert not outcome.promoted
        assert registry.champion() != 2
        return outcome.reason

    (folder / "model.onnx").write_bytes((registry.folder(2) / "model.onnx").read_bytes())
    assert (
        reason() == "version 1 cannot be scored: its model.onnx is not the file that was validated"
    )
    metadata = json.loads((folder / "metadata.json").read_text())
    (folder / "metadata.json").write_text(json.dumps(metadata | {"classes": None}))
    assert "its metadata.json is not the file" in reason()
    shutil.rmtree(folder)
    assert "version 1 cannot be scored: its files are gone" in reason()
    registry.model.set_alias("champion", registry.foreign())
    assert reason() == "version 3 cannot be scored: it was not registered by trainrelay"
    registry.client.delete_model_version(registry.name, "3")  # its alias goes with it
    assert registry.promote(2).promoted


def test_damaged_challenger_is_declined(registry):
    context, version = registry.register("best")
    (registry.folder(version) / "model.onnx").unlink()
    outcome = launch.promote(RunPromotion(context, version))
    assert outcome.reason == "it cannot be scored: its model.onnx is missing"
    assert registry.champion() is None


def test_failing_data_is_a_failure_and_no_verdict(registry, monkeypatch):
    context, version = registry.register("best")
    monkeypatch.setenv("POINTS", "unreachable")
    with pytest.raises(CodeError, match="out of reach"):
        launch.promote(RunPromotion(context, version))
    forced = registry.promote(version, "spare", force=True)
    assert forced.reason.endswith("cannot be scored: ConnectionError: the data is out of reach")
    monkeypatch.delenv("POINTS")
    assert launch.promote(RunPromotion(context, version)).promoted


def test_force_needs_neither_the_run_nor_its_code(registry):
    context, _ = registry.register("best", "promote.alias=live")
    registry.client.delete_run(context.run.run_id)
    try:
        with pytest.raises(UsageError, match="add --force"):
            registry.promote(1)
        assert "no trainrelay run" in registry.promote(1, force=True).reason
    finally:
        registry.client.restore_run(context.run.run_id)
    assert (registry.champion("live"), registry.outcome(1, "live")) == (1, "forced")

    code = registry.project.folder / "user_code.py"
    original = code.read_text()
    try:
        code.write_text("import a_library_that_is_gone")
        reason = registry.promote(1, "old", force=True).reason
        assert reason.startswith("accuracy 1,")  # by the code that its run stored
    finally:
        code.write_text(original)
    assert registry.champion("old") == 1
    assert registry.promote(registry.foreign(), force=True).promoted
    assert (registry.champion(), registry.decision(2)["forced"]) == (2, True)


def test_without_validation_data_a_version_is_registered_but_not_promoted(registry):
    outcome = registry.ship("blind")
    assert (outcome.promoted, outcome.reason) == (
        False,
        "there is no data.val to score it on",
    )
    assert (registry.versions(), registry.champion()) == ([1], None)


@pytest.mark.parametrize("order", [["best", "fair"], ["fair", "best"], None])
def test_two_processes_that_promote_at_once_leave_the_better(
    registry, monkeypatch, tmp_path, order
):
    """Both have seen that there is no champion before either may finish scoring."""
    runs = {run: registry.register(run) for run in ("best", "fair")}
    monkeypatch.setenv("HOLDS", str(tmp_path))
    holds = {run: tmp_path / run for run in runs}
    for hold in holds.values():
        hold.touch()
    with ThreadPoolExecutor() as pool:
        try:
            jobs = {run: pool.submit(launch.promote, RunPromotion(*runs[run])) for run in runs}
            while len(list(tmp_path.glob("*.waiting"))) < 2:
                assert not any(job.done() for job in jobs.values())
                time.sleep(0.02)
            for run in order or ():
                holds[run].unlink()
                jobs[run].result()
        finally:
            for hold in holds.values():
                hold.unlink(missing_ok=True)
    assert jobs["best"].result().promoted
    fair_was_first = jobs["fair"].result().promoted
    assert order is None or fair_was_first == (order[0] == "fair")
    assert registry.champion() == 1
    assert [move.to for move in registry.moves()] == ([2, 1] if fair_was_first else [1])
    assert registry.decision(2)["promoted"] == fair_was_first


def test_mover_killed_between_the_entry_and_the_alias(registry, monkeypatch):
    registry.ship("poor")
    context, version = registry.register("best")
    kill_next_job(monkeypatch, "before", "set_registered_model_alias")
    with pytest.raises(Killed):
        launch.promote(RunPromotion(context, version))
    assert (registry.champion(), registry.outcome(version)) == (1, None)
    assert "is worse than version 2's" in registry.ship("fair").reason
    assert (registry.champion(), registry.outcome(version)) == (2, "promoted")
    assert "beats version 1's" in launch.promote(RunPromotion(context, version)).reason
    assert len(registry.moves()) == 2


def test_resume_does_not_undo_a_rollback(registry, monkeypatch):
    registry.ship("poor")
    context, version = registry.register("best")
    kill_next_job(monkeypatch, "after", "set_registered_model_alias")
    with pytest.raises(Killed):
        launch.promote(RunPromotion(context, version))
    assert launch.roll_back(registry.name, "champion")["version"] == 1
    for overrides in [(), (), ("promote.min_gain=0.001",)]:
        registry.ship("best", *overrides)
        assert (registry.champion(), registry.versions()) == (1, [1, 2])
    assert registry.promote(2).promoted
    assert registry.champion() == 2


def test_promotion_to_another_alias_leaves_the_runs_own_decision(registry):
    registry.ship("best")
    declined = registry.ship("fair")
    assert registry.promote(2, "null").promoted
    registry.client.delete_registered_model_alias(registry.name, "champion")
    assert registry.ship("fair") == declined
    assert (registry.champion(), registry.champion("null")) == (None, 2)


def test_after_the_champion_is_deleted_the_holder_before_is_the_one_to_beat(registry):
    registry.ship("fair")
    registry.model.set_alias("champion", registry.foreign())
    registry.client.delete_model_version(registry.name, "2")
    declined = registry.ship("poor")
    assert "is worse than version 1's" in declined.reason
    assert (registry.champion(), registry.decision(3)["champion"]) == (None, 1)
    assert "beats version 1's" in registry.ship("best").reason
    registry.client.delete_model_version(registry.name, "4")
    assert registry.promote(1).promoted


def test_rollback_installs_no_damaged_version(registry):
    registry.ship("poor")
    registry.ship("best")
    for name in ("model.onnx", "MLmodel", "report.json"):
        file = registry.folder(1) / name
        content = file.read_bytes()
        for spoil in (partial(file.write_bytes, b""), file.unlink):
            spoil()
            with pytest.raises(Damaged, match=f"version 1 of .* is damaged: .*{name}"):
                launch.roll_back(registry.name, "champion")
        file.write_bytes(content)
    assert (registry.champion(), len(registry.moves())) == (2, 2)
    assert launch.roll_back(registry.name, "champion")["version"] == 1
