"""Compares a candidate with the full-precision file, on the right answers and on what it writes."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from itertools import chain, cycle, islice
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from trainrelay.artifact.decoder import Decoder, Tokens, left_padded
from trainrelay.artifact.processor_runtime import Arrays
from trainrelay.evaluation.language.likelihood import (
    ScoredText,
    TextScore,
    compare_texts,
    score_text,
    text_figures,
)
from trainrelay.evaluation.language.texts import Text, TextEncoder
from trainrelay.export.errors import CannotShip, last_line
from trainrelay.export.formats.base import Runner
from trainrelay.export.gate.gate import GateFindings
from trainrelay.export.optimize.base import Measurement
from trainrelay.process import child
from trainrelay.recipe.sections.promote import BITS_PER_BYTE, PromoteConfig

# One-sided, so the interval with both of its ends holds 95%.
_CONFIDENCE = 0.975
_PROMPTS, _BATCH_SIZE, _NEW_TOKENS = 32, 8, 32
_TIMED_TOKENS = 12


class _Written(NamedTuple):
    """What the full-precision file writes for a batch of prompts."""

    prompts: list[list[int]]
    tokens: Tokens
    counts: NDArray[np.bool_]
    """True up to each row's end token."""


class GenerationValidator:
    metric = BITS_PER_BYTE
    batched = False
    """No second pass is needed: answers are scored alone, and prompts are continued in batches."""

    def __init__(
        self,
        texts: Sequence[Text],
        encoder: TextEncoder,
        decoder: Decoder,
        findings: GateFindings,
        seed: int,
    ) -> None:
        """`decoder` runs the full-precision file, and `texts` fit its context."""
        self.texts, self.encoder, self.decoder = texts, encoder, decoder
        self.findings, self.seed = findings, seed
        self.input_names: Sequence[str] = [each["name"] for each in decoder.signature["inputs"]]
        self.full: Runner = lambda inputs: list(
            map(torch.from_numpy, decoder.run([each.numpy() for each in inputs]))
        )
        self._scores = [score_text(encoder, decoder, text) for text in texts]
        self.full_metrics: Mapping[str, float] = text_figures(self._scores)

    def measure(self, candidate: Runner, alone: bool = False) -> Measurement:
        decoder = self._decoder_of(candidate)
        changed = np.concatenate([_differences(decoder, each) for each in self._written])
        tokens = sum(int(each.counts.sum()) for each in self._written)
        scores = [score_text(self.encoder, decoder, text) for text in self.texts]
        metrics = text_figures(scores) | {"changed_texts": float((changed > 0).mean())}
        drop = metrics[self.metric] - self.full_metrics[self.metric]
        interval = partial(self._interval, scores, drop)
        return Measurement(metrics, drop, int(changed.sum()) / tokens, interval)

    def timed_call(self, runner: Runner) -> Callable[[], object]:
        return partial(self._decoder_of(runner).greedy, *self._typical_request)

    def check_sizes(self, candidate: Runner, measured: Measurement) -> None:
        """The gate's shortest and longest prompts and its largest batch, for two tokens each."""
        longest, decoder = self.findings.sizes["total"][1] - 1, self._decoder_of(candidate)
        batch = [1 + row % min(longest, 12) for row in range(max(self.findings.batch_sizes))]
        tokens = list(chain.from_iterable(self._written[0].prompts))
        for lengths in child.with_heartbeats([[1], batch, [longest]]):
            decoder.greedy([list(islice(cycle(tokens), each)) for each in lengths], 2)

    @cached_property
    def _written(self) -> list[_Written]:
        """The prompts are spread over the rows, since many tables are sorted."""
        chosen = self.texts[:: max(len(self.texts) // _PROMPTS, 1)][:_PROMPTS]
        prompts = sorted((self.encoder.encode(text)[0] for text in chosen), key=len)
        batches = (prompts[at : at + _BATCH_SIZE] for at in range(0, len(prompts), _BATCH_SIZE))
        return list(map(self._write, child.with_heartbeats(batches)))

    def _write(self, prompts: list[list[int]]) -> _Written:
        steps = min(_NEW_TOKENS, self.encoder.limit - max(map(len, prompts)))
        tokens = self.decoder.greedy(prompts, steps)
        ends = np.isin(tokens, self.encoder.end_ids)
        return _Written(prompts, tokens, ends.cumsum(1) - ends == 0)

    @cached_property
    def _typical_request(self) -> tuple[list[list[int]], int]:
        """A few tokens to write, after as many of a prompt as the data has for that many."""
        rows = [self.encoder.encode(text) for text in self.texts[:_PROMPTS]]
        prompt = sorted((each for each, _ in rows), key=len)[len(rows) // 2]
        answer = int(np.median([len(each) for _, each in rows]))
        steps = min(answer, _TIMED_TOKENS, self.encoder.limit - len(prompt))
        return [prompt[: max(len(prompt) * steps // answer, 1)]], steps

    def _interval(self, scores: Sequence[TextScore], drop: float) -> list[float] | None:
        pairs = zip(self.texts, scores, self._scores, strict=True)
        scored = (ScoredText(text.row, both) for text, *both in pairs)
        paired = compare_texts(scored, PromoteConfig(confidence=_CONFIDENCE), self.seed)
        margin = paired.result().margin
        return None if margin is None else [drop - margin, drop + margin]

    def _decoder_of(self, candidate: Runner) -> Decoder:
        def run(inputs: Arrays) -> Arrays:
            case = f"on input_ids of shape {list(inputs[0].shape)}, {inputs[1].shape[1]} in total"
            try:
                outputs = [each.numpy() for each in candidate(list(map(torch.from_numpy, inputs)))]
            except CannotShip:
                raise
            except Exception as error:
                raise CannotShip(f"it fails {case}: {last_line(error)}") from error
            # A model may rule a token out with -inf, but the best one must be a number.
            if not np.isfinite(outputs[0].max(2)).all():
                raise CannotShip(f"logits is not finite {case}")
            return outputs

        return Decoder(run, self.decoder.signature)


def _differences(decoder: Decoder, written: _Written) -> NDArray[np.int64]:
    """For each row, in how many places `decoder` would write another token."""
    steps = int(written.counts.sum(1).max())
    chosen = np.stack(list(islice(_choices(decoder, written), steps)), 1)
    return np.asarray(((chosen != written.tokens[:, :steps]) & written.counts[:, :steps]).sum(1))


def _choices(decoder: Decoder, written: _Written) -> Iterator[Tokens]:
    """It keeps its own cache, but is fed the other's tokens, so that one change counts once."""
    (tokens, mask), cache = left_padded(written.prompts), None
    for column in child.with_heartbeats(written.tokens.T):
        logits, cache = decoder.feed(tokens, mask, cache)
        yield logits[:, 0].argmax(1)
        tokens = column[:, None]
        mask = np.concatenate([mask, np.ones_like(tokens)], 1)
