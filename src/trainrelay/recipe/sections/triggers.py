"""What a trigger, such as the Run form of Prefect's UI, may change in a recipe.

Whoever can start a run need not be someone who may run code on its machine, or read its files.
"""

import math
import re
from collections.abc import Sequence
from typing import Any

from pydantic import field_validator

from trainrelay.errors import RecipeError, suggestion
from trainrelay.recipe.reader import read_value
from trainrelay.recipe.sections.base import Section, option

# The schema does not check an optimizer's or a scheduler's arguments, so `check_overrides` does.
_RATES = (
    "train.optimizer.args.lr",
    "train.optimizer.args.momentum",
    "train.optimizer.args.weight_decay",
    "train.scheduler.args.max_lr",
)
# Nothing here loosens the export's gate or the terms of a promotion.
OPEN_KEYS = (
    "seed",
    "data.batch_size",
    "data.val_batch_size",
    "train.epochs",
    "train.steps",
    "train.precision",
    "train.accumulate",
    "train.clip_norm",
    "train.ema",
    "train.channels_last",
    "train.deterministic",
    *_RATES,
    "monitor.patience",
    "monitor.every.steps",
    "monitor.every.epochs",
    "checkpoint.every.steps",
    "checkpoint.every.epochs",
    "checkpoint.every.seconds",
    "checkpoint.keep.last",
    "checkpoint.keep.best",
    "export.checkpoints",
    "export.formats",
    "export.opset",
    "schedule.skip_unchanged",
)


class TriggerConfig(Section):
    allow: list[str] = option([], "More keys that a trigger may set, such as model.args.width.")

    @field_validator("allow")
    @classmethod
    def _whole_keys(cls, keys: list[str]) -> list[str]:
        if not all(re.fullmatch(r"[\w-]+(\.[\w-]+)*", key) for key in keys):
            raise ValueError("should list whole keys, such as model.args.width")
        return keys


def check_overrides(overrides: Sequence[str], trigger: TriggerConfig) -> None:
    """Refuse any override that a trigger may not make. The schema then checks the types."""
    for text in overrides:
        written, equals, value = text.partition("=")
        key = written.strip()
        label = f"override {key[:100]}"
        if not equals or not value.strip():
            raise RecipeError(f"override {text[:100]!r}: write it as key.path=value")
        shared = re.sub(r"^stages\.[0-9]+\.", "", key)
        if key not in trigger.allow and shared not in (*trigger.allow, *OPEN_KEYS):
            hint = suggestion(shared, [*OPEN_KEYS, *trigger.allow])
            raise RecipeError(
                f"{label}: a trigger may not change this key, unless the recipe lists it "
                f"under trigger.allow{hint}"
            )
        parsed = read_value(value, tuple(key.split(".")), label).data
        if shared in _RATES and not (type(parsed) in (int, float) and 0 <= parsed < math.inf):
            raise RecipeError(f"{label}: should be a number, 0 or more")
        _require_plain(parsed, label)


def _require_plain(value: Any, label: str) -> None:
    # A map could name a target, or keys that the recipe does not allow.
    if isinstance(value, dict):
        raise RecipeError(f"{label}: a trigger may not give a map; set each key by its own name")
    if isinstance(value, str) and (value.startswith("$") or "${" in value):
        raise RecipeError(f"{label}: a trigger may not read variables or placeholders")
    for item in value if isinstance(value, list) else ():
        _require_plain(item, label)
