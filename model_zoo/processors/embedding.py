"""The processor of a model that embeds texts.

A version holds a copy of this file, so it imports neither torch, transformers nor trainrelay.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

Rows = Sequence[Mapping[str, Any]]


class TextEmbedding:
    """Gives a text's `embedding`. Its `input_type`, query or document, chooses among `prompts`.

    `unpooled` counts the tokens of each prompt, for a model that leaves them out of its pooling.
    `tokenizer` is a file beside this one. It says how to pad and truncate.
    """

    def __init__(
        self,
        prompts: Mapping[str, str],
        unpooled: Mapping[str, int] | None = None,
        tokenizer: str = "tokenizer.json",
    ) -> None:
        self.prompts, self.unpooled = prompts, unpooled
        self.fields = {"text": "string"}
        if len(set(prompts.values())) > 1:  # Otherwise there is nothing to choose.
            self.fields["input_type"] = "string?"
        written = (Path(__file__).parent / tokenizer).read_text(encoding="utf-8")
        self._tokenizer = Tokenizer.from_str(written)

    def preprocess(self, rows: Rows) -> dict[str, NDArray[np.int64]]:
        types = [_input_type(row) for row in rows]
        texts = [self.prompts[kind] + row["text"] for kind, row in zip(types, rows, strict=True)]
        encoded = self._tokenizer.encode_batch_fast(texts)
        mask = np.array([each.attention_mask for each in encoded], np.int64)
        inputs = {"input_ids": np.array([e.ids for e in encoded], np.int64), "attention_mask": mask}
        if self.unpooled:
            skipped = np.array([self.unpooled[kind] for kind in types])
            inputs["pooling_mask"] = mask * (mask.cumsum(1) > skipped[:, None])
        return inputs

    def postprocess(self, outputs: Mapping[str, NDArray[Any]], rows: Rows) -> list[dict[str, Any]]:
        return [{"embedding": vector} for vector in next(iter(outputs.values()))]


def _input_type(row: Mapping[str, Any]) -> str:
    if (given := row.get("input_type")) not in (None, "query", "document"):
        raise ValueError(f"the field input_type should be query or document, not {given!r:.60}")
    return given or "default"
