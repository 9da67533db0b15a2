"""When a served or deployed recipe runs."""

import zoneinfo
from typing import Literal, Self

from pydantic import Field, StrictInt, field_validator, model_validator

from trainrelay.errors import suggestion
from trainrelay.recipe.section import Section

_YEAR = 366 * 24 * 3600


class Schedule(Section):
    cron: str | None = Field(default=None, description="Minute, hour, day, month and weekday.")
    interval: StrictInt | None = Field(default=None, ge=1, le=_YEAR, description="Seconds.")
    timezone: str = Field(default="UTC", description="An IANA name, such as Europe/Paris.")
    start: Literal["fresh", "champion"] = Field(
        default="fresh",
        description="champion: once there is one, its weights take the place of warm_start.",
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
