"""Generators that the user's data holds are seeded by position, as the global ones are."""

import random
from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils.data import IterableDataset, default_collate

from tests.data.test_batches import content, data_of, take
from trainrelay.data.loading import SeededSamples
from trainrelay.data.validation import ValidationData

MODULE_GENERATOR = np.random.default_rng()


class Noise:
    """It holds one unseeded generator of each kind."""

    def __init__(self):
        self.all = [random.Random(), np.random.default_rng(), np.random.RandomState()]
        self.options = {"generator": torch.Generator()}

    def __call__(self, value):
        drawn = torch.rand((), dtype=torch.float64, **self.options).item()
        return value + drawn + sum(each.random() for each in self.all)


def closure():
    generator = np.random.default_rng()
    return lambda value: value + generator.random()


def add(generator, value):
    return value + generator.random()


def from_module(value):
    return value + MODULE_GENERATOR.random()


class Zeros:
    def __init__(self, transform=float):
        self.transforms = [transform]

    def __len__(self):
        return 20

    def __getitem__(self, index):
        return self.transforms[0](0)


class Lazy(Zeros):
    generator = None

    def __getitem__(self, index):
        self.generator = self.generator or np.random.default_rng()
        return self.generator.random()


class NewEachEpoch(Lazy):
    def set_epoch(self, epoch):
        self.generator = np.random.default_rng(epoch)


class Replayed(IterableDataset):
    def __init__(self, transform=float):
        self.transform = transform

    def __iter__(self):
        return (self.transform(0) for _ in range(20))


class Saved(Replayed):
    position = 0

    def __iter__(self):
        while self.position < 20:
            self.position += 1
            yield self.transform(0)
        self.position = 0

    def state_dict(self):
        return self.position

    def load_state_dict(self, position):
        self.position = position


class Collate:
    def __init__(self):
        self.noise = Noise()

    def __call__(self, samples):
        return default_collate([*map(self.noise, samples)])


class LazyCollate:
    noise = None

    def __call__(self, samples):
        self.noise = self.noise or Noise()
        return default_collate([*map(self.noise, samples)])


class Shuffler:
    def __init__(self):
        self.generator = np.random.default_rng()

    def __iter__(self):
        return iter(self.generator.permutation(20).tolist())


KINDS = {
    "transform": lambda: (Zeros(Noise()),),
    "closure": lambda: (Zeros(closure()),),
    "partial": lambda: (Zeros(partial(add, random.Random())),),
    "module": lambda: (Zeros(from_module),),
    "made at the first read": lambda: (Lazy(),),
    "made by set_epoch": lambda: (NewEachEpoch(),),
    "collate": lambda: (Zeros(), None, Collate()),
    "made by the first collate": lambda: (Zeros(), None, LazyCollate()),
    "made by a stream's first collate": lambda: (Replayed(), None, LazyCollate()),
    "replayed stream": lambda: (Replayed(Noise()),),
    "saved stream": lambda: (Saved(Noise()),),
    "stream's collate": lambda: (Replayed(), None, Collate()),
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_resume_draws_the_same_noise_and_no_two_samples_do(kind):
    whole = take(data_of(*KINDS[kind](), accumulate=2), 7)
    for done in (1, 3, 4):
        rest = take(data_of(*KINDS[kind](), accumulate=2), 7 - done, whole[done - 1].next_position)
        assert content(rest) == content(whole[done:])
    drawn = torch.cat([batch for step in whole for batch in step.batches])
    assert len(drawn.unique()) == len(drawn) == 48


@pytest.mark.parametrize("kind", ["transform", "collate", "made at the first read"])
def test_two_workers_draw_what_the_training_process_would(kind):
    alone, shared = (take(data_of(*KINDS[kind](), workers=count), 6) for count in (0, 2))
    assert content(shared) == content(alone)


def test_a_samplers_generator_gives_each_epoch_its_order():
    whole = take(data_of(range(20), Shuffler()), 6)
    assert content(take(data_of(range(20), Shuffler()), 2, whole[3].next_position)) == content(
        whole[4:]
    )
    assert not torch.equal(whole[0].batches[0], whole[3].batches[0])


@pytest.mark.parametrize("kind", [Zeros, Replayed, Saved])
def test_validation_draws_the_same_noise_in_each_pass(kind):
    batches = ValidationData(SeededSamples(kind(Noise()), Collate(), 0, "val"), 8).batches()
    assert torch.equal(torch.cat(list(batches)), torch.cat(list(batches)))


def test_a_streams_first_pass_keeps_the_users_seed():
    def make():
        return Replayed(partial(add, random.Random(7)))

    samples = SeededSamples(make(), list, 0, "val", rebuilt=lambda: nullcontext(make()))
    assert next(iter(ValidationData(samples, 20).batches())) == list(make())


def test_a_generator_that_a_stream_saves_is_left_alone():
    class Saving(Saved):
        def state_dict(self):
            return self.position, self.transform.args[0].getstate()

    steps = take(data_of(Saving(partial(add, random.Random(7))), collate=list), 2)
    expected = random.Random(7)
    assert steps[0].batches[0] + steps[1].batches[0] == [expected.random() for _ in range(16)]
