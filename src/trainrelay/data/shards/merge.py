"""Merges the shards of a stream into steps, in an order that no worker or rank affects.

Each epoch shuffles the shards and deals them into `data.open_shards` lanes. The samples are taken
from the lanes in turn. Every lane belongs to one worker of one rank, and a rank's part of a step
is mostly from its own lanes. It gets the rest from the others.
"""

import itertools
import logging
import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from numbers import Integral
from typing import Any, NamedTuple

from trainrelay.data.loading import SeededSamples, started, stream_in_worker
from trainrelay.data.shards import hugging_face
from trainrelay.data.shards.packing import Packed, view_of
from trainrelay.data.shards.reader import Cursor, Round, ShardReader, shared
from trainrelay.distributed.communicator import Communicator
from trainrelay.errors import DataError
from trainrelay.process import child
from trainrelay.recipe.schema import DataConfig

log = logging.getLogger(__name__)

_KEY = "trainrelay.shards"
# Each chunk is seeded, and its state is copied, which would slow down shorter ones.
_SHORTEST_CHUNK = 16


class LaneSample(NamedTuple):
    lane: int
    packed: Packed | None
    """None on the ranks that do not read this lane."""


class MergedStep(NamedTuple):
    samples: list[LaneSample]
    """Those of all ranks, by lane."""
    state: dict[str, Any]
    """From which `ShardMerger.epochs` goes on with the next step."""
    ends_epoch: bool


def is_merger_state(state: Any) -> bool:
    return isinstance(state, dict) and _KEY in state


