"""Reads the lanes of one worker. A lane is a series of shards, which are read one after another."""

import copy
import itertools
import logging
import random
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash

from trainrelay.data.shards import hugging_face
from trainrelay.data.shards.packing import Packed, pack, share
from trainrelay.errors import DataError
from trainrelay.reproducibility.generators import comparable_state, reseed_generators
from trainrelay.reproducibility.seeding import reseed, seed_for

log = logging.getLogger(__name__)


class Cursor(NamedTuple):
    """Where a chunk is. It is all that a resume needs of a lane."""

    shard: int
    chunk: int
    state: Any
    """The shard's own, from just before the chunk."""
    digest: str
    """Of the chunk's samples, and of the random numbers that reading them drew."""


class Chunk(NamedTuple):
    cursor: Cursor
    samples: Sequence[Packed]


Round = dict[int, Chunk]
"""The next chunk of each lane that has one left."""


@dataclass
class ShardReader:
    dataset: Any
    seed: int
    purpose: str
    shards: int
    lanes: int
    chunk_size: int

    def __post_init__(self) -> None:
        self._sets_epoch = not hugging_face.must_keep_order(self.dataset)
        self._trusts_state = not hugging_face.has_shuffle_buffer(self.dataset)

    def rounds(
        self, lanes: Sequence[int], first_epoch: int, cursors: Mapping[int, Cursor] | None
    ) -> Iterator[Round | None]:
        """An empty round ends an epoch. None only shows that a resume makes progress."""
        hugging_face.read_reproducibly()
        whole = _SeededStream(self.dataset, self.seed, self.purpose)
        for epoch in itertools.count(first_epoch):
            self._set_epoch(whole, epoch)
            generator = np.random.RandomState(seed_for(self.seed, self.purpose, "shards", epoch))
            order = generator.permutation(self.shards).tolist()
            live = {
                lane: self._lane(
                    whole, epoch, self._of_lane(order, lane), (cursors or {}).get(lane)
                )
                for lane in lanes
                if cursors is None or lane in cursors
            }
            cursors = None
            while chunks := (yield from _next_round(live)):
                yield chunks
            yield {}

    def _of_lane(self, order: list[int], lane: int) -> list[int]:
        return order[self.shards * lane // self.lanes : self.shards * (lane + 1) // self.lanes]

    def _lane(
        self, whole: "_SeededStream", epoch: int, shards: list[int], cursor: Cursor | None
    ) -> Iterator[Chunk | None]:
        if cursor:
            yield from self._resume(whole, epoch, cursor)
            shards = shards[shards.index(cursor.shard) + 1 :]
        for shard in shards:
            yield from self._chunks(whole, epoch, shard)

    def _resume(self, whole: "_SeededStream", epoch: int, cursor: Cursor) -> Iterator[Chunk | None]:
        """A state may leave out a buffer, so it counts only if it gives the same chunk again."""
        shard, number, state, digest = cursor
        if state is not None:
            chunks = self._chunks(whole, epoch, shard, number, state)
            if (first := next(chunks, None)) and first.cursor.digest == digest:
                yield from itertools.chain([first], chunks)
                return
            del chunks
        if skipped := number * self.chunk_size:
            log.info(
                "shard %d of data.train has no state that restores it, so it resumes by replay: "
                "%d samples are read again",
                *(shard, skipped),
            )
        chunks = self._chunks(whole, epoch, shard)
        yield from (None for _ in itertools.islice(chunks, number))
        if not (first := next(chunks, None)):
            raise DataError(
                f"data.train has changed: shard {shard} had more than {skipped} samples, and now "
                "ends sooner. Restore the data, or start a new run"
            )
        if first.cursor.digest != digest:
            log.warning(
                "shard %d of data.train gives other samples than before the resume: it has "
                "changed, is rounded differently here, or has randomness that no seed reaches",
                shard,
            )
        yield from itertools.chain([first], chunks)

    def _chunks(
        self, whole: "_SeededStream", epoch: int, index: int, first: int = 0, state: Any = None
    ) -> Iterator[Chunk]:
        whole.seek(epoch)  # The same for each shard, since `shard` may deal out rows at random.
        stream = self.dataset.shard(self.shards, index)
        shard = _SeededStream(stream, self.seed, f"{self.purpose} shard {index}")
        self._set_epoch(shard, epoch)
        if state is not None:
            stream.load_state_dict(copy.deepcopy(state))
        has_state = self._trusts_state and hasattr(stream, "state_dict")
        shard.seek(epoch)
        items = iter(stream)
        for number in itertools.count(first):
            shard.seek(epoch, number)
            samples = [*map(pack, itertools.islice(items, self.chunk_size))]
            if not samples:
                return
            cursor = Cursor(index, number, state, shard.digest(samples))
            is_full = len(samples) == self.chunk_size
            state = copy.deepcopy(stream.state_dict()) if has_state and is_full else None
            yield Chunk(cursor, samples)
            if not is_full:
                return

    def _set_epoch(self, seeded: "_SeededStream", epoch: int) -> None:
        seeded.seek(epoch)
        if self._sets_epoch and hasattr(seeded.stream, "set_epoch"):
            seeded.stream.set_epoch(epoch)


class _SeededStream:
    """Shards may share a generator, and which of them share a process depends on the workers.

    So every generator is seeded before each use.
    """

    def __init__(self, stream: Any, seed: int, purpose: str) -> None:
        self.stream, self.seed, self.purpose = stream, seed, purpose
        self._generators = hugging_face.other_generators(stream)

    def seek(self, *position: int) -> None:
        reseed_generators(self._generators, self.seed, self.purpose, *position)
        reseed(self.seed, self.purpose, *position)
        if hasattr(self.stream, "reseed"):
            self.stream.reseed(seed_for(self.seed, self.purpose, "data", *position))

    def digest(self, samples: Sequence[bytes]) -> str:
        drawn = random.random(), np.random.random(), torch.rand((), device="cpu").item()
        held = [*map(comparable_state, self._generators.values())]
        hasher = xxhash.xxh3_64(repr((drawn, held)).encode())
        for sample in samples:
            hasher.update(sample)
        return hasher.hexdigest()


def _next_round(live: dict[int, Iterator[Chunk | None]]) -> Generator[None, None, Round]:
    chunks: Round = {}
    for lane, reading in live.items():
        for chunk in reading:
            if chunk:
                chunks[lane] = chunk
                break
            yield None
    return chunks


def shared(chunks: Round | None) -> Round | None:
    """For a worker's round, on its way to the training process."""
    if not chunks:
        return chunks
    samples = iter(share([sample for chunk in chunks.values() for sample in chunk.samples]))
    return {
        lane: Chunk(cursor, list(itertools.islice(samples, len(own))))
        for lane, (cursor, own) in chunks.items()
    }
