"""The base of every part of a recipe."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


def option(default: Any, description: str, **limits: Any) -> Any:
    """A key that a recipe may leave out. Editors show its description."""
    return Field(default, description=description, **limits)