class ShardMerger:
    def __init__(self, samples: SeededSamples, config: DataConfig, comm: Communicator) -> None:
        dataset, self.config, self.comm = samples.dataset, config, comm
        self._workers = ExitStack()
        self.shards = _count_shards(dataset)
        self.lanes = min(self.shards, config.open_shards)
        size = config.batch_size
        chunk_size = max(math.ceil(size / self.lanes), min(size, _SHORTEST_CHUNK))
        self._reader = ShardReader(
            dataset, samples.seed, samples.purpose, self.shards, self.lanes, chunk_size
        )
        if self.lanes < (processes := comm.world_size * max(1, config.workers)):
            advice = "raise data.open_shards" if self.lanes < self.shards else "use more shards"
            log.info(
                "only %d of %d processes read data.train, one for each open shard; for more, %s",
                *(self.lanes, processes, advice),
            )

    def epochs(self, first: int, state: dict[str, Any] | None) -> Iterator[Iterator[MergedStep]]:
        """The steps of each epoch from `first` on. Use up each before asking for the next."""
        state = state or self._state([], 0)
        if state[_KEY] != self.shards:
            raise DataError(
                f"data.train has changed since the checkpoint: it had {state[_KEY]} shards, and "
                f"now has {self.shards}. Restore the data, or start a new run"
            )
        cursors = {lane: Cursor(*cursor) for lane, *cursor in state["lanes"]} or None
        own = [lane for lane in range(self.lanes) if self._rank_of(lane) == self.comm.rank]
        count = min(len(own), max(1, self.config.workers))
        groups = (own[len(own) * n // count : len(own) * (n + 1) // count] for n in range(count))
        workers = [self._start_worker(lanes, first, cursors) for lanes in groups]
        yield self._steps(self._rounds(workers), state["taken"])
        while True:
            yield self._steps(self._rounds(workers), 0)

    def exchange(self, wanted: Sequence[Sequence[LaneSample]]) -> list[Packed]:
        """The samples that this rank wants. `wanted` has those of each rank."""
        comm = self.comm
        sources = [[self._rank_of(each.lane) for each in samples] for samples in wanted]
        received: list[Iterator[Packed]] = []
        if any(source != rank for rank, ranks in enumerate(sources) for source in ranks):
            sent = [
                [bytes(view_of(each.packed)) for each in samples if each.packed]
                if rank != comm.rank
                else []
                for rank, samples in enumerate(wanted)
            ]
            received = [iter(each) for each in comm.all_to_all(sent)]
        pairs = zip(wanted[comm.rank], sources[comm.rank], strict=True)
        return [sample.packed or next(received[source]) for sample, source in pairs]

    def close(self) -> None:
        self._workers.close()

    def _rank_of(self, lane: int) -> int:
        return lane * self.comm.world_size // self.lanes

    def _start_worker(
        self, lanes: list[int], epoch: int, cursors: dict[int, Cursor] | None
    ) -> Iterator[Round | None]:
        read: Callable[[], Iterator[Any]] = partial(self._reader.rounds, lanes, epoch, cursors)
        if not self.config.workers:
            return read()
        loader = stream_in_worker(lambda: map(shared, read()), workers=1)
        return self._workers.enter_context(started(loader))

    def _rounds(self, workers: list[Iterator[Round | None]]) -> Iterator[list["_Unread"]]:
        """The samples of each round of one epoch, of all ranks, and from the lanes in turn."""
        while True:
            answers = _next_of_each(workers)
            workers = [each for each, answer in zip(workers, answers, strict=True) if answer]
            own = {lane: chunk for answer in answers for lane, chunk in answer.items()}
            told = [(lane, len(chunk.samples), chunk.cursor) for lane, chunk in own.items()]
            lanes = [each for of_rank in self.comm.all_gather(told) for each in of_rank]
            if not lanes:
                return
            cursors = [[lane, *cursor] for lane, _, cursor in lanes]
            samples = (
                LaneSample(lane, own[lane].samples[number] if lane in own else None)
                for number in range(max(count for _, count, _ in lanes))
                for lane, count, _ in lanes
                if number < count
            )
            yield [_Unread(sample, cursors, taken) for taken, sample in enumerate(samples)]

    def _steps(self, rounds: Iterator[list["_Unread"]], taken: int) -> Iterator[MergedStep]:
        """Reads ahead, to know which step ends the epoch."""
        size = self.config.batch_size
        least = size if self.config.drop_last else 1
        unread = itertools.islice(itertools.chain.from_iterable(rounds), taken, None)
        ahead = deque(itertools.islice(unread, size + least))
        while len(ahead) >= least:
            samples = [ahead.popleft().sample for _ in range(min(size, len(ahead)))]
            samples.sort(key=lambda sample: sample.lane)
            is_last = len(ahead) < least
            state = self._state([], 0) if is_last else self._state(ahead[0].cursors, ahead[0].taken)
            yield MergedStep(samples, state, is_last)
            ahead += itertools.islice(unread, size)

    def _state(self, cursors: list[list[Any]], taken: int) -> dict[str, Any]:
        return {_KEY: self.shards, "lanes": cursors, "taken": taken}


class _Unread(NamedTuple):
    sample: LaneSample
    cursors: list[list[Any]]
    """Each lane of the sample's round, followed by the fields of its cursor."""
    taken: int
    """The samples of the round before it."""


def _count_shards(dataset: Any) -> int:
    given = dataset.num_shards
    if (count := int(given) if isinstance(given, Integral) else 0) < 1:
        raise DataError(f"data.train's num_shards should be a whole number above 0, not {given!r}")
    if hugging_face.has_unseeded_step(dataset):
        raise DataError(
            "data.train is shuffled or interleaved without a seed, so every process and every "
            "resume would get another order. Give it one, as in shuffle(seed=0); each epoch still "
            "gets a new order"
        )
    if count > 1 and hugging_face.must_stay_whole(dataset):
        log.info(
            "data.train counts as one shard, because skip, take, repeat, add_column, with_indices "
            "and split_dataset_by_node would give other rows for each file alone; choose rows by "
            "file, or filter them by their content"
        )
        return 1
    return count


def _next_of_each(workers: list[Iterator[Round | None]]) -> list[Round]:
    """Asks them in turn, so that none of them has to wait while another replays a shard."""
    answers: dict[int, Round] = {}
    while len(answers) < len(workers):
        for number, worker in enumerate(workers):
            if number not in answers and (answer := next(worker)) is not None:
                answers[number] = answer
            child.heartbeat()
    return [answers[number] for number in range(len(workers))]
