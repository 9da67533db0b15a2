"""Streams with shards: their order, who reads them, and where they resume."""

import logging
import random
import threading
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from torchvision import tv_tensors

from tests.data import sharded
from tests.data.sharded import SIZES, Buffered, Counted, Numbered
from tests.data.test_batches import content, data_of, noisy_collate, take
from trainrelay.data.loading import stream_in_worker
from trainrelay.data.shards import packing
from trainrelay.data.training import DataPosition
from trainrelay.data.validation import ValidationData
from trainrelay.errors import DataError

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")

ROWS = list(range(sum(SIZES)))
STEPS = 21
"""In an epoch. The last has one sample."""


def numbers(steps):
    return [round(256 * row[0].item()) for step in steps for row in step.batches[0][0]]


@pytest.mark.parametrize("open_shards", [1, 3, 16])
def test_each_epoch_has_every_sample_once_in_a_new_order(open_shards):
    steps = take(data_of(Numbered(), open_shards=open_shards), 2 * STEPS)
    first, second = numbers(steps[:STEPS]), numbers(steps[STEPS:])
    assert sorted(first) == sorted(second) == ROWS and first != second
    places = [(epoch + (n == STEPS), n % STEPS) for epoch in (0, 1) for n in range(1, STEPS + 1)]
    assert [step.next_position[:2] for step in steps] == places
    assert [256 * step.batches[0][0][0, 1] for step in steps] == [0] * STEPS + [1] * STEPS


