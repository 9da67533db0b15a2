import pytest
from torch.utils.data import ChainDataset, ConcatDataset, IterableDataset, Subset, random_split

from trainrelay.data.loading import SeededSamples
from trainrelay.data.raw_rows import find_raw_rows, take
from trainrelay.data.validation import ValidationData
from trainrelay.errors import DataError


class Numbers(list):
    def raw(self, index):
        return {"n": self[index]}

    def truth(self, index):
        return -self[index]


class Stream(IterableDataset):
    def __iter__(self):
        return iter(range(3))

    def raw_rows(self):
        return ({"n": each} for each in self)


def samples_of(dataset):
    return SeededSamples(dataset, list, 0, "test")


@pytest.mark.parametrize(
    "dataset",
    [
        Subset(random_split(Numbers(range(20)), [9, 11])[1], [7, 2, 5]),
        Subset(ConcatDataset([Numbers([5, 6]), Numbers([]), Numbers([7, 8])]), [2, 0, 3, 1]),
        ChainDataset([Stream(), Stream()]),
    ],
)
def test_rows_and_truths_are_those_of_the_samples_that_validation_reads(dataset):
    samples = samples_of(dataset)
    seen = [each for group in ValidationData(samples, 2).groups() for each in group]
    raw = find_raw_rows(samples)
    assert [row["n"] for row in raw] == [raw[i]["n"] for i in range(len(seen))] == seen
    assert samples.is_stream or [-raw.truth(i) for i in range(len(seen))] == seen
    with pytest.raises(DataError, match="fewer rows"):
        take(iter(raw), len(seen) + 1)


def test_a_set_has_none_unless_every_part_has_the_method():
    unscaled = type("Unscaled", (list,), {"raw": [1.0]})([0.5])
    for dataset in (unscaled, ConcatDataset([Numbers([1]), [2]])):
        assert find_raw_rows(samples_of(dataset)) is None
