"""Scores versions that generate on the same texts, each through its own tokenizer."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from trainrelay import gpus
from trainrelay.artifact.decoder import Decoder, left_padded
from trainrelay.artifact.runner import choose_provider, latency_ms
from trainrelay.build import build_validation_data
from trainrelay.checkpoint.format.manifest import finite
from trainrelay.errors import DataError
from trainrelay.evaluation.language.likelihood import (
    ScoredText,
    TextScore,
    compare_texts,
    score_text,
    text_figures,
)
from trainrelay.evaluation.language.texts import Text, TextEncoder, Texts, fit_both
from trainrelay.process import child
from trainrelay.recipe.code.builder import Builder
from trainrelay.recipe.sections.promote import BITS_PER_BYTE, PromoteConfig
from trainrelay.registry.scoring.predictor import Contestant, dropping_out
from trainrelay.store.outage_retry import OutageRetry

_UNITS = (
    f"{BITS_PER_BYTE} decides. loss (in nats), accuracy and latency_ms are for one token of each "
    "version's own tokenizer, so they compare only where the tokenizers are the same."
)


class TextScorer:
    def __init__(self, builder: Builder, settings: PromoteConfig, retry: OutageRetry) -> None:
        """`builder` is the challenger's. No PyTorch model is built."""
        self.recipe, self.settings, self.retry = builder.recipe, settings, retry
        self.key = "test" if self.recipe.data.test else "val"
        self.texts = Texts(build_validation_data(builder, self.key).samples, self.key)
        self._own: list[TextScore] = []
        self._shared: list[TextScore] = []
        self._theirs: list[TextScore] = []
        self._rows = self._cut = 0

    def measure(self, challenger: Contestant, champion: Contestant | None) -> None:
        """Gives each its figures. The challenger's own do not depend on the champion."""
        provider = choose_provider(self.recipe.export.provider, gpus.is_available())
        new = self.retry(_Reader, challenger, provider, self.texts.most_tokens)
        old = self.retry(_Reader, champion, provider, self.texts.most_tokens) if champion else None
        paired = compare_texts(self._score(new, old), self.settings, self.recipe.seed)
        if not self._own:
            why = f"no prompt of data.{self.key} leaves room for an answer in its context"
            new.result.unscored = new.result.unscored or why
        new.finish(self._own)
        if not old or new.result.unscored:
            return
        if not self._shared:
            old.result.unscored = old.result.unscored or f"it takes no row of data.{self.key}"
        old.finish(self._theirs)
        if old.result.unscored:
            return
        if self._shared != self._own:
            old.result.challenger_figures = new.result.figures | finite(text_figures(self._shared))
        notes = [_UNITS, *self._describe_limits(new.encoder.context, old.encoder.context)]
        old.result.comparison = replace(paired.result(), notes=notes)

    def _score(self, new: "_Reader", old: "_Reader | None") -> Iterator[ScoredText]:
        """Yields the texts that both have scored."""
        for text in child.with_heartbeats(self.texts):
            if new.result.unscored:
                return
            own = None
            with dropping_out(new.result):
                if own := new.encoder.fit(text):
                    self._own.append(new.score(own))
            if new.result.unscored:
                new.result.unscored += f" (row {self._rows} of data.{self.key})"
                return
            self._rows += 1
            if old and (shared := self._score_champion(text, new, old)):
                self._shared.append(self._own[-1] if shared == own else new.score(shared))
                self._cut += not shared.ends
                yield ScoredText(text.row, (self._shared[-1], self._theirs[-1]))

    def _score_champion(self, text: Text, new: "_Reader", old: "_Reader") -> Text | None:
        """Returns what it was scored on: as much of `text` as both take."""
        with dropping_out(old.result):
            if old.result.unscored or not old.encoder.takes(text):
                return None
            if shared := fit_both(text, new.encoder, old.encoder):
                self._theirs.append(old.score(shared))
                return shared
        return None

    def _describe_limits(self, context: int, before: int) -> Iterator[str]:
        if context < before:
            yield f"The context shrinks from {before:,} to {context:,} tokens."
        rows = f"of the {self._rows:,} rows"
        if self._cut:
            yield f"In {self._cut:,} {rows}, both were scored up to the last word that fits both."
        if left_out := self._rows - len(self._shared):
            yield f"Left out: {left_out:,} {rows}, whose prompts one of the two does not take."


class _Reader:
    """A version's file, with its processor."""

    def __init__(self, version: Contestant, provider: str, most_tokens: int) -> None:
        self.version, self.result, artifact = version, version.result, version.artifact
        self._first: Text | None = None
        with dropping_out(self.result):
            if "generation" not in artifact.metadata:
                raise DataError("it was exported without export.generation")
            self.encoder = TextEncoder(
                version.processor if artifact.has_processor else None, most_tokens
            )
            self.decoder = Decoder(version.start(provider), artifact.signature)

    def score(self, text: Text) -> TextScore:
        self._first = self._first or text
        return score_text(self.encoder, self.decoder, text)

    def finish(self, scores: list[TextScore]) -> None:
        if self._first and not self.result.unscored:
            with dropping_out(self.result):
                figures = text_figures(scores)
                figures["latency_ms"] = self._time_one_token(self.encoder.encode(self._first)[0])
                figures["size_mb"] = self.version.size_mb
                self.result.figures = finite(figures)

    def _time_one_token(self, prompt: list[int]) -> float:
        tokens, mask = left_padded([prompt])
        logits, cache = self.decoder.feed(tokens, mask)
        step = logits.argmax(2), np.ones((1, len(prompt) + 1), np.int64), cache
        return latency_ms(lambda: self.decoder.feed(*step))
