"""When a served or deployed recipe runs."""

import json
import zoneinfo
from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import StrictInt, field_validator, model_validator

from trainrelay.errors import suggestion
from trainrelay.recipe.sections.base import Section, option
from trainrelay.recipe.sections.warm_start import version_address

_YEAR = 366 * 24 * 3600


class ScheduleConfig(Section):
    cron: str | None = option(None, "Minute, hour, day, month and weekday.")
    interval: StrictInt | None = option(None, "Seconds.", ge=1, le=_YEAR)
    timezone: str = option("UTC", "An IANA name, such as Europe/Paris.")
    start: Literal["fresh", "champion"] = option(
        "fresh", "champion: once there is one, its weights replace warm_start.from."
    )
    skip_unchanged: bool = option(
        False, "Make no run while the recipe, the code and the data are the last finished run's."
    )

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if (self.cron is None) == (self.interval is None):
            raise ValueError("needs either cron or interval")
        return self

    @field_validator("cron")
    @classmethod
    def _five_fields(cls, cron: str | None) -> str | None:
        # What the fields may hold is Prefect's to say, which `serve` and `deploy` ask.
        if cron is not None and len(cron.split()) != 5 and not cron.startswith("@"):
            raise ValueError('should have five fields, such as "0 2 * * *"')
        return cron

    @field_validator("timezone")
    @classmethod
    def _known_zone(cls, name: str) -> str:
        if name not in (zones := zoneinfo.available_timezones()):
            near = suggestion(name, zones).removeprefix("; did you mean ").removesuffix("?")
            raise ValueError(f"should be a time zone such as {near or 'Europe/Paris'}")
        return name


def champion_overrides(
    written: Mapping[str, Any], source: str | None, model: str, version: int
) -> list[str]:
    """What makes a recipe start from a version of its model, in place of `source`.

    `written` is its `warm_start` section. `allow_missing` describes the model, and always stays.
    The keys that describe a file stay only if they were written for this model's versions.
    """
    address = version_address(source or "")
    is_own = source is None or (address is not None and address.model == model)
    kept = {"allow_missing", *(("entry", "layout", "into", "rename", "modules") if is_own else ())}
    return [
        *(f"warm_start.{key}=null" for key in written if key not in kept),
        f"warm_start.from={json.dumps(f'models:/{model}/{version}')}",
    ]
