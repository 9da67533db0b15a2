"""The processor of a text classifier.

A version holds a copy of this file, so it imports neither torch, transformers nor trainrelay.
"""

import unicodedata
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

Rows = Sequence[Mapping[str, Any]]


class TextClassifier:
    """Gives the `label`, its probability as `score`, and both for the `top` few classes.

    `tokenizer` is a file beside this one. It says how to pad and truncate.
    """

    fields: ClassVar = {"text": "string"}

    def __init__(
        self, classes: Sequence[str], top: int = 5, tokenizer: str = "tokenizer.json"
    ) -> None:
        if top < 1:
            raise ValueError(f"top must be 1 or more, not {top}")
        self.classes, self.top = list(classes), top
        written = (Path(__file__).parent / tokenizer).read_text(encoding="utf-8")
        self._tokenizer = Tokenizer.from_str(written)

    def preprocess(self, rows: Rows) -> dict[str, NDArray[np.int64]]:
        encoded = self._tokenizer.encode_batch_fast([_as_in_a_table(row["text"]) for row in rows])
        return {
            "input_ids": np.array([each.ids for each in encoded], np.int64),
            "attention_mask": np.array([each.attention_mask for each in encoded], np.int64),
        }

    def postprocess(self, outputs: Mapping[str, NDArray[Any]], rows: Rows) -> list[dict[str, Any]]:
        logits = next(iter(outputs.values())).astype(np.float64)
        shares = np.exp(logits - logits.max(1, keepdims=True))
        shares /= shares.sum(1, keepdims=True)
        ranks = np.argsort(-logits, axis=1, kind="stable")[:, : self.top].tolist()
        tops = [
            [{"label": self.classes[index], "score": float(own[index])} for index in best]
            for own, best in zip(shares, ranks, strict=True)
        ]
        return [{**top[0], "top": top} for top in tops]


def _as_in_a_table(text: str) -> str:
    """Training's tables strip their cells and compose their accents."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        half = ascii(text[error.start])
        raise ValueError(f"the field text holds half a character, {half}") from None
    return unicodedata.normalize("NFC", text.strip())