def test_a_batch_mixes_the_open_shards_and_no_two_samples_get_the_same_noise():
    steps = take(data_of(Numbered([40] * 4)), 40)
    for step in steps:
        assert Counter(number // 40 for number in numbers([step])) == dict.fromkeys(range(4), 2)
    noise = torch.cat([step.batches[0][0][:, 2:] for step in steps])
    assert len(noise.unique(dim=0)) == 320


def test_drop_last_leaves_out_only_the_short_batch():
    steps = take(data_of(Numbered(), drop_last=True), STEPS)
    assert [step.total for step in steps] == [8] * STEPS
    assert steps[STEPS - 2].next_position[:2] == (1, 0)


@pytest.mark.parametrize(("workers", "width"), [(1, 6), (3, 20_000), (8, 6)])
def test_the_workers_share_the_shards_and_change_nothing(workers, width, tmp_path):
    def steps(workers, reads=None):
        stream = Counted(width=width, reads=reads)
        found = take(data_of(stream, None, noisy_collate, workers=workers), STEPS + 2)
        return [(step.batches[0].numpy().tobytes(), step.next_position) for step in found]

    assert steps(workers, tmp_path / "reads") == steps(0)
    readers = {line.split()[1] for line in (tmp_path / "reads").read_text().splitlines()}
    assert len(readers) >= min(workers, 6)


@pytest.mark.parametrize("kind", [Numbered, Counted, Buffered])
@pytest.mark.parametrize("settings", [{"open_shards": 3}, {"drop_last": True, "batch_size": 20}])
def test_it_resumes_exactly_from_every_step(kind, settings, caplog):
    steps = take(data_of(kind(), **settings), 2 * STEPS)
    for done, step in enumerate(steps[: STEPS + 2], 1):
        resumed = take(data_of(kind(), **settings), 5, step.next_position)
        assert content(resumed) == content(steps[done : done + 5])
    assert not [each for each in caplog.records if each.levelno > logging.INFO]


def test_other_workers_resume_by_replay_too():
    steps = take(data_of(Numbered()), STEPS + 2)
    resumed = take(data_of(Numbered(), workers=3), 9, steps[13].next_position)
    assert content(resumed) == content(steps[14:])


@pytest.mark.parametrize(("kind", "most"), [(Counted, 2 * 2 * 16), (Numbered, 2 * 80)])
def test_a_resume_reads_no_more_than_the_open_shards_again(kind, most, tmp_path):
    def data(reads=None):
        return data_of(kind([80] * 8, reads=reads), open_shards=2)

    take(data(tmp_path / "reads"), 1, take(data(), 75)[-1].next_position)
    assert len((tmp_path / "reads").read_text().splitlines()) <= most


def test_a_position_from_a_warm_start_is_found_by_reading():
    steps = take(data_of(Counted()), 2 * STEPS)
    assert content(take(data_of(Counted()), 4, DataPosition(1, 5))) == content(steps[26:30])


def test_open_shards_0_keeps_the_order_of_the_whole_stream():
    assert numbers(take(data_of(Numbered(), open_shards=0), STEPS)) == ROWS


@pytest.mark.parametrize(
    ("now", "message"),
    [
        (Numbered([50] * 3), "it had 2 shards, and now has 3"),
        (Numbered([9] * 2), "had more than 16 samples, and now ends sooner"),
        (iter([]), "no longer has num_shards"),
    ],
)
def test_a_resume_refuses_other_shards(now, message):
    position = take(data_of(Numbered([50] * 2)), 4)[-1].next_position
    with pytest.raises(DataError, match=message):
        take(data_of(now), 1, position)


def test_a_resume_warns_of_other_samples(caplog):
    take(data_of(Counted(width=7)), 1, take(data_of(Counted()), 9)[-1].next_position)
    assert "gives other samples than before the resume" in caplog.text


class Unpicklable(Numbered):
    def sample(self, number):
        return threading.Lock()


@pytest.mark.parametrize(
    ("stream", "workers", "message"),
    [
        (Numbered([0, 0]), 0, "has no samples"),
        (Numbered([]), 0, "num_shards should be a whole number above 0, not 0"),
        (Unpicklable(), 1, "cannot be sent to another process.*data.open_shards: 0"),
    ],
)
def test_a_stream_that_cannot_be_read_says_why(stream, workers, message):
    with pytest.raises(DataError, match=message):
        take(data_of(stream, workers=workers), 1)


def test_a_packed_sample_keeps_its_types_and_leaves_what_it_is_a_view_of():
    boxes = tv_tensors.BoundingBoxes([[0, 1, 2, 3]], format="XYWH", canvas_size=(8, 9))
    plain = [torch.rand(100_000, 2)[5], torch.rand(3).bfloat16(), torch.eye(2).to_sparse()]
    packed = packing.pack({"boxes": boxes, "plain": plain})
    sample = packing.unpack(packed)
    assert len(packed) < 4000
    torch.testing.assert_close(sample, {"boxes": boxes, "plain": plain}, rtol=0, atol=0)
    assert type(sample["boxes"]) is type(boxes) and vars(sample["boxes"]) == vars(boxes)


def rarely_noisy(rows):
    return {"number": [number + 0.5 * (random.random() < 0.05) for number in rows["number"]]}


def doubled(rows):
    return {"number": [number + half for number in rows["number"] for half in (0, 0.5)]}


def interleaved(rows):
    from datasets import interleave_datasets

    others = rows.map(lambda row: {"number": -row["number"]}, features=rows.features)
    return interleave_datasets([rows, others], [0.5, 0.5], seed=0)


PIPELINES = {
    "plain": lambda rows: rows,
    "random map": lambda rows: rows.map(sharded.noisy).with_format("torch"),
    "batched map": lambda rows: rows.map(doubled, batched=True, batch_size=25),
    "filter": lambda rows: rows.filter(lambda row: row["number"] % 5),
    "random batched map": lambda rows: rows.map(rarely_noisy, batched=True, batch_size=50),
    "shuffle": lambda rows: rows.shuffle(seed=1, buffer_size=20),
    "shuffle of a random map": lambda rows: rows.map(sharded.noisy).shuffle(seed=1, buffer_size=20),
    "skip": lambda rows: rows.skip(40),
    "interleave": interleaved,
}
RESUMED_BY_STATE = ("plain", "random map", "batched map", "filter", "skip")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    pytest.importorskip("datasets")
    return sharded.write_parquet(tmp_path_factory.mktemp("parquet"))


@pytest.fixture(scope="module")
def rows(folder):
    return sharded.parquet(folder)


def values(steps):
    return [[(float(row["number"]), str(row.get("x"))) for row in s.batches[0]] for s in steps]


@pytest.mark.parametrize("name", PIPELINES)
def test_hugging_faces_streams_resume_exactly(name, rows, caplog):
    def data(**settings):
        return data_of(PIPELINES[name](rows), collate=list, open_shards=3, **settings)

    caplog.set_level(logging.INFO, "trainrelay")
    steps = take(data(), STEPS + 9)
    for done in (12, 16, STEPS):
        resumed = take(data(), 9, steps[done - 1].next_position)
        assert values(resumed) == values(steps[done : done + 9])
    assert "other samples" not in caplog.text
    assert name not in RESUMED_BY_STATE or "replay" not in caplog.text
    if name not in RESUMED_BY_STATE:
        assert values(take(data(workers=2), STEPS + 2)) == values(steps[: STEPS + 2])


@pytest.mark.parametrize("is_shuffled", [False, True])
def test_skip_and_take_split_the_rows_in_every_epoch(is_shuffled, rows):
    rows = rows.shuffle(seed=0, buffer_size=30) if is_shuffled else rows
    held_out = [row["number"] for row in rows.take(41)]
    steps = take(data_of(rows.skip(41), collate=list, workers=1), 30)
    for epoch in (steps[:15], steps[15:]):
        assert sorted(held_out + [row["number"] for s in epoch for row in s.batches[0]]) == ROWS


def test_a_split_by_index_holds_in_every_epoch(rows):
    held_out = [row["number"] for row in rows.filter(lambda _, at: at < 41, with_indices=True)]
    steps = take(data_of(rows.filter(lambda _, at: at >= 41, with_indices=True), collate=list), 45)
    for epoch in (steps[:15], steps[15:30], steps[30:]):
        assert sorted(held_out + [row["number"] for s in epoch for row in s.batches[0]]) == ROWS


def test_an_added_column_stays_with_its_rows(rows):
    rows = rows.add_column("label", ROWS)
    steps = take(data_of(rows, collate=list), 3 * STEPS)
    assert all(row["label"] == row["number"] for step in steps for row in step.batches[0])


def test_a_shuffled_shard_is_read_without_threads_and_ends_without_a_wait(rows, monkeypatch):
    threads, waits = set(), []
    monkeypatch.setattr("datasets.iterable_dataset.time", SimpleNamespace(sleep=waits.append))
    rows = rows.map(lambda _: threads.add(threading.current_thread()) or {}).shuffle(seed=0)
    take(data_of(rows), STEPS)
    assert threads == {threading.current_thread()} and not any(waits)


def test_a_shuffle_without_a_seed_is_refused(rows):
    with pytest.raises(DataError, match=r"without a seed.*shuffle\(seed=0\)"):
        take(data_of(rows.shuffle()), 1)


def test_validation_keeps_the_order_of_the_whole_stream_in_a_worker_too(rows):
    rows = rows.shuffle(seed=0, buffer_size=30)
    validation = ValidationData(data_of(rows, collate=list).samples, 500)
    expected = [list(rows)]
    assert list(validation.batches(workers=2)) == expected
    assert list(stream_in_worker(lambda: iter(validation.batches()), workers=1)) == expected
