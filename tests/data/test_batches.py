"""The order and content of batches, with no model and no store."""

import itertools
import math
import multiprocessing
import random

import numpy as np
import pytest
import torch
from torch.utils.data import ChainDataset, Subset, default_collate

from tests.harness.tiny import Points
from tests.training import user_code
from trainrelay import tree
from trainrelay.data import loading, training
from trainrelay.data.loading import SeededSamples
from trainrelay.data.training import DataPosition, TrainingData
from trainrelay.data.validation import ValidationData
from trainrelay.errors import DataError
from trainrelay.recipe.schema import Recipe
from trainrelay.reproducibility.seeding import reseed


def data_of(dataset, sampler=None, collate=default_collate, accumulate=1, **settings):
    recipe = Recipe(
        name="any",
        model={"target": "any:model"},
        data={"batch_size": 8, **settings},
        train={"accumulate": accumulate},
    )
    return TrainingData(SeededSamples(dataset, collate, 0, "load"), sampler, recipe)


def take(data, count, start=None):
    return list(itertools.islice(data.steps(start or DataPosition()), count))


def content(steps):
    return [
        ([each.tolist() for each in tree.tensors(step.batches)], step.next_position)
        for step in steps
    ]


def with_sampler(**settings):
    points = Points(noise=1)
    return data_of(points, user_code.balanced(points, own_generator=True), **settings)


def noisy_collate(samples):
    return default_collate(samples)[0] + random.random()


KINDS = {
    "indexed": lambda **s: data_of(Points(noise=1), **s),
    "sampled": with_sampler,
    "own generator": lambda **s: data_of(Subset(user_code.OwnGenerator(), range(20)), **s),
    "replayed": lambda **s: data_of(user_code.Stream(20), collate=noisy_collate, **s),
    "chained": lambda **s: data_of(ChainDataset([user_code.Stream(9), user_code.Stream(7)]), **s),
    "rewinding": lambda **s: data_of(user_code.Rewinding(20), collate=noisy_collate, **s),
    "rewinding, whole batches": lambda **s: data_of(user_code.Rewinding(16), **s),
    "finishing": lambda **s: data_of(user_code.Finishing(20), **s),
    "finishing, whole batches": lambda **s: data_of(user_code.Finishing(16), **s),
}


@pytest.mark.parametrize("settings", [{}, {"drop_last": True, "accumulate": 3}])
@pytest.mark.parametrize("kind", KINDS)
def test_every_place_leads_to_the_same_batches(kind, settings):
    whole = take(KINDS[kind](**settings), 12)
    for done, step in enumerate(whole[:8], 1):
        rest = take(KINDS[kind](**settings), 12 - done, step.next_position)
        assert content(rest) == content(whole[done:]), done


def test_an_epoch_has_each_sample_once_and_a_new_order():
    steps = take(data_of(range(20)), 6)
    assert [step.sizes for step in steps] == [[8], [8], [4]] * 2
    assert [step.next_position[:2] for step in steps[:3]] == [(0, 1), (0, 2), (1, 0)]
    order = torch.cat([step.batches[0] for step in steps]).tolist()
    assert sorted(order[:20]) == sorted(order[20:]) == list(range(20))
    assert order[:20] != order[20:]


def test_drop_last_leaves_out_the_short_batch():
    for dataset in (range(20), user_code.Stream(20)):
        steps = take(data_of(dataset, drop_last=True), 3)
        assert [(step.sizes, step.next_position.epoch) for step in steps] == [
            ([8], 0),
            ([8], 1),
            ([8], 1),
        ]


def test_a_short_batch_is_cut_into_fewer_parts():
    assert [step.sizes for step in take(data_of(range(10), accumulate=3), 2)] == [[2, 3, 3], [2]]


def test_augmentation_differs_between_epochs_steps_and_parts():
    class Draws:
        def __len__(self):
            return 16

        def __getitem__(self, _):
            return random.random(), np.random.random(), torch.rand((), dtype=torch.float64)

    steps = take(data_of(Draws(), accumulate=2), 4)
    assert len(torch.cat(tree.tensors([step.batches for step in steps])).unique()) == 32 * 3


