from dataclasses import replace

import pytest
import torch

from trainrelay.checkpoint.format.manifest import CheckpointInfo
from trainrelay.checkpoint.protocol import policy, records
from trainrelay.checkpoint.protocol.attempt import Attempt
from trainrelay.checkpoint.protocol.history import read_history
from trainrelay.checkpoint.restore import read_state
from trainrelay.checkpoint.save.saver import BackgroundSaver
from trainrelay.recipe.schema import KeepConfig
from trainrelay.store.folder import FolderStore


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
        self.restored = self.attempt.resume(lambda each: read_state(run.files, each))

    def save(self, step, score=None, stage=0, **objects):
        objects = objects or {"model": {"step": torch.tensor([step, self.attempt.number])}}
        objects = {k: v if hasattr(v, "state_dict") else Holder(v) for k, v in objects.items()}
        metrics = {} if score is None else {"score": score}
        standing = CheckpointInfo(step, stage, metrics, {"metric": "score", "mode": "max"}, None)
        best = policy.ranked([*self.attempt.live, standing])
        saver = BackgroundSaver(self.attempt, objects, "model")
        saver.save(replace(standing, best=best[0].step if best else None), lambda _: None)
        saver.wait()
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
