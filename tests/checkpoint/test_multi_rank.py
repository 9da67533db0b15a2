"""Two ranks that share one attempt. Each is a thread here; tests/scaling uses real processes."""

import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from trainrelay.checkpoint.format.manifest import CheckpointInfo
from trainrelay.checkpoint.manager import CheckpointManager
from trainrelay.checkpoint.protocol import records
from trainrelay.checkpoint.protocol.attempt import Attempt
from trainrelay.checkpoint.protocol.history import read_history
from trainrelay.distributed.communicator import Communicator
from trainrelay.errors import Superseded, TrainrelayError
from trainrelay.recipe.schema import CheckpointConfig
from trainrelay.store.outage_retry import OutageRetry


class ThreadCommunicator(Communicator):
    world_size = 2

    def __init__(self, rank, slots, barrier):
        self.rank, self.slots, self.barrier = rank, slots, barrier

    def all_gather(self, value):
        self.slots[self.rank] = pickle.dumps(value)
        self.barrier.wait()
        values = list(map(pickle.loads, self.slots))
        self.barrier.wait()
        return values

    def gather(self, value):
        values = self.all_gather(value)
        return values if self.is_rank_zero else []

    def broadcast(self, value):
        return self.all_gather(value)[0]


class Rank:
    """It saves a model that all ranks share, and a hook whose state is its own."""

    def __init__(self, run, number, comm, holder):
        config, self.rank = CheckpointConfig(), comm.rank
        self.attempt = Attempt(run, number, config.keep, comm=comm)
        self.manager = CheckpointManager(self.attempt, 0, config, OutageRetry(0))
        self.restored = self.manager.resume()
        self.hook = holder()
        objects = {"model": nn.Linear(2, 2), "hook": self.hook}
        self.manager.track(objects, "model", replicated=["model"])

    def save(self, *steps):
        for step in steps:
            self.hook.state = torch.tensor([step, self.rank])
            self.manager.save(CheckpointInfo(step, 0, {}, None, None))
            self.manager.wait()
        return [each.step for each in self.attempt.live]


@pytest.fixture
def on_both(run, holder):
    """Runs `work` on both ranks of a new attempt. Gives what each returned or raised."""

    def on_both(work):
        number, shared = records.claim(run), ([None, None], threading.Barrier(2, timeout=20))

        def main(rank):
            try:
                return work(Rank(run, number, ThreadCommunicator(rank, *shared), holder))
            except TrainrelayError as error:
                return error

        with ThreadPoolExecutor(2) as pool:
            return list(pool.map(main, range(2)))

    return on_both


def test_both_know_what_is_kept_and_each_restores_its_own_state(on_both, run):
    assert on_both(lambda rank: rank.save(1, 2, 3, 4)) == [[3, 4], [3, 4]]

    history = read_history(run)
    assert history.unused(history.live) == []
    assert on_both(lambda rank: rank.restored["hook"].tolist()) == [[4, 0], [4, 1]]


def test_both_fall_back_from_damage_that_only_one_reads(on_both, run, harm):
    on_both(lambda rank: rank.save(1, 2))
    harm(read_history(run).live[-1].shard_paths[-1])

    assert on_both(lambda rank: rank.restored["hook"].tolist()) == [[1, 0], [1, 1]]


@pytest.mark.parametrize("shard", [0, 1])
def test_finishing_fails_on_both_whichever_verifies_the_damaged_shard(on_both, harm, shard):
    def work(rank):
        rank.save(1)
        if rank.rank == shard:
            harm(rank.attempt.live[-1].shard_paths[shard])
        return rank.attempt.finish()

    assert ["damaged after it was saved" in str(each) for each in on_both(work)] == [True, True]


def test_both_stop_for_a_later_attempt(on_both, run):
    def work(rank):
        rank.attempt.comm.on_rank_zero(lambda: records.claim(run))
        return rank.save(1)

    assert list(map(type, on_both(work))) == [Superseded, Superseded]
