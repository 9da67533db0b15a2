"""Writes the files that the processor in generation.py reads. This file does not ship."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from trainrelay.errors import DataError
from trainrelay.export.generation.limits import context_of
from trainrelay.model_zoo.hub_models import load_pretrained, transformers
from trainrelay.model_zoo.processors.generation import SETTINGS, TOKENIZER


def save_generation_files(folder: str | Path, name: str, **config: Any) -> None:
    """For `processor.files`: the tokenizer, its chat template, the end tokens and the context."""
    tokenizer = load_pretrained(transformers.AutoTokenizer, name)
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise DataError(f"the tokenizer of {name} cannot be saved for the tokenizers library")
    model = load_pretrained(transformers.AutoConfig, name, **config).get_text_config(decoder=True)
    template = tokenizer.chat_template
    marked, plain = (tokenizer.encode("a", add_special_tokens=add) for add in (True, False))
    settings = {
        "context": context_of(model),
        "start_ids": marked[: marked.index(plain[0])] if plain else [],
        "end_ids": _end_ids(name, tokenizer, model),
        "template": template.get("default") if isinstance(template, dict) else template,
        "special_tokens": tokenizer.special_tokens_map,
    }
    settings["special_tokens"].setdefault("eos_token", tokenizer.decode(settings["end_ids"][:1]))
    Path(folder, TOKENIZER).write_text(tokenizer.backend_tokenizer.to_str(), encoding="utf-8")
    Path(folder, SETTINGS).write_text(json.dumps(settings, indent=1) + "\n", encoding="utf-8")


def _end_ids(name: str, tokenizer: Any, model: Any) -> list[int]:
    """The first is the one that training appends."""
    named = [tokenizer.eos_token_id, getattr(model, "eos_token_id", None)]
    with suppress(DataError):  # not every model has a generation_config.json
        named[1] = load_pretrained(transformers.GenerationConfig, name).eos_token_id or named[1]
    listed = (each if isinstance(each, list) else [each] for each in named)
    if not (ids := [n for each in listed for n in each if n is not None]):
        raise DataError(f"{name} has no end token, so its answers would never end")
    return list(dict.fromkeys(ids))
