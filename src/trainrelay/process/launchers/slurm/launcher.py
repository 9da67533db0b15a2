"""Submits a job, and speaks for its ranks until it has ended."""

import logging
import pickle
import sys
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from trainrelay.errors import Interrupted, Killed, RankLost, TrainrelayError, UsageError
from trainrelay.process import child, events
from trainrelay.process.job import Job, Resources, SlurmAllocation
from trainrelay.process.launchers.rank_reports import RankReports, catch_stop_signals
from trainrelay.process.launchers.slurm import cleanup, commands, ending, mailbox
from trainrelay.process.launchers.slurm.commands import JobState
from trainrelay.process.launchers.slurm.mailbox import POLL_SECONDS, Arrived, Mailbox
from trainrelay.process.launchers.slurm.submit import check_folder, submit

log = logging.getLogger(__name__)

_RENEW_SECONDS = mailbox.LEASE_SECONDS / 30
# Each question is work for the cluster's one controller, so an older job is asked about less often.
_ASK_SECONDS = 1, 30
_END_SECONDS = 90
_LOG_LINES = 20


def launch(job: Job[Any], resources: Resources) -> Any:
    allocation = resources.slurm
    assert allocation is not None
    check_folder(allocation.folder)
    folder = allocation.folder / f"{allocation.name}{uuid.uuid4().hex[:6]}"
    follower = JobFollower(job, resources.processes, allocation, folder)
    with follower.heartbeats(), cleanup.cleaned_up(folder):
        cleanup.clear_leftovers(allocation.folder, allocation.supersedes)
        follower.submit()
        return follower.result()


class JobFollower:
    def __init__(
        self, job: Job[Any], processes: int, allocation: SlurmAllocation, folder: Path
    ) -> None:
        self.job, self.processes, self.allocation, self.folder = job, processes, allocation, folder
        self.key, self.id = mailbox.new_key(), ""
        self.orders = Mailbox(folder / mailbox.ORDERS, self.key)
        self.nodes = [Mailbox.of_node(folder, n, self.key) for n in range(allocation.nodes)]
        self.arrived: dict[int, Arrived] = {}
        self.reports = RankReports(processes, RankLost("a node ended without a word"))
        self.state = JobState(state="PENDING", reason="None")
        self.has_begun = self.is_over = self.has_saved = False

    @contextmanager
    def heartbeats(self) -> Iterator[None]:
        """Only the time for which the ranks run can be a hang. The rest is Slurm's."""
        done = threading.Event()

        def beat() -> None:
            while not done.wait(POLL_SECONDS):
                if not self.has_begun or self.is_over or self.state.state == "SUSPENDED":
                    child.heartbeat()

        threading.Thread(target=beat, daemon=True).start()
        try:
            yield
        finally:
            done.set()

    def submit(self) -> None:
        try:
            self.folder.mkdir(mode=0o700, parents=True)
            # NFS would remember for a while that a file was missing.
            for each in (self.orders, *self.nodes):
                each.file.touch()
        except OSError as error:
            problem = f"cannot write to {self.allocation.folder}: {error.strerror}"
            raise UsageError(f"{problem}; set train.slurm.folder") from None
        self.id = submit(self.allocation, self.folder, self.job.module, self.key)
        log.info("submitted Slurm job %s", self.id)
        threading.Thread(target=self._watch_state, daemon=True).start()

    def result(self) -> Any:
        stop_signals = catch_stop_signals()
        self._follow(stop_signals)
        try:
            return self.reports.result()
        except (Killed, Interrupted) as error:
            if stop_signals:
                raise Interrupted(stop_signals[0]) from None
            cause = self._from_log() if error is self.reports.launcher_error else error
            state, seconds = self.state._replace(id=self.id), self.allocation.save_seconds
            raise ending.explain(cause, state, seconds, self.has_saved) from None

    def _follow(self, stop_signals: list[int]) -> None:
        renewed_at, has_asked = time.monotonic(), False
        while not (self.reports.complete or self.state.has_ended):
            time.sleep(POLL_SECONDS)
            ending.refuse_if_hopeless(self.state)
            self._read_reports()
            if stop_signals and not self.has_begun:
                raise Interrupted(stop_signals[0])
            if stop_signals and not has_asked:
                has_asked = True
                self.orders.put(mailbox.Stop())
            if not self.has_begun and len(self.arrived) == len(self.nodes):
                self._start_ranks()
            if time.monotonic() - renewed_at > _RENEW_SECONDS:
                renewed_at = time.monotonic()
                self.orders.put(child.Heartbeat())
        self._read_reports()
        self.is_over = True
        self.orders.put(mailbox.Quit())
        self._wait_for_end(stop_signals)

    def _start_ranks(self) -> None:
        job, path = pickle.dumps(self.job), list(map(str, sys.path))
        self.orders.put(mailbox.Start(job, self.job.module, path, self.processes, self.arrived[0]))
        self.has_begun = True
        log.info("Slurm job %s has started", self.id)

    def _read_reports(self) -> None:
        for index, node in enumerate(self.nodes):
            for report in node.take():
                if isinstance(report, Arrived):
                    self.arrived[index] = report
                else:
                    self.has_saved |= isinstance(report[1], events.CheckpointSaved)
                    self.reports.add(*report)

    def _watch_state(self) -> None:
        started, (least, most), has_warned = time.monotonic(), _ASK_SECONDS, False
        while True:
            time.sleep(min(most, least + (time.monotonic() - started) / 10))
            try:
                state = commands.state_of(self.folder.name)
            except TrainrelayError as error:  # A job goes on while its controller is away.
                log.log(logging.DEBUG if has_warned else logging.WARNING, "%s", error)
                has_warned = True
                continue
            if self.is_over:
                return
            if state.state == "PENDING" and state.reason not in (self.state.reason, "None"):
                log.info("Slurm job %s waits in the queue: %s", self.id, state.reason)
            self.state = state

    def _wait_for_end(self, stop_signals: list[int]) -> None:
        """Slurm says why a job has ended only once all of it has."""
        started = time.monotonic()
        while not self.state.has_ended:
            if (waited := time.monotonic() - started) > (3 if stop_signals else _END_SECONDS):
                return
            time.sleep(POLL_SECONDS + waited / 10)
            with suppress(TrainrelayError):
                self.state = commands.state_of(self.folder.name)

    def _from_log(self) -> Killed:
        """For a job whose ranks have not reported: what Slurm and submitit wrote."""
        logs = sorted(self.folder.glob("*_log.out"))
        lines = [line for each in logs for line in each.read_text(errors="replace").splitlines()]
        said = [line for line in lines if not line.startswith("submitit INFO")][-_LOG_LINES:]
        problem = f"Slurm job {self.id} ended as {self.state.state} without a result"
        if len(self.arrived) < len(self.nodes):
            problem += f"; every node needs {sys.executable} and {self.allocation.folder}"
        return Killed("\n".join([problem, *said]))
