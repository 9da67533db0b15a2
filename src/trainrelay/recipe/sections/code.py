"""How a recipe names Python code."""

from typing import Annotated, Any, Self

from pydantic import BeforeValidator, model_validator

from trainrelay.recipe.sections.base import Section, option
from trainrelay.recipe.sections.values import ImportPath


class CodeConfig(Section):
    """`{target, args}`, which is called, or `{ref}`, which is only imported."""

    target: ImportPath | None = None
    ref: ImportPath | None = None
    args: dict[str, Any] = option({}, "Keyword arguments of the target.")

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if (self.target is None) == (self.ref is None):
            raise ValueError("needs either target: module:name or ref: module:name")
        if self.ref and self.args:
            raise ValueError("has args, but a ref is not called; use target")
        return self


class TargetConfig(Section):
    target: ImportPath
    args: dict[str, Any] = option({}, "Keyword arguments of the target.")


def _file_or_target(value: Any) -> str | TargetConfig:
    return value if isinstance(value, str) else TargetConfig.model_validate(value)


FileOrTarget = Annotated[str | TargetConfig, BeforeValidator(_file_or_target)]
"""A path, or a target that writes files into the folder that it is given."""