def test_a_weighted_sampler_draws_by_its_weights_and_sets_the_epochs_length():
    sampler = torch.utils.data.WeightedRandomSampler([9, 1, 0], 400)
    data = data_of(range(3), sampler, batch_size=200)
    first, _, second = (step.batches[0] for step in take(data, 3))
    assert data.steps_per_epoch == 2
    assert 160 < (first == 0).sum() < 200
    assert 2 not in first
    assert not torch.equal(first, second)


def test_an_endless_sampler_is_refused():
    with pytest.raises(DataError, match=r"data\.sampler does not end"):
        take(data_of(range(9), itertools.cycle(range(9))), 1)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: data_of([]), "data.train has no samples"),
        (lambda: data_of(user_code.Stream(0)), "data.train has no samples"),
        (lambda: data_of(range(5), drop_last=True), "5 samples, fewer than a batch of 8"),
        (lambda: data_of(user_code.Stream(5), drop_last=True), "fewer samples than a batch of 8"),
        (lambda: data_of(range(5), []), "data.sampler gave 0 samples"),
        (lambda: data_of(user_code.once()), "no batch in epoch 2; an iterable data set must start"),
    ],
)
def test_data_that_gives_no_batch_says_why(make, message):
    with pytest.raises(DataError, match=message):
        take(make(), 20)


def test_a_replay_that_runs_out_says_that_the_data_changed():
    with pytest.raises(DataError, match="has changed: epoch 1 had more than 4 batches"):
        take(data_of(user_code.Stream(20)), 1, DataPosition(0, 4))


@pytest.mark.parametrize("make", [user_code.OwnGenerator, user_code.Stream, user_code.Rewinding])
def test_validation_gives_the_same_batches_each_pass_even_after_half_of_one(make):
    batches = ValidationData(SeededSamples(make(), default_collate, 0, "val"), 8).batches()
    first = torch.cat([points for points, _ in batches])
    next(iter(batches))
    assert len(first) == 50
    assert torch.equal(torch.cat([points for points, _ in batches]), first)


def test_seeds_stay_what_stored_runs_were_trained_with():
    reseed(0, "forward", 3, 0, 1)
    drawn = random.getrandbits(16), np.random.randint(2**16), torch.initial_seed()
    assert drawn == (47877, 17448, 2350349287)
    assert take(data_of(range(8)), 1)[0].batches[0].tolist() == [5, 3, 4, 0, 2, 6, 1, 7]


def test_workers_that_an_errors_traceback_keeps_alive_are_stopped_at_exit():
    before = set(multiprocessing.active_children())
    steps = data_of(user_code.Unreadable(), workers=1).steps(DataPosition())
    with pytest.raises(DataError):
        next(steps)
    [worker] = set(multiprocessing.active_children()) - before
    loading._stop_workers()
    assert not worker.is_alive()


class Watched(Points):
    def __init__(self, fails_at=None):
        super().__init__(80)
        self.read, self.fails_at = [], fails_at

    def __getitem__(self, index):
        if index == self.fails_at:
            raise OSError("unreadable")
        self.read.append(index)
        return super().__getitem__(index)


@pytest.mark.parametrize(
    ("settings", "read"),
    [
        ({}, 80),
        ({"train": {"hooks": [{"target": "any:hook"}]}}, 8),
        ({"objective": {"target": "any:objective"}}, 8),
        ({"data": {"batch_size": 8, "collate": {"ref": "any:collate"}}}, 8),
    ],
)
def test_batches_are_loaded_early_only_if_no_code_of_the_users_could_tell(
    settings, read, monkeypatch
):
    monkeypatch.setattr(training, "_BURST_SECONDS", math.inf)
    settings = {"model": {"target": "any:model"}, "data": {"batch_size": 8}} | settings
    samples = SeededSamples(Watched(), default_collate, 0, "load")
    take(TrainingData(samples, None, Recipe(name="any", **settings)), 1)
    assert len(samples.dataset.read) == read


def test_a_sample_that_was_loaded_early_fails_in_its_own_step(monkeypatch):
    monkeypatch.setattr(training, "_BURST_SECONDS", math.inf)
    steps = data_of(Watched(fails_at=30), range(80)).steps(DataPosition())
    assert len(list(itertools.islice(steps, 3))) == 3
    with pytest.raises(OSError, match="unreadable"):
        next(steps)
