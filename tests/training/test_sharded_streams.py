"""Training on a stream with shards, with real kills, workers and ranks."""

import json
import shutil

import pytest

from tests.data import sharded
from tests.harness.project import assert_same_state, state_of
from tests.training.support import assert_equal_tensors, key, killed, own, resume_steps
from trainrelay.errors import TrainrelayError

RECORD = """\
from pathlib import Path


class Record:
    def __init__(self, folder):
        self.folder = Path(folder)

    def before_step(self, training):
        numbers = [round(256 * row[0].item()) for batch in training.batches for row in batch[0]]
        (self.folder / f"{training.step}.{training.rank}").write_text(str(numbers))
"""


@pytest.fixture(autouse=True)
def user_files(project):
    shutil.copy(sharded.__file__, project.folder)
    project.write("record.py", RECORD)


def stream(name, **args):
    train = {"target": f"sharded:{name}", "args": args}
    return "data.train=null", key("data.train", train), "model.target=user_code:Plain"


def recorded(project, name):
    """A hook, and a function that gives the samples of each step that it saw, by rank."""
    (folder := project.root / name).mkdir()

    def read():
        steps = {}
        for file in sorted(folder.iterdir()):
            steps.setdefault(int(file.stem), []).append(json.loads(file.read_text()))
        return [steps[step] for step in sorted(steps)]

    return {"target": "record:Record", "args": {"folder": str(folder)}}, read


def stopped(project, *overrides):
    with pytest.raises(TrainrelayError):
        project.train(*overrides, "train.retries=0")


@pytest.mark.slow
def test_kills_and_workers_change_nothing_on_shuffled_parquet_files(project):
    pytest.importorskip("datasets")
    folder = sharded.write_parquet(project.root / "parquet")
    settings = *stream("shuffled", folder=folder), "data.collate={ref: 'sharded:pairs'}"
    settings += "data.val_collate={ref: 'torch.utils.data:default_collate'}", "train.epochs=2"
    straight = project.train(*settings).run
    run = killed(project, *settings, "data.workers=2", at=[14, 21])
    assert state_of(run)["loop"]["step"] == 42
    assert_equal_tensors(state_of(run)["model"], state_of(straight)["model"])


def test_kills_change_nothing(project):
    settings = *stream("Counted"), "train.epochs=2", "data.open_shards=3"
    straight = project.train(*settings).run
    assert_same_state(straight, killed(project, *settings, "data.workers=2", at=[14, 21]))


@pytest.mark.slow
def test_ranks_share_the_shards_and_a_resume_may_change_their_number(project):
    hook, alone = recorded(project, "alone")
    settings = "train.epochs=2", "train.local_loss=true", "checkpoint.every.steps=9"
    project.train(*stream("Counted"), *settings, key("train.hooks", [hook]), id="alone")

    hook, together = recorded(project, "together")
    reads = project.root / "reads"
    settings += *stream("Counted", reads=str(reads)), "data.workers=0"
    settings += (key("train.hooks", [hook, own("Kill", steps=[9])]),)
    stopped(project, *settings, "train.processes=2")
    lines = [line.split() for line in reads.read_text().splitlines()]
    # Rank 0's checks read the first 16 samples too.
    read = [(int(number), pid) for number, pid in lines if int(number) >= 32]
    assert len(dict(read)) == len(read) and len({pid for _, pid in read}) == 2

    run = project.train(*settings, "train.processes=3", "data.workers=1").run
    assert resume_steps(run) == [0, 9]
    for [whole], parts in zip(alone(), together(), strict=True):
        # A rank that a short batch does not reach repeats the first part, and adds nothing.
        assert (parts[0] if len(whole) == 1 else [n for part in parts for n in part]) == whole


def test_a_run_that_began_on_the_single_reader_finishes_on_it(project):
    hook, seen = recorded(project, "seen")
    upgraded = project.root / "upgraded"
    settings = *stream("ShardedLater", marker=str(upgraded)), "train.epochs=1"
    settings += ("stages=[{name: one}, {name: two}]",)
    settings += (key("train.hooks", [hook, own("Kill", steps=[5])]),)
    stopped(project, *settings)
    # Earlier releases wrote no such record, and read a stream as if it had no `shard`.
    project.run().files.delete("preflight/attempt-0001.json")
    upgraded.touch()
    project.train(*settings)
    assert [n for [step] in seen() for n in step] == 2 * list(range(sum(sharded.SIZES)))
