"""Prompts with their right answers, and how much of an answer fits a model's context."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from trainrelay.artifact.processor_runtime import PROCESSOR_FOLDER, Processor, RawRow
from trainrelay.data.loading import SeededSamples
from trainrelay.data.raw_rows import find_raw_rows
from trainrelay.disk.scratch import scratch_folder
from trainrelay.errors import DataError, RecipeError
from trainrelay.recipe.code.builder import Builder
from trainrelay.runs.processor_package import write_processor

# Attention takes memory for each pair of tokens, and some contexts hold a million of them.
_MOST_TOKENS = 2048
_LONGEST_WORD = 32
_NEEDED = ("encode_prompt", "encode_completion", "decode", "context", "end_ids")


class Text(NamedTuple):
    row: RawRow
    """What a client sends."""
    answer: str
    ends: bool = True
    """False if the answer was cut, so that no end token follows it."""


class Texts:
    """The raw rows of `data.KEY`, each with its `truth`."""

    def __init__(self, samples: SeededSamples, key: str) -> None:
        raw = find_raw_rows(samples)
        if not (raw and raw.truth):
            raise DataError(
                f"a model that generates is scored on texts, so data.{key} needs raw(index), which "
                "gives a client's row, and truth(index), which gives the text that should follow"
            )
        self.samples, self._raw, self._truth, self._key = samples, raw, raw.truth, key
        self.most_tokens = max(_MOST_TOKENS, getattr(samples.dataset, "max_length", None) or 0)

    def __iter__(self) -> Iterator[Text]:
        for number, row in enumerate(self._raw):
            if not isinstance(answer := self._truth(number), str):
                found = type(answer).__name__
                raise DataError(f"data.{self._key}'s truth({number}) should be text, not {found}")
            yield Text(row, answer)


class TextEncoder:
    """Reads texts as one version does: with its template, its tokens and its end token."""

    def __init__(self, processor: Processor | None, most_tokens: int) -> None:
        instance: Any = processor and processor.instance
        if not (processor and all(hasattr(instance, name) for name in _NEEDED)):
            raise RecipeError(
                "a model that generates is scored through its processor, which needs "
                f"{', '.join(_NEEDED)}, as the zoo's TextGenerator has them"
            )
        self._read, self._prompts = processor.read, instance
        self.context: int = instance.context
        self.end_ids: list[int] = instance.end_ids
        self.limit = min(self.context, most_tokens)

    def encode(self, text: Text) -> tuple[list[int], list[int]]:
        """The tokens of the prompt, and those of the answer."""
        row = self._read(text.row)
        answer = self._prompts.encode_completion(row, text.answer)
        return self._prompts.encode_prompt(row), answer if text.ends else answer[:-1]

    def decode(self, answer: Sequence[int], prompt: Sequence[int]) -> str:
        return str(self._prompts.decode(answer, prompt))

    def takes(self, text: Text) -> bool:
        """A chat template may refuse a row, such as one with a system's turn."""
        try:
            self.encode(text)
        except ValueError:
            return False
        return True

    def fit(self, text: Text) -> Text | None:
        """`text`, cut after the last word that fits. None if nothing of its answer does."""

        def start(length: int) -> Text:
            return Text(text.row, text.answer[:length], ends=False)

        def is_too_long(text: Text) -> bool:
            return sum(map(len, self.encode(text))) > self.limit

        if not is_too_long(text):
            return text
        lengths = range(1, len(text.answer) + 1)
        fitting = bisect_left(lengths, True, key=lambda length: is_too_long(start(length)))
        # Half a word has tokens that the model would never choose there.
        near = range(fitting, max(fitting - _LONGEST_WORD, 0), -1)
        cut = start(next((n for n in near if _ends_word(text.answer, n)), fitting))
        return cut if cut.answer and not is_too_long(cut) else None


@contextmanager
def encoder_of_recipe(builder: Builder, texts: Texts) -> Iterator[TextEncoder]:
    """Through the processor that a version of this recipe would ship."""
    if builder.recipe.processor is None:
        problem = " needs a processor to be scored through, for promote and export.optimize"
        raise builder.error(("export", "generation"), problem)
    samples = texts.samples
    with scratch_folder("processor") as scratch:
        knowing = builder.with_values(dataset=samples.dataset, collate=samples.collate)
        write_processor(knowing, folder := scratch / PROCESSOR_FOLDER)
        yield TextEncoder(Processor.load(folder), texts.most_tokens)


def fit_both(text: Text, one: TextEncoder, other: TextEncoder) -> Text | None:
    """The longest start of `text` that fits the contexts of both."""
    while (own := one.fit(text)) and (shared := other.fit(own)):
        if shared == own:
            return shared
        text = shared
    return None


def _ends_word(text: str, length: int) -> bool:
    return not text[length - 1].isspace() and not text[length : length + 1].strip()
