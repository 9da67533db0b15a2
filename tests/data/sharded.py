"""A user's file: streams with shards. Each sample's first value is its number in the stream."""

import copy
import os
import random
from pathlib import Path

import numpy as np
import torch

SIZES = [37, 0, 5, 70, 16, 1, 32]


class Numbered(torch.utils.data.IterableDataset):
    """It has no state, and all of its shards share one generator."""

    def __init__(self, sizes=SIZES, width=6, reads=None):
        self.sizes, self.width, self.reads = sizes, width, reads
        self.num_shards, self.parts, self.epoch = len(sizes), range(len(sizes)), 0
        self.generator = np.random.default_rng(0)

    def shard(self, num_shards, index):
        part = copy.copy(self)
        part.parts = self.parts[index::num_shards]
        return part

    def set_epoch(self, epoch):
        self.epoch = epoch

    def numbers(self):
        starts = np.cumsum([0, *self.sizes]).tolist()
        return [number for part in self.parts for number in range(*starts[part : part + 2])]

    def sample(self, number):
        if self.reads:
            with Path(self.reads).open("a") as file:
                file.write(f"{number} {os.getpid()}\n")
        values = torch.randn(self.width) + random.random() + self.generator.random()
        values[:2] = torch.tensor([number, self.epoch]) / 256
        return values, number % 3

    def __iter__(self):
        return map(self.sample, self.numbers())


class Counted(Numbered):
    position = 0

    def __iter__(self):
        for number in self.numbers()[self.position :]:
            self.position += 1
            yield self.sample(number)

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class Buffered(Counted):
    """Its state is ahead of what it has given, by a buffer that it does not save."""

    def __iter__(self):
        buffer = []
        for sample in super().__iter__():
            buffer.append(sample)
            if len(buffer) == 8:
                yield buffer.pop(random.randrange(8))
        yield from buffer


class ShardedLater(Numbered):
    def __init__(self, marker):
        super().__init__()
        if not Path(marker).exists():
            self.shard = None


def write_parquet(folder, sizes=SIZES):
    import pyarrow as pa
    import pyarrow.parquet as pq

    Path(folder).mkdir(exist_ok=True)
    for index, size in enumerate(sizes):
        numbers = pa.array(range(sum(sizes[:index]), sum(sizes[:index]) + size), pa.int64())
        table = pa.table({"number": numbers})
        with pq.ParquetWriter(f"{folder}/{index}.parquet", table.schema) as writer:
            if size:  # The library fails on a row group without rows.
                writer.write_table(table, 10)
    return str(folder)


def parquet(folder):
    from datasets import load_dataset

    files = sorted(map(str, Path(folder).glob("*.parquet")))
    return load_dataset("parquet", data_files=files, split="train", streaming=True)


def noisy(row):
    return {"x": [row["number"] / 256, *np.random.rand(5).tolist()], "labels": row["number"] % 3}


def shuffled(folder):
    rows = parquet(folder).shuffle(seed=0, buffer_size=20)
    return rows.map(noisy, remove_columns="number").with_format("torch")


def pairs(rows):
    return torch.stack([row["x"] for row in rows]), torch.stack([row["labels"] for row in rows])
