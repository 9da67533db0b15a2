"""Reads the files in which sentence-transformers saves a model, from a folder or the Hub."""

import json
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import safetensors.torch
from torch import Tensor

from trainrelay.errors import DataError
from trainrelay.extras import require
from trainrelay.model_zoo._readers.files import as_path, read_text
from trainrelay.model_zoo.hub_models import load_pretrained, transformers
from trainrelay.runs.pinned import hub
from trainrelay.secrets import without_credentials
from trainrelay.warm_start.readers.unpickle import load_torch

client = require("huggingface_hub", "text")

# The library's earlier releases wrote a flag for each mode. Their vectors are joined in this order.
_POOLING_FLAGS = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}
_FILES = ["modules.json", "*sentence*.json", "*/config.json", "*_Dense/*", "*_LayerNorm/*"]
_AFTER_POOLING = ("Dense", "LayerNorm", "Normalize")
_TEXT_ONLY = {"text": {"method": "forward", "method_output_name": "last_hidden_state"}}
_USUAL_SETTINGS = {
    "transformer_task": "feature-extraction",
    "modality_config": _TEXT_ONLY,
    "module_output_name": "token_embeddings",
}
_KNOWN_SETTINGS = ("max_seq_length", "do_lower_case", "unpad_inputs")


class SavedModule(NamedTuple):
    kind: str
    folder: str


class SavedModel:
    """What would give other vectors here than in that library is refused.

    A plain model of transformers gets the pooling that the library would give it.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self._folder = as_path(name) if as_path(name).is_dir() else _download(str(name))
        listed = self.read_json("modules.json") or []
        modules = [SavedModule(_kind(each["type"]), each["path"]) for each in listed]
        kinds = [each.kind for each in modules]
        if modules and (
            kinds[:2] != ["Transformer", "Pooling"] or {*kinds[2:]} - {*_AFTER_POOLING}
        ):
            raise self.error(
                f"its modules are {', '.join(kinds)}, and the recipe takes a Transformer, a "
                f"Pooling, and then any of {', '.join(_AFTER_POOLING)}"
            )
        if modules and modules[0].folder:
            raise self.error(
                f"its transformer is in {modules[0].folder}; load and save it with a current "
                "release of sentence-transformers, and name that folder"
            )
        self.head = modules[2:]
        self._pooling = self.config_of(modules[1]) if modules else {}
        self.settings = self.read_json("sentence_bert_config.json") or {}
        for key, value in self.settings.items():
            if value and key not in _KNOWN_SETTINGS and value != _USUAL_SETTINGS.get(key):
                raise self.error(f"its sentence_bert_config.json sets {key} to {value!r:.200}")
        self._general = self.read_json("config_sentence_transformers.json") or {}
        self.truncate_dim: int | None = self._general.get("truncate_dim")
        self.pools_prompt: bool = self._pooling.get("include_prompt", True)

    @cached_property
    def config(self) -> Any:
        """The transformer's."""
        return load_pretrained(transformers.AutoConfig, self.name)

    @property
    def pooling_modes(self) -> list[str]:
        if not self._pooling:
            is_causal = "".join(self.config.architectures or ()).endswith("ForCausalLM")
            return [
                "lasttoken" if is_causal and getattr(self.config, "is_causal", True) else "mean"
            ]
        flagged = [
            m for flag, m in _POOLING_FLAGS.items() if self._pooling.get(f"pooling_mode_{flag}")
        ]
        modes = self._pooling.get("pooling_mode") or flagged or "mean"
        modes = [modes] if isinstance(modes, str) else list(modes)
        if unknown := [mode for mode in modes if mode not in _POOLING_FLAGS.values()]:
            raise self.error(f"its pooling mode is {unknown[0]}")
        return modes

    @property
    def prompts(self) -> dict[str, str]:
        """What stands before a `query`, a `document`, and a text that is not said to be either."""
        named = self._general.get("prompts") or {}
        return {
            "query": named.get("query") or "",
            "document": named.get("document") or named.get("passage") or named.get("corpus") or "",
            "default": named.get(self._general.get("default_prompt_name")) or "",
        }

    def config_of(self, module: SavedModule) -> dict[str, Any]:
        config: dict[str, Any] | None = self.read_json(f"{module.folder}/config.json")
        if config is None and module.kind != "Normalize":
            raise self.error(f"it lacks {module.folder}/config.json")
        for key in ("module_input_name", "module_output_name"):
            if (config or {}).get(key) not in (None, "sentence_embedding"):
                raise self.error(f"{module.folder}/config.json sets {key}")
        return config or {}

    def weights_of(self, module: SavedModule) -> dict[str, Tensor]:
        if file := self._find(f"{module.folder}/model.safetensors"):
            return safetensors.torch.load_file(file)
        if file := self._find(f"{module.folder}/pytorch_model.bin"):
            return dict(load_torch(file))
        raise self.error(f"it lacks {module.folder}/model.safetensors")

    def read_json(self, name: str) -> Any:
        """None if the model has no such file."""
        try:
            return json.loads(read_text(file)) if (file := self._find(name)) else None
        except json.JSONDecodeError as error:
            raise self.error(f"its {name} is not JSON: {error}") from None

    def error(self, problem: str) -> DataError:
        return DataError(f"cannot fine-tune {self.name}: {problem}")

    def _find(self, name: str) -> Path | None:
        if (path := PurePosixPath(name)).is_absolute() or ".." in path.parts:
            raise self.error(f"its modules.json names {path.parent}, which is outside it")
        file = self._folder / name
        if as_path(self.name).is_dir():
            hub.check_folder(file.parent, [file.name])
        return file if file.is_file() else None


def _download(name: str) -> Path:
    try:
        with client.utils.disable_progress_bars():
            return Path(client.snapshot_download(name, allow_patterns=_FILES))
    except Exception as error:  # The client's errors share no base, and change with its version.
        cause = without_credentials(str(error))
        raise DataError(f"cannot load {name} from a folder or the Hub: {cause}") from None


def _kind(class_path: str) -> str:
    """The library has moved its classes between releases. Another package's keep their path."""
    is_own = class_path.startswith("sentence_transformers.")
    return class_path.rpartition(".")[2] if is_own else class_path
