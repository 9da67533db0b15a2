"""Nights that take milliseconds: real checkpoints, versions and ledgers, with no child process."""

import hashlib
import json

import torch

from trainrelay import Checkpointer
from trainrelay.artifact.versions import find_damage
from trainrelay.checkpoint.protocol.history import verify_checkpoints
from trainrelay.cli.commands.inspect import verify
from trainrelay.export import storage
from trainrelay.recipe.sections.retention import RetentionConfig
from trainrelay.registry.alias import Alias
from trainrelay.registry.decision import Decision
from trainrelay.retention.prune import Pruner
from trainrelay.runs.report import describe
from trainrelay.store.base import FOLDERS_TAG, ID_TAG
from trainrelay.store.mlflow.registered_model import RegisteredModel
from trainrelay.store.outage_retry import OutageRetry

CONTENT = {"model.onnx": b"graph" * 200, "metadata.json": b'{"metadata_version": 1}'}


class Shelf:
    """The runs and versions of one recipe. Night N has the id N and, if each has one, version N."""

    def __init__(self, store, name):
        self.store, self.name = store, name
        self.model = RegisteredModel(store.connection, name)
        self.alias = Alias(self.model, "champion")
        self.runs = {}

    def night(self, promoted=True):
        number, model = len(self.runs) + 1, torch.nn.Linear(8, 2)
        with Checkpointer(self.name, {"model": model}, id=str(number)) as checkpointer:
            checkpointer.restore()
            checkpointer.save(number, {"accuracy": number / 100})
        run = self.runs[number] = self.store.open(self.name, str(number))
        run.set_tags({FOLDERS_TAG: "[]"})
        digests = {name: hashlib.sha256(content).hexdigest() for name, content in CONTENT.items()}
        report = {"format": "onnx", "step": number, "passed": True, "provider": "cpu"}
        report |= {"file": "model.onnx", "files": digests}
        for folder in ("exports/one", "versions/one"):
            for name, content in (*CONTENT.items(), ("report.json", json.dumps(report).encode())):
                run.files.put(f"{folder}/{name}", content)
        storage.record(run, "ab12", report, "exports/one")
        version = self.model.add_version(run.run_id, "ab12", f"{run.artifact_uri}/versions/one", {})
        self.decide(version, Decision(promoted, "as the test says"))
        return version

    def decide(self, version, decision):
        while not self.alias.apply(self.alias.state(), version, decision, False, OutageRetry(0)):
            pass

    def prune(self, runs=None, versions=None, dry_run=False):
        limits = RetentionConfig(runs=runs, versions=versions)
        return Pruner(self.store, self.name, limits).prune(dry_run)

    def versions(self):
        return [number for number in self.runs if self.model.has(number)]

    def freed(self):
        found = [info for info in self.store.search() if info.name == self.name]
        runs = {info.tags[ID_TAG]: self.store.run(info) for info in found}
        return sorted(int(id) for id, run in runs.items() if describe(run, download=False)["freed"])

    def files(self, *folders):
        return {
            (number, path): size
            for number, run in self.runs.items()
            for folder in folders or ("checkpoints", "exports", "versions")
            for path, size in run.files.sizes(folder).items()
        }

    def check_whole(self):
        """Each run verifies, each that is not freed has its checkpoint, and each version loads."""
        for number, run in self.runs.items():
            assert verify(run.run_id).data["damage"] == []
            shown = describe(run, download=False)
            assert (shown["step"], shown["metrics"]) == (number, {"accuracy": number / 100})
            steps = [] if shown["freed"] else [{"step": number, "damage": []}]
            assert verify_checkpoints(run) == steps
        for version in self.versions():
            assert find_damage(self.model, version) is None
