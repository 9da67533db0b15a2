import pytest
import torch

from tests.harness.project import state_of
from trainrelay.checkpoint.protocol.history import read_history, verify_checkpoints
from trainrelay.disk import dirs
from trainrelay.errors import Hung, Interrupted, RecipeError, StateError, UsageError
from trainrelay.training.custom_loop.folder import FolderState, empty_folder


def steps(run):
    return [each.step for each in read_history(run).live]


def test_a_retry_finds_the_folder_as_it_was_committed(train):
    run = train("""
        if run.attempt == 1:
            assert run.step == 0 and not any(run.folder.iterdir())
            (run.folder / "a/empty").mkdir(parents=True)
            (run.folder / "a/é b.bin").write_bytes(bytes(range(256)))
            (run.folder / "nothing").touch()
            (run.folder / "path").write_text(str(run.folder))
            run.commit(7)
            (run.folder / "a/é b.bin").write_bytes(b"later")
            (run.folder / "uncommitted").touch()
            die(run)
        assert run.step == 7
        assert sorted(p.name for p in run.folder.rglob("*")) == [
            "a", "empty", "nothing", "path", "é b.bin"]
        assert (run.folder / "a/é b.bin").read_bytes() == bytes(range(256))
        assert (run.folder / "path").read_text() == str(run.folder)
        return run.model
    """)
    assert steps(run) == [7, 8]
    assert not (dirs.cache() / "work" / run.run_id).exists()


def test_folders_are_pruned_verified_and_fallen_back_from(train, project, caplog):
    body = """
        if run.attempt == 1:
            for step in range(1, 6):
                (run.folder / "count").write_text(str(step) * 100)
                run.commit(step)
            raise KeyboardInterrupt
        assert (run.folder / "count").read_text() == "4" * 100
        return run.model.state_dict()
    """
    with pytest.raises(Exception, match=r"SIGINT|KeyboardInterrupt"):
        train(body, "train.retries=0")
    run = project.run()
    assert steps(run) == [4, 5]
    shard = run.files.local(read_history(run).live[-1].shard_paths[0])
    shard.write_bytes(shard.read_bytes().replace(b"555", b"545", 1))
    assert [bool(each["damage"]) for each in verify_checkpoints(run)] == [False, True]
    train(body)
    assert "falling back to the checkpoint at step 4" in caplog.text


def test_what_is_returned_is_the_best_whatever_the_function_measured(train):
    run = train("""
        checkpointer = run.checkpointer({"net": run.model})
        for step, accuracy in enumerate([2.0, 9.0, 3.0, 4.0], start=checkpointer.restore() + 1):
            torch.nn.init.constant_(run.model.head[1].bias, step)
            checkpointer.save(step, {"accuracy": accuracy})
        assert checkpointer.load("best") == 2
        run.log(10, {"loss": torch.ones(1, requires_grad=True)})
        return run.model
    """)
    best = read_history(run).choose("best")
    assert best.step == 10 and best.metrics["accuracy"] <= 1
    assert state_of(run, "best")["model"]["head.1.bias"].tolist() == [2, 2, 2]


def test_stages_hand_their_weights_on_and_count_their_steps_on(train):
    run = train(
        """
        checkpointer = run.checkpointer({"model": run.model})
        if checkpointer.restore() == 0:
            run.model.head[1].bias.data = run.model.head[1].bias.round() + 100
            checkpointer.save(5)
        if run.attempt == 2:
            die(run)
        return run.model
        """,
        "stages=[{name: a}, {name: b}]",
    )
    assert steps(run)[-1] == 12
    assert state_of(run)["model"]["head.1.bias"].tolist() == [200, 200, 200]


def test_a_function_that_has_returned_is_not_called_again(train, project):
    run = train("""
        from trainrelay.checkpoint.protocol.attempt import Attempt
        assert run.attempt == 1
        Attempt.finish = lambda _: os.kill(os.getpid(), signal.SIGKILL)
        return run.model
    """)
    assert steps(run) == [1]
    assert "claim.0002" in run.info().records


@pytest.mark.parametrize(
    ("body", "saved"),
    [
        (
            """
            for step in range(1, 99):
                if step == 3:
                    signal.raise_signal(signal.SIGTERM)
                if run.save_is_due(step):
                    run.commit(step)
            """,
            [3],
        ),
        ("signal.raise_signal(signal.SIGTERM); time.sleep(999)", []),
        (
            """
            try:
                signal.raise_signal(signal.SIGTERM)
            except Exception:
                return run.model
            """,
            [],
        ),
    ],
    ids=["asks", "never asks", "swallows it"],
)
def test_a_stop_never_ships_half_trained_weights(train, project, body, saved):
    with pytest.raises(Interrupted):
        train(body, "checkpoint.every.steps=50")
    assert steps(project.run()) == saved


@pytest.mark.parametrize(
    ("body", "error", "message"),
    [
        ("pass", RecipeError, "recipe.yaml:7: train.function returned nothing"),
        ("return torch.nn.Linear(1, 1)", RecipeError, "(?s)do not fit.*Missing key"),
        ("run.commit(2); run.commit(2)", UsageError, "steps must rise"),
        ("run.checkpointer({'folder': run.model})", UsageError, "cannot name an object"),
        ("run.checkpointer({'x': 3})", UsageError, "x cannot be saved"),
        ("(run.folder / 'x').symlink_to('gone'); run.commit(1)", StateError, "neither a file"),
        (
            "run.checkpointer({'model': run.model}).save(run.attempt); die(run)",
            StateError,
            "holds model, which train.function did not restore",
        ),
        (
            "run.model.head[1].bias.data /= 0; return run.model",
            Exception,
            "holds NaN or infinity",
        ),
    ],
)
def test_a_mistake_is_named(train, body, error, message):
    with pytest.raises(error, match=message):
        train(body, "train.retries=1")


def test_a_silent_function_is_taken_for_hung(train):
    with pytest.raises(Hung):
        train("time.sleep(999)", "train.hang_timeout=1", "train.retries=0")


@pytest.mark.parametrize(
    "override",
    ["train.epochs=3", "data.drop_last=true", "monitor.patience=2", "export.checkpoints=every"],
)
def test_a_key_that_a_function_would_ignore_is_refused(train, override):
    with pytest.raises(RecipeError, match=rf"{override.partition('=')[0]} .*train\.function"):
        train("return run.model", override)


def test_two_live_attempts_do_not_share_a_folder():
    with empty_folder("run", 1) as older, empty_folder("run", 2) as newer:
        assert older.path != newer.path


def test_a_killed_attempts_folder_is_cleared_by_the_next_run_and_a_live_ones_is_not():
    with empty_folder("live", 1) as live:
        (killed := live.path.with_name("killed")).mkdir()
        killed.with_suffix(".lock").touch()
        with empty_folder("next", 1):
            assert (live.path.exists(), list(live.path.parent.glob("killed*"))) == (True, [])


def test_a_checkpoint_cannot_write_outside_the_folder(tmp_path):
    with pytest.raises(StateError, match="outside"):
        FolderState(tmp_path / "in").load_state_dict({"../out": torch.zeros(1, dtype=torch.uint8)})
    assert not (tmp_path / "out").exists()
