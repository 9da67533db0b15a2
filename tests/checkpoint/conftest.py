from dataclasses import replace

import pytest
import torch

from trainrelay.checkpoint.format.manifest import CheckpointInfo
from trainrelay.checkpoint.manager import CheckpointManager
from trainrelay.checkpoint.protocol import policy, records
from trainrelay.checkpoint.protocol.attempt import Attempt
from trainrelay.checkpoint.protocol.history import read_history
from trainrelay.recipe.schema import CheckpointConfig, KeepConfig
from trainrelay.store.folder import FolderStore
from trainrelay.store.outage_retry import OutageRetry


class Holder:
    def __init__(self, state=None):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


class Training:
    """One attempt that saves what it is given, and a view of what the store then holds."""

    def __init__(self, run, needed=lambda _: (), **keep):
        self.run = run
        self.attempt = Attempt(run, records.claim(run), KeepConfig(**keep), needed)
        self.manager = CheckpointManager(self.attempt, 0, CheckpointConfig(), OutageRetry(0))
        self.restored = self.manager.resume()

    def save(self, step, score=None, stage=0, **objects):
        objects = objects or {"model": {"step": torch.tensor([step, self.attempt.number])}}
        objects = {k: v if hasattr(v, "state_dict") else Holder(v) for k, v in objects.items()}
        metrics = {} if score is None else {"score": score}
        info = CheckpointInfo(step, stage, metrics, {"metric": "score", "mode": "max"}, None)
        best = policy.best([*self.attempt.live, info])
        self.manager.track(objects, "model", finite=[])
        self.manager.save(replace(info, best=best.step if best else None))
        self.manager.wait()
        return self.attempt.live[-1]

    def save_all(self, scores, first=1):
        return [self.save(step, score) for step, score in enumerate(scores, first)]

    @property
    def steps(self):
        return [each.step for each in read_history(self.run).live]

    @property
    def strays(self):
        history = read_history(self.run)
        used = {path for each in history.live for path in [each.position.path, *each.shard_paths]}
        return sorted(set(history.files) - used)


@pytest.fixture
def run(tmp_path):
    return FolderStore(tmp_path / "store").open("name", "id")


@pytest.fixture
def start(run):
    return lambda **options: Training(run, **options)


@pytest.fixture
def holder():
    return Holder


@pytest.fixture
def harm(run):
    def damage(path, how="flip"):
        file = run.files.local(path)
        content = bytearray(file.read_bytes())
        content[-2] ^= 1
        if how == "remove":
            file.unlink()
        else:
            file.write_bytes({"flip": content, "cut": content[:-9], "empty": b""}[how])

    return damage
