"""Random rows for any model, and an objective for any output."""

import torch
from torch.nn.utils.rnn import pad_sequence

from trainrelay.model_zoo.objectives import MeanError, Supervised


class Rows:
    """`inputs` has a shape for each float input, or `ids`, `tokens`, `mask` or `length`."""

    def __init__(self, inputs, seed):
        self.inputs, self.seed = inputs, seed

    def __len__(self):
        return 16

    def __getitem__(self, index):
        generator = torch.Generator().manual_seed(1000 * self.seed + index)
        length = 4 + 5 * index % 9
        kinds = {
            "ids": lambda: torch.randint(1, 40, (4,), generator=generator),
            "tokens": lambda: torch.randint(4, 40, (length,), generator=generator),
            "mask": lambda: torch.ones(length, dtype=torch.long),
            "length": lambda: torch.tensor(length),
        }
        row = {
            name: kinds[kind]() if isinstance(kind, str) else torch.randn(kind, generator=generator)
            for name, kind in self.inputs.items()
        }
        return row | {"labels": torch.tensor(index % 2.0)}


def pad(rows):
    columns = {key: [row[key] for row in rows] for key in rows[0]}
    return {
        key: pad_sequence(values, batch_first=True) if values[0].ndim else torch.stack(values)
        for key, values in columns.items()
    }


class MeanOutput(Supervised):
    """Pulls the mean of each row's output towards its label."""

    def errors(self, outputs, batch):
        first = self.predictions(outputs)
        return (first.reshape(len(first), -1).mean(1) - self.labels(batch)).square()

    def loss(self, model, batch):
        return self.errors(self.predict(model, batch), batch).mean()

    def metrics(self):
        return {"error": MeanError()}

    def score(self, metrics, outputs, batch):
        metrics["error"].update(self.errors(outputs, batch))
