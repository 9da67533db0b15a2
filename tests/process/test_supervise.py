import logging
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.faults.scene import wait_until
from tests.harness.commands import preload
from tests.process import jobs
from trainrelay.errors import CodeError, DataError, Hung, Interrupted, Killed
from trainrelay.process import events, fork_server, supervise
from trainrelay.process.job import Job
from trainrelay.process.launch import run_job


def call(job, *arguments, **options):
    return run_job(Job(getattr(jobs, job), *arguments), what="the job", **options)


def failure(job, *arguments):
    with pytest.raises((CodeError, Killed)) as raised:
        call(job, *arguments)
    return raised.value


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_each_child_is_fresh_and_has_the_callers_present_surroundings(tmp_path, monkeypatch):
    call("surroundings")
    monkeypatch.setenv("GREETING", "hello")
    monkeypatch.chdir(tmp_path)
    assert call("surroundings")[:3] == ("hello", tmp_path, 1)


def test_fork_server_imports_torch_ahead():
    wait_until(lambda: call("surroundings")[3])


def test_strings_hash_alike_in_every_run(monkeypatch):
    monkeypatch.setenv("PYTHONHASHSEED", "random")
    command = [sys.executable, "-Sc", "print(hash('text'))"]
    expected = int(subprocess.check_output(command, env=os.environ | {"PYTHONHASHSEED": "0"}))
    assert call("string_hash") == (expected, "0")


def test_output_logs_and_warnings_reach_the_parents_log_as_text(caplog):
    caplog.set_level(logging.INFO, "trainrelay")
    call("talk")
    output = [each.message for each in caplog.records if each.name == "trainrelay.output"]
    assert output == ["100% of %s", "new bar", "not text \ufffd", "no newline"]
    logged, warned = (each for each in caplog.records if each.name != "trainrelay.output")
    assert logged.message == "5% done"
    assert warned.levelname == "WARNING" and "jobs.py" in warned.message


def test_event_reaches_the_caller_and_the_subscribers_of_its_kind():
    of_job, saves, progress = [], [], []
    with (
        events.subscribed(events.CheckpointSaved, saves.append),
        events.subscribed(events.TrainProgress, progress.append),
    ):
        call("talk", on_event=of_job.append)
    call("talk")
    assert of_job == saves == [events.CheckpointSaved(3)] and not progress


def test_much_output_and_a_large_result_do_not_block(caplog):
    caplog.set_level(logging.INFO, "trainrelay")
    assert call("flood") == bytes(3 << 20)
    assert len(caplog.records) == 2000


def test_exception_that_cannot_be_unpickled_arrives_with_the_users_frames():
    lines = str(failure("raise_private", 7)).splitlines()
    assert lines[0] == "Private in step 7: this and that"
    assert lines[2].endswith("in raise_private")
    assert lines[-1].endswith("Private: this and that")


def test_exceptions_are_the_same_fault_only_at_the_same_step():
    one, again, later = (failure("raise_private", step).fault for step in (7, 7, 8))
    assert one == again != later


def test_our_errors_keep_their_kind():
    with pytest.raises(DataError, match=r"^the file is empty$"):
        call("raise_ours")


@pytest.mark.parametrize(
    ("job", "message"),
    [
        (("die", signal.SIGKILL), "the job was killed by SIGKILL (out of memory?)"),
        (("die", signal.SIGUSR2), "the job was killed by SIGUSR2"),
        (("leave", 3, True), "the job exited with code 3"),
        (("leave", 0, True), "the job exited with code 0"),
        (("leave", 0, False), "SystemExit: 0"),
    ],
)
def test_ending_without_a_result_is_named(job, message):
    assert str(failure(*job)).endswith(message)


def test_child_is_killed_when_its_keeper_is(tmp_path):
    assert "was lost" in str(failure("kill_keeper", tmp_path / "pid"))
    wait_until(lambda: is_gone(int((tmp_path / "pid").read_text())))


