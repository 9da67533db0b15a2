"""How likely a model finds the right answers: for each byte, which all tokenizers agree on."""

import math
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count, islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torchmetrics import Metric

from trainrelay.artifact.decoder import Decoder
from trainrelay.artifact.processor_runtime import RawRow
from trainrelay.evaluation.comparison.paired_pass import PairedPass
from trainrelay.evaluation.language.texts import Text, TextEncoder
from trainrelay.evaluation.scores import Batch, Predictor, Scores
from trainrelay.process import child
from trainrelay.recipe.sections.promote import BITS_PER_BYTE, PromoteConfig

MONITOR = {"metric": BITS_PER_BYTE, "mode": "min"}

_ROWS_AT_ONCE = 256


class TextScore(NamedTuple):
    """Sums over one answer. Its end token counts as a token, and has no bytes."""

    bits: float
    bytes: int
    nats: float
    right_tokens: int
    tokens: int


class ScoredText(NamedTuple):
    row: RawRow
    scores: Sequence[TextScore]
    """One for each model."""


def score_text(encoder: TextEncoder, decoder: Decoder, text: Text) -> TextScore:
    """`text` fits the model's context."""
    child.heartbeat()
    prompt, answer = encoder.encode(text)
    found = decoder.score(prompt + answer, [False] * len(prompt) + [True] * len(answer))
    nats, right = -float(found.log_probs.sum()), int((found.best == np.array(answer)).sum())
    # An unknown token is easy to predict, and says nothing. What it hides costs a blind guess.
    lost = _lost_bytes(text.answer, encoder.decode(answer, prompt))
    size = len(text.answer.encode())
    return TextScore(nats / math.log(2) + 8 * lost, size, nats, right, len(answer))


def _lost_bytes(wanted: str, written: str) -> int:
    """A template may trim an answer, and a tokenizer may compose its accents. Neither is a loss."""
    before, after = (
        Counter(unicodedata.normalize("NFC", each).strip().encode()) for each in (wanted, written)
    )
    return (before - after).total()


def text_figures(scores: Sequence[TextScore]) -> dict[str, float]:
    total = Scores(objective := _Likelihood(), objective.metrics())
    total.add(_as_table(scores), None)
    return total.compute()


def compare_texts(scored: Iterable[ScoredText], settings: PromoteConfig, seed: int) -> PairedPass:
    """Each text has the challenger's score, and then the champion's."""
    paired = PairedPass(_Likelihood(), MONITOR, settings, seed, None)
    paired.score([_Side(0), _Side(1)], _batches(iter(scored)))
    return paired


class _Ratio(Metric):
    sums: Tensor

    def __init__(self, above: str, below: str) -> None:
        """The names are those of a `TextScore`'s fields."""
        super().__init__()
        self.columns = [TextScore._fields.index(name) for name in (above, below)]
        self.add_state("sums", torch.zeros(2, dtype=torch.float64), dist_reduce_fx="sum")

    def update(self, table: Tensor) -> None:
        self.sums += table[:, self.columns].sum(0)

    def compute(self) -> Tensor:
        return self.sums[0] / self.sums[1]


class _Likelihood:
    """An objective whose outputs are a `TextScore` for each row."""

    def metrics(self) -> dict[str, Metric]:
        return {
            BITS_PER_BYTE: _Ratio("bits", "bytes"),
            "loss": _Ratio("nats", "tokens"),
            "accuracy": _Ratio("right_tokens", "tokens"),
        }

    def score(self, metrics: Mapping[str, Metric], table: Tensor, batch: object) -> None:
        for metric in metrics.values():
            metric.update(table)

    def labels(self, batch: object) -> None:
        """A text has no class."""


class _Rows(NamedTuple):
    rows: list[ScoredText]
    raw: list[RawRow]


@dataclass
class _Side(Predictor):
    index: int

    def predict(self, batch: Batch) -> Tensor:
        return _as_table([each.scores[self.index] for each in batch.shared.rows])


def _batches(scored: Iterator[ScoredText]) -> Iterator[Batch]:
    for number in count():
        if not (rows := list(islice(scored, _ROWS_AT_ONCE))):
            return
        yield Batch(number, torch.arange(len(rows)), _Rows(rows, [each.row for each in rows]))


def _as_table(scores: Sequence[TextScore]) -> Tensor:
    return torch.tensor(scores, dtype=torch.float64).reshape(-1, len(TextScore._fields))
