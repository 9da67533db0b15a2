"""Turns the samples of `pairs` into batches, with the model's prompts and length limit."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from tokenizers import normalizers
from torch import Tensor
from torch.utils.data import default_collate

from trainrelay.errors import RecipeError
from trainrelay.model_zoo.embedding.saved_model import SavedModel
from trainrelay.model_zoo.hub_models import load_tokenizer

_INPUT_TYPES = {"query": "query", "positive": "document"}
_UNLIMITED = 10**9


class TokenizeTexts:
    """A sample's `query`, `positive` or `text` becomes the model's inputs, under the same key.

    `max_length` and the prompts are the model's own unless they are given.
    """

    def __init__(
        self,
        name: str,
        max_length: int | None = None,
        query_prompt: str | None = None,
        document_prompt: str | None = None,
    ) -> None:
        saved = SavedModel(name)
        self.name, self._tokenizer = name, _tokenizer(saved, max_length)
        self.max_length = self._tokenizer.model_max_length
        given = {"query": query_prompt, "document": document_prompt}
        self.prompts = saved.prompts | {k: str(v) for k, v in given.items() if v is not None}
        self.unpooled: dict[str, int] | None = None
        """How many tokens each prompt has, for a model that pools only the text's."""
        if not saved.pools_prompt and any(self.prompts.values()):
            self.unpooled = {key: self._count(prompt) for key, prompt in self.prompts.items()}

    def __call__(self, samples: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        batch: dict[str, Any] = {}
        for key in samples[0]:
            values = [each[key] for each in samples]
            if key == "text":
                batch[key] = self._inputs(values, [each["input_type"] for each in samples])
            elif key in _INPUT_TYPES:
                batch[key] = self._inputs(values, [_INPUT_TYPES[key]] * len(values))
            elif key == "input_type":
                batch["is_query"] = torch.tensor([each == "query" for each in values])
            else:
                batch[key] = default_collate(values)
        return batch

    def _inputs(self, texts: Sequence[str], types: Sequence[str]) -> dict[str, Tensor]:
        prompted = [self.prompts[kind] + text for text, kind in zip(texts, types, strict=True)]
        encoded = self._tokenizer(prompted, padding=True, truncation=True, return_tensors="pt")
        inputs = {key: encoded[key] for key in ("input_ids", "attention_mask")}
        if self.unpooled:
            mask, skipped = inputs["attention_mask"], [self.unpooled[kind] for kind in types]
            inputs["pooling_mask"] = mask * (mask.cumsum(1) > torch.tensor(skipped)[:, None])
        return inputs

    def _count(self, prompt: str) -> int:
        """With the special tokens before it, and without the one that would end it."""
        ids = self._tokenizer(prompt)["input_ids"]
        return len(ids) - (ids[-1] in self._tokenizer.all_special_ids) if prompt else 0


def save_tokenizer(folder: str | Path, name: str, max_length: int | None = None) -> None:
    """For a processor's `files`: the tokenizer, set to pad and truncate as training does."""
    tokenizer = _tokenizer(SavedModel(name), max_length)
    # It records the settings of the last call.
    tokenizer([""], padding=True, truncation=True)
    tokenizer.backend_tokenizer.save(str(Path(folder) / "tokenizer.json"), pretty=False)


def _tokenizer(saved: SavedModel, max_length: int | None) -> Any:
    tokenizer = load_tokenizer(saved.name, _UNLIMITED)
    positions = getattr(saved.config, "max_position_embeddings", -1)
    most = min(tokenizer.model_max_length, positions if positions > 0 else _UNLIMITED)
    own = saved.settings.get("max_seq_length") or most
    # The library saves its limit as the tokenizer's, which then says nothing of the model's.
    most = positions - _position_offset(saved.config) if positions > 0 else _UNLIMITED
    least = tokenizer.num_special_tokens_to_add() + 1
    if max_length is not None and not least <= max_length <= most:
        raise RecipeError(f"max_length is {max_length}, but {saved.name} takes {least} to {most}")
    tokenizer.model_max_length, tokenizer.padding_side = max_length or min(own, most), "right"
    if saved.settings.get("do_lower_case"):
        backend = tokenizer.backend_tokenizer
        steps = [normalizers.Lowercase(), backend.normalizer]
        backend.normalizer = normalizers.Sequence([each for each in steps if each is not None])
    return tokenizer


def _position_offset(config: Any) -> int:
    """RoBERTa and its relatives count positions from after the padding token's number."""
    is_roberta = any(name in config.model_type for name in ("roberta", "mpnet", "camembert"))
    return config.pad_token_id + 1 if is_roberta else 0