def test_processes_that_a_job_started_end_with_it():
    helper = call("start_helper")
    wait_until(lambda: is_gone(helper))


def test_daemon_that_holds_the_output_open_is_not_waited_for():
    daemon = psutil.Process(call("start_daemon"))
    assert not is_gone(daemon.pid)
    daemon.kill()


def test_exit_handlers_run_as_in_a_script(tmp_path):
    call("leave_things_open", tmp_path)
    assert (tmp_path / "handler ran").exists() and (tmp_path / "log").read_text() == "buffered"


def test_job_that_beats_may_outlast_the_hang_timeout():
    assert call("beat_for", 2.5, hang_timeout=2) == "done"


def test_a_hang_asks_no_other_program_for_its_stacks(caplog):
    with pytest.raises(Hung):
        call("hang_beside_a_helper", hang_timeout=1)
    assert caplog.text.count("the stacks of process") == 1


def test_children_of_other_threads_can_be_stopped(tmp_path):
    with ThreadPoolExecutor() as pool:
        sleeping = pool.submit(call, "sleep", tmp_path / "pid")
        pid = wait_until(lambda: (tmp_path / "pid").exists() and (tmp_path / "pid").read_text())
        with supervise.stopping_children():
            assert isinstance(sleeping.exception(), Interrupted)
    assert is_gone(int(pid))


@pytest.fixture
def own_fork_server(monkeypatch):
    """Sets aside the fork server of the other tests, which would take seconds to start again."""
    monkeypatch.setattr(fork_server, "_server", None)
    yield
    fork_server.stop()


def test_preloaded_module_is_imported_before_a_child_starts(own_fork_server):
    fork_server.start(import_ahead=())
    assert not call("has_imported", "wave")
    preload("wave")
    assert call("has_imported", "wave")


def test_fork_server_outlives_the_folder_that_it_started_in(own_fork_server, tmp_path, monkeypatch):
    (folder := tmp_path / "gone").mkdir()
    monkeypatch.chdir(folder)
    server = fork_server.start(import_ahead=())
    call("surroundings")
    monkeypatch.chdir(tmp_path)
    folder.rmdir()
    assert psutil.Process(server.pid).cwd() == "/"
    assert call("surroundings")[1] == tmp_path


def test_lent_fork_server_is_used_and_left_running(own_fork_server):
    server = fork_server.start(import_ahead=())
    variable, descriptor = fork_server.lend()
    code = "from trainrelay.process import fork_server; print(fork_server.start().pid)"
    options = {"env": os.environ | variable, "pass_fds": [descriptor]}
    assert int(subprocess.check_output([sys.executable, "-c", code], **options)) == server.pid
    assert fork_server.start() is server


def test_killed_fork_server_is_replaced(own_fork_server):
    fork_server.start(import_ahead=())
    call("surroundings")
    first = fork_server._server.process
    first.kill()
    first.wait()
    assert call("surroundings")[2] == 1 and fork_server._server.process is not first


def test_job_that_ends_during_an_import_leaves_no_zombie(own_fork_server, tmp_path, monkeypatch):
    code = "import psutil, time\nopen({!r}, 'w').close()\n"
    code += "while psutil.Process().children()[0].status() != 'zombie': time.sleep(0.05)"
    (tmp_path / "slow.py").write_text(code.format(str(tmp_path / "importing")))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    fork_server.start(import_ahead=())
    with ThreadPoolExecutor() as pool:
        pool.submit(call, "sleep", tmp_path / "pid")
        pid = wait_until(lambda: (tmp_path / "pid").exists() and (tmp_path / "pid").read_text())
        keeper = psutil.Process(int(pid)).parent()
        slow = pool.submit(supervise.Supervisor("the job").run, Job(int), preload="slow")
        wait_until((tmp_path / "importing").exists)
        os.kill(int(pid), signal.SIGKILL)
        assert slow.result() == 0
    assert not keeper.is_running()
