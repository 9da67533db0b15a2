"""Data sets and objectives as a user would write them. The same seed gives the same rows."""

import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import default_collate

from trainrelay.model_zoo.objectives import Classification, MeanScore


class Rows:
    """Random tensors of one shape. The first value of row `rare` is `value`."""

    classes = ["ant", "bee", "wasp"]
    preprocessing = {"mean": torch.zeros(2), "resize": (8, 8)}

    def __init__(self, shape=(6,), count=24, seed=0, rare=None, value=50.0):
        self.shape, self.count, self.seed, self.rare, self.value = shape, count, seed, rare, value

    def __len__(self):
        return self.count

    def generator(self, index):
        return torch.Generator().manual_seed(self.seed * 1_000_003 + index)

    def __getitem__(self, index):
        row = torch.randn(self.shape, generator=self.generator(index))
        if index == self.rare:
            row.view(-1)[0] = self.value
        return row, index % 3


class Sentences(Rows):
    """Token ids of `shortest` to `longest` places. Row `rare` has `value` of them."""

    def __init__(self, shortest=3, longest=9, **args):
        super().__init__(**args)
        self.shortest, self.longest = shortest, longest

    def __getitem__(self, index):
        length = self.shortest + (5 * index) % (self.longest - self.shortest + 1)
        length = int(self.value) if index == self.rare else length
        return torch.randint(1, 20, (length,), generator=self.generator(index)), index % 3


def pad(samples):
    tokens, labels = zip(*samples, strict=True)
    return pad_sequence(tokens, batch_first=True), torch.tensor(labels)


def pad_with_lengths(samples):
    tokens, labels = pad(samples)
    return tokens, (tokens != 0).sum(1), labels


def pad_with_mask(samples):
    tokens, labels = pad(samples)
    return {"input_ids": tokens, "attention_mask": tokens != 0, "labels": labels}


def pad_with_number(samples):
    tokens, labels = pad(samples)
    return tokens, tokens.shape[1], labels


def time_first(samples):
    tokens, labels = pad(samples)
    return tokens.T, labels


def nested(samples):
    rows, labels = default_collate(samples)
    return {"left": rows[:, :3], "right": rows[:, 3:]}, rows.sum(1) > 0, labels


class Pictures(Rows):
    """Each of a size of its own."""

    def __getitem__(self, index):
        sides = 32 + 8 * (index % 3), 48 - 8 * (index % 2)
        return torch.rand(3, *sides, generator=self.generator(index)), index % 3


def listed(samples):
    return tuple(map(list, zip(*samples, strict=True)))


class Boxes:
    """The objective of a detector, as far as an export needs one."""

    def inputs(self, batch):
        return (batch[0],), {}

    def metrics(self):
        return {"boxes": MeanScore()}

    def score(self, metrics, outputs, batch):
        metrics["boxes"].update(torch.tensor([float(len(each["boxes"])) for each in outputs]))


class Unscored(Classification):
    """For outputs that are no logits."""

    def metrics(self):
        return {}

    def score(self, metrics, outputs, batch):
        pass
