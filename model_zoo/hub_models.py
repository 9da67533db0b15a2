"""Models of the transformers library. Only their configuration is read; warm start fills them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from trainrelay.errors import DataError
from trainrelay.extras import require
from trainrelay.model_zoo._normalize import Normalize
from trainrelay.model_zoo._readers.files import as_path
from trainrelay.runs.pinned import hub

transformers = require("transformers", "text")

_TOKENIZER_FILES = ("token*.json", "*tokens*.json", "*vocab*", "merges.txt", "*.model", "*.jinja")


class LinearProbe(nn.Module):
    """A linear `head` on a vision transformer's class token and the mean of its patches."""

    def __init__(
        self,
        name: str,
        classes: int,
        mean: Sequence[float] = (0.485, 0.456, 0.406),
        std: Sequence[float] = (0.229, 0.224, 0.225),
        **config: Any,
    ) -> None:
        super().__init__()
        settings = load_pretrained(transformers.AutoConfig, name, **config)
        self.normalize = Normalize(mean, std)
        self.backbone = transformers.AutoModel.from_config(settings, dtype=torch.float32)
        self.first_patch = 1 + getattr(settings, "num_register_tokens", 0)
        self.head = nn.Linear(2 * settings.hidden_size, classes)

    def forward(self, images: Tensor) -> Tensor:
        tokens = self.backbone(pixel_values=self.normalize(images)).last_hidden_state
        features = torch.cat([tokens[:, 0], tokens[:, self.first_patch :].mean(1)], dim=1)
        logits: Tensor = self.head(features)
        return logits


def text_classifier(name: str, classes: int, **config: Any) -> nn.Module:
    settings = load_pretrained(
        transformers.AutoConfig, name, num_labels=classes, use_cache=False, **config
    )
    if getattr(settings, "pad_token_id", None) is None:
        # A decoder classifies by its last token, and finds that by the padding after it.
        settings.pad_token_id = load_tokenizer(name, 1).pad_token_id
    model: nn.Module = transformers.AutoModelForSequenceClassification.from_config(
        settings, dtype=torch.float32
    )
    return model


class Tokenize:
    """Collates `(text, label)` samples, padded to the longest of the batch."""

    def __init__(self, name: str, max_length: int = 256) -> None:
        self.name, self.max_length = name, max_length
        self._tokenizer = load_tokenizer(name, max_length)

    def __call__(self, samples: Sequence[tuple[str, Any]]) -> dict[str, Tensor]:
        texts, labels = zip(*samples, strict=True)
        encoded = self._tokenizer(list(texts), padding=True, truncation=True, return_tensors="pt")
        # Not token_type_ids: single texts need none, and DistilBERT would export an unused input.
        inputs = {key: encoded[key] for key in ("input_ids", "attention_mask")}
        return {**inputs, "labels": torch.tensor(labels)}


def save_tokenizer(folder: str | Path, name: str, max_length: int = 256) -> None:
    """For a recipe's `files`: the tokenizer, set to pad and truncate as `Tokenize` does."""
    tokenizer = load_tokenizer(name, max_length)
    # tokenizer.json records the settings of the last call.
    tokenizer([""], padding=True, truncation=True)
    tokenizer.save_pretrained(folder)


def load_tokenizer(name: str, max_length: int) -> Any:
    """One that has no padding token, such as GPT-2's, pads with its end token."""
    tokenizer = load_pretrained(transformers.AutoTokenizer, name)
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    tokenizer.model_max_length = min(max_length, tokenizer.model_max_length)
    return tokenizer


def load_pretrained(auto: Any, name: str, **args: Any) -> Any:
    """A run keeps to one commit of a model on the Hub. A folder must stay as it was."""
    if (folder := as_path(name)).is_dir():
        name = str(folder)
        is_tokenizer = auto is transformers.AutoTokenizer
        hub.check_folder(folder, _TOKENIZER_FILES if is_tokenizer else ["config.json"])
    try:
        return auto.from_pretrained(name, trust_remote_code=False, **args)
    except (OSError, ValueError) as error:
        raise DataError(f"cannot load {name} from a folder or the Hub: {error}") from None
