"""Drives the file of a model that generates, through its key-value cache, on NumPy arrays."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trainrelay.artifact.processor_runtime import Arrays
from trainrelay.artifact.schema import TensorSignature

Tokens = NDArray[np.int64]

STEP_INPUTS = ("input_ids", "attention_mask", "position_ids", "logits_to_keep")
"""The file's first inputs. The cache follows them, and follows `logits` among the outputs."""

# Logits for this many positions of a vocabulary of 150,000 take 150 MB.
_SCORED_AT_ONCE = 256


class TokenScores(NamedTuple):
    log_probs: NDArray[np.float64]
    best: Tokens
    """What greedy generation would have written in each token's place."""


class Decoder:
    """`run` takes and gives arrays in the signature's order."""

    def __init__(self, run: Callable[[Arrays], Arrays], signature: TensorSignature) -> None:
        self.run, self.signature = run, signature

    def inputs(
        self,
        input_ids: Tokens,
        attention_mask: Tokens,
        cache: Arrays | None = None,
        keep: Sequence[int] | Tokens | None = None,
    ) -> Arrays:
        """The mask covers the cache and the new tokens. `keep` lists positions among the new ones.

        By default the cache is empty, and only the last position gets logits.
        """
        rows, count = input_ids.shape
        positions = np.maximum(attention_mask.cumsum(1) - 1, 0)[:, -count:]
        given = input_ids, attention_mask, positions, [count - 1] if keep is None else keep
        if cache is None:
            specs = self.signature["inputs"][len(STEP_INPUTS) :]
            shapes: list[Any] = [(rows, each["shape"][1], 0, each["shape"][3]) for each in specs]
            cache = [np.zeros(shape, s["dtype"]) for shape, s in zip(shapes, specs, strict=True)]
        return [*(np.ascontiguousarray(each, np.int64) for each in given), *cache]

    def feed(
        self,
        input_ids: Tokens,
        attention_mask: Tokens,
        cache: Arrays | None = None,
        keep: Sequence[int] | Tokens | None = None,
    ) -> tuple[NDArray[Any], Arrays]:
        """The logits, as [batch, kept, vocabulary], and the cache with the new tokens in it."""
        logits, *present = self.run(self.inputs(input_ids, attention_mask, cache, keep))
        return logits, present

    def greedy(self, prompts: Sequence[Sequence[int]], steps: int) -> Tokens:
        """The next `steps` tokens of each prompt. An end token does not stop it."""
        tokens, mask = left_padded(prompts)
        written, cache = [], None
        for _ in range(steps):
            logits, cache = self.feed(tokens, mask, cache)
            written.append(tokens := logits.argmax(2))
            mask = np.concatenate([mask, np.ones_like(tokens)], 1)
        return np.concatenate(written, 1)

    def score(self, ids: Sequence[int], scored: Sequence[bool]) -> TokenScores:
        """For each token that is `scored`. The first never is, since nothing predicts it."""
        tokens, targets = np.array([ids], np.int64), np.flatnonzero(scored[1:]) + 1
        log_probs, best = np.empty(len(targets)), np.empty(len(targets), np.int64)
        fed, cache = 0, None
        for start in range(0, len(targets), _SCORED_AT_ONCE):
            places = targets[part := slice(start, start + _SCORED_AT_ONCE)]
            mask = np.ones((1, end := places[-1]), np.int64)
            batch, cache = self.feed(tokens[:, fed:end], mask, cache, places - 1 - fed)
            logits, fed = batch[0] - batch[0].max(1, keepdims=True), end
            chosen = logits[np.arange(len(places)), tokens[0, places]]
            log_probs[part] = chosen - np.log(np.exp(logits).sum(1, dtype=np.float64))
            best[part] = logits.argmax(1)
        return TokenScores(log_probs, best)


def left_padded(prompts: Sequence[Sequence[int]]) -> tuple[Tokens, Tokens]:
    """The tokens of a batch, and its attention mask. Any token will do for padding."""
    tokens, mask = np.zeros((2, len(prompts), max(map(len, prompts))), np.int64)
    for row, prompt in enumerate(prompts):
        tokens[row, -len(prompt) :], mask[row, -len(prompt) :] = prompt, 1
    return tokens, mask
