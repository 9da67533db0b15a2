"""Takes one store through its nights, and notes the figures and the failed checks of each."""

import shutil
import statistics
import subprocess
import sys

from benchmarks.nights import checks, flow
from benchmarks.nights.client import Endpoint
from benchmarks.nights.table import Table
from trainrelay.model_zoo.tabular.data import TableRows, prepare
from trainrelay.recipe.load import load
from trainrelay.registry.launch import roll_back
from trainrelay.store.mlflow.client import Connection
from trainrelay.store.mlflow.registered_model import RegisteredModel

TARGET = "segment"


class Year:
    def __init__(self, folder, launcher, inbox, seed):
        self.folder, self.launcher, self.inbox = folder, launcher, inbox
        self.home, self.file, self.log = folder / "home", folder / "rows.csv", folder / "nights.log"
        self.table, self.recipe = Table(seed), load(flow.RECIPE).recipe
        self.model = RegisteredModel(Connection.from_environment(), self.recipe.name)
        self.endpoint = None
        self.champions = []
        """The last of them holds the alias, and a rollback goes to the one before."""
        self._trained_on, self._first_size, self._unfinished = None, None, 0
        self._task_seconds = {}

    def write_table(self, night):
        if night.has_new_rows:
            self.table.grow()
            if night.kind == "new class":
                self.table.add_class()
            self.file.write_text(self.table.text(night.kind))

    def live(self, night):
        """Returns the night's figures, with the checks that it has failed under `problems`."""
        problems, told = [], len(self.inbox.messages)
        if night.kind == "rollback":
            problems += self._roll_back()
        rows, labels = self._validation_rows()
        before = self._accuracy(rows, labels)
        report, seconds, cpu_seconds = self._run(night)
        text = self.file.read_text()
        problems += checks.check_outcome(night, report, is_unchanged=text == self._trained_on)
        problems += checks.check_messages(report, self.inbox.messages[told:])
        if report["status"] == "finished":
            self._trained_on = text
        elif night.kind != "store down":
            self._unfinished += 1
        if report["promoted"]:
            self.champions.append(report["version"])
        self.endpoint = self.endpoint or Endpoint(self.model.name, self.log)
        problems += self._check_served()
        after = self._accuracy(rows, labels) if report["promoted"] else before
        if report["promoted"] and len(self.champions) > 1:
            problems += checks.check_champion(before, after)
        size = checks.StoreSize.of(self.home, self._count_versions())
        self._first_size = first = self._first_size or size
        retention = self.recipe.retention
        problems += checks.check_store(size, first, retention, night.number, self._unfinished)
        problems += [f"a request has failed: {each}" for each in self.endpoint.take_failures()]
        return {
            "night": night.number,
            "kind": night.kind,
            "event": str(night),
            "outcome": _outcome(report),
            "seconds": round(seconds, 2),
            "cpu_seconds": round(cpu_seconds, 2),
            "rows": len(self.table.rows),
            "champion": self.champions[-1],
            "accuracy_before": before,
            "accuracy": after,
            **size._asdict(),
            "problems": problems,
        }

    def save(self, night):
        """Keep the store and the table as they are before `night`, to run that night again."""
        saved = self.folder / f"before-{night.number}"
        shutil.copytree(self.home, saved / "home")
        shutil.copy(self.file, saved)

    def replay_in_turns(self, nights, rounds):
        """Each night's median seconds on the CPU and by the clock, which other load slows alike."""
        endings = {night: [] for night in nights}
        for turn in range(rounds):
            for night in nights if turn % 2 else reversed(nights):
                # Each is put back in the store's own place, so that no path has to be rewritten.
                saved = self.folder / f"before-{night.number}"
                shutil.rmtree(self.home)
                subprocess.run(["cp", "-a", saved / "home", self.home], check=True)
                subprocess.run(["sync", "-f", self.home], check=True)
                shutil.copy(saved / self.file.name, self.file)
                ending = self._launch(night)
                if ending.report["status"] != "finished" or ending.report["skipped"]:
                    sys.exit(f"night {night.number} did not train again: {ending.report}")
                endings[night].append(ending)
        return {
            night.number: {
                key: round(statistics.median(getattr(each, key) for each in found), 2)
                for key in ("cpu_seconds", "seconds")
            }
            for night, found in endings.items()
        }

    def _run(self, night):
        """A killed command is run again with its id, as a scheduler requeues a job."""
        if night.kind == "store down":
            flow.take_store_down(self.home)
        delay = night.share * self._task_seconds[night.task] if night.task else None
        tries = [ending := self._launch(night, delay)]
        # A failed one is retried too, which must not repeat its message.
        if ending.report is None or night.kind in ("store down", "broken file"):
            tries.append(ending := self._launch(night))
        flow.bring_store_back(self.home)
        if night.kind == "plain":
            self._task_seconds |= ending.task_seconds
        return ending.report, sum(t.seconds for t in tries), sum(t.cpu_seconds for t in tries)

    def _launch(self, night, delay=None):
        arguments = night, f"night-{night.number}", self.log, delay
        return self.launcher.submit(flow.launch, *arguments).result()

    def _roll_back(self):
        self.champions.pop()
        roll_back(self.model.name, "champion")
        yield from self._check_served()

    def _check_served(self):
        if (holder := self.model.aliased("champion")) != self.champions[-1]:
            yield f"the champion is version {holder}, and should be {self.champions[-1]}"
        elif not self.endpoint.comes_to_serve(holder):
            yield f"the endpoint does not serve version {holder}"

    def _validation_rows(self):
        """With their true labels, also on a night whose file has others."""
        (clean := self.folder / "clean.csv").write_text(self.table.text())
        data = TableRows(clean, prepare(clean, TARGET), "val")
        return [*map(data.raw, range(len(data)))], [*map(data.truth, range(len(data)))]

    def _accuracy(self, rows, labels):
        answers = self.endpoint.predict(rows)[1] if self.endpoint else None
        return answers and round(statistics.mean(map(str.__eq__, answers, labels)), 4)

    def _count_versions(self):
        with self.model.connection.to("count the versions") as client:
            return len(client.search_model_versions(f"name = '{self.model.name}'"))


def _outcome(report):
    if report["skipped"] or report["status"] != "finished":
        return "skipped" if report["skipped"] else report["status"]
    return "promoted" if report["promoted"] else "declined"
