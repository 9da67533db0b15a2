"""What `torch.save` wrote: a state dict, or the checkpoint of Lightning or another trainer."""

import math
import re
from pathlib import Path
from typing import Any, Literal

from torch import Tensor

from trainrelay.errors import DataError, RecipeError, suggestion
from trainrelay.recipe.sections.warm_start import WarmStartConfig
from trainrelay.warm_start.readers import base, unpickle
from trainrelay.warm_start.readers.base import FileHead, WeightsReader
from trainrelay.warm_start.weights import Weights

_OLD_FORMAT_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_MODEL = ("state_dict", "model", "model_state_dict", "model_state", "module", "blobs")
_EMA = ("ema", "model_ema", "ema_model", "state_dict_ema", "ema_state_dict", "ema_state")
_OPTIMIZER = (
    *("optimizer", "optimizer_state_dict", "optimizer_state", "optim", "opt"),
    *("optimizer_states", "trainer._trainer.optimizer"),  # Lightning, Detectron2
)
_STEP = ("global_step", "step", "meta.iter")
_BEST = (
    *("best", "best_metric", "best_score", "best_value"),
    *("meta.hook_msgs.best_score", "message_hub.runtime_info.best_score"),  # mmcv, mmengine
)


class TorchReader(WeightsReader):
    endings = (".pt", ".pth", ".pth.tar", ".bin", ".ckpt")
    loads_whole_file = has_entries = True
    zip_members = ("*/data.pkl", "*/constants.pkl")

    def recognizes(self, head: FileHead) -> bool:
        return head.first_bytes.startswith(base.ZIP_MAGIC) or _OLD_FORMAT_MAGIC in head.first_bytes

    def read(self, path: Path, settings: WarmStartConfig) -> Weights:
        return unwrap(unpickle.load_torch(path), path, settings)


def unwrap(saved: Any, path: Path, settings: WarmStartConfig) -> Weights:
    """Find the weights, and the trainer's own state, in the dict that a trainer saved."""
    if not isinstance(saved, dict):
        raise DataError(f"{path} holds a {type(saved).__name__}, not tensors by name")
    entry = _choose_entry(saved, path, settings.entry)
    tensors = _tensors(_get(saved, entry) if entry else saved)
    if not settings.state:
        return Weights(tensors, ordered=True)

    averaged = _first(saved, _EMA)
    ema = _tensors(averaged) if isinstance(averaged, dict) else None
    # These two save the average as the model, and the weights that were being trained beside it.
    if entry == "state_dict" and "current_model_state" in saved:  # Lightning
        tensors, ema = _tensors(saved["current_model_state"]), tensors
    elif entry == "state_dict" and "meta" in saved and ema and "steps" in ema:  # mmengine
        tensors, ema = {key: ema.get(f"module.{key}", tensors[key]) for key in tensors}, tensors

    best, best_mode = _best(saved)
    return Weights(
        tensors,
        optimizer=_optimizer(saved, path),
        ema=ema,
        step=_finished_count(saved, counts=_STEP, index="iteration"),
        epoch=_finished_count(saved, counts=("meta.epoch",), index="epoch"),
        best=best,
        best_mode=best_mode,
        ordered=True,
    )


def _choose_entry(saved: dict[Any, Any], path: Path, wanted: str | None) -> str:
    entries = _find_entries(saved, set())
    if wanted is not None:
        if not _tensors(_get(saved, wanted)):
            hint = suggestion(wanted, entries) if entries else "; remove warm_start.entry"
            raise RecipeError(f"warm_start.entry: {path} has no tensors under {wanted}{hint}")
        return wanted
    if usual := [name for name in _MODEL if name in entries]:
        return usual[0]
    if not entries or len(_tensors(saved)) > len(saved) / 2:
        return ""
    entries = [name for name in entries if name not in _EMA] or entries
    if len(entries) > 1:
        raise RecipeError(
            f"{path} has tensors under {', '.join(entries)}. Choose one in the recipe:\n"
            f"warm_start:\n  entry: {entries[0]}"
        )
    return entries[0]


def _find_entries(saved: dict[Any, Any], searched: set[int]) -> list[str]:
    """The paths of the dicts in `saved` that are mostly tensors. A shared part is searched once."""
    searched.add(id(saved))
    found = []
    for key, value in saved.items():
        if isinstance(key, str) and isinstance(value, dict) and "param_groups" not in value:
            if len(_tensors(value)) > len(value) / 2:
                found.append(key)
            elif id(value) not in searched:
                found += [f"{key}.{inner}" for inner in _find_entries(value, searched)]
    return found


def _tensors(entry: Any) -> dict[str, Tensor]:
    return {
        key: value
        for key, value in (entry.items() if isinstance(entry, dict) else ())
        if isinstance(key, str) and (isinstance(value, Tensor) or key.endswith("_extra_state"))
    }


def _get(saved: Any, path: str) -> Any:
    if not isinstance(saved, dict):
        return None
    if path in saved:
        return saved[path]
    key, dot, rest = path.partition(".")
    return _get(saved.get(key), rest) if dot else None


def _first(saved: dict[Any, Any], paths: tuple[str, ...]) -> Any:
    return next((value for path in paths if (value := _get(saved, path)) is not None), None)


def _number(value: Any) -> float | None:
    if isinstance(value, Tensor) and value.numel() == 1:
        value = value.item()
    return value if isinstance(value, int | float) and math.isfinite(value) else None


def _finished_count(saved: dict[Any, Any], counts: tuple[str, ...], index: str) -> int | None:
    """How many steps or epochs were done, from a count or from the index of the last one."""
    if (count := _number(_first(saved, counts))) is not None:
        return int(count)
    last = _number(saved.get(index))
    return None if last is None else int(last) + 1


def _optimizer(saved: dict[Any, Any], path: Path) -> dict[str, Any] | None:
    found = []
    for name in _OPTIMIZER:
        value = _get(saved, name)
        if isinstance(value, dict):
            value = [value, *value.values()]  # mmcv keeps several optimizers by name
        if isinstance(value, list):
            found += [v for v in value if isinstance(v, dict) and {"state", "param_groups"} <= {*v}]
    if len(found) > 1:
        raise RecipeError(
            f"{path} has the state of {len(found)} optimizers, and a recipe has one; "
            "remove warm_start.state to take only the weights"
        )
    return found[0] if found else None


def _best(saved: dict[Any, Any]) -> tuple[float | None, Literal["min", "max"] | None]:
    callbacks = saved.get("callbacks")
    for name, state in callbacks.items() if isinstance(callbacks, dict) else ():
        if (best := _number(_get(state, "best_model_score"))) is not None:
            # Lightning has the direction only in the callback's key.
            mode = re.search(r"'mode': '(min|max)'", str(name))
            return best, None if mode is None else "min" if mode[1] == "min" else "max"
    return _number(_first(saved, _BEST)), None
