"""The code that turns raw rows into a model's inputs, and its outputs into predictions."""

from typing import Annotated

from packaging.requirements import InvalidRequirement, Requirement
from pydantic import AfterValidator

from trainrelay.recipe.reader import leaves
from trainrelay.recipe.sections.base import option
from trainrelay.recipe.sections.code import CodeConfig, FileOrTarget, TargetConfig
from trainrelay.recipe.sections.values import ONE_OR_MANY


def _requirement(text: str) -> str:
    try:
        return str(Requirement(text))
    except InvalidRequirement:
        raise ValueError("should name one package, such as pillow or pillow>=10") from None


class ProcessorConfig(TargetConfig):
    files: Annotated[list[FileOrTarget], ONE_OR_MANY] = option([], "They ship beside its source.")
    requirements: Annotated[list[Annotated[str, AfterValidator(_requirement)]], ONE_OR_MANY] = (
        option([], "For pip. What its source imports is added.")
    )
    optional: bool = option(False, "Ship without it if data.val has no raw rows.")


def takes_processor(code: CodeConfig | None) -> bool:
    return code is not None and any(value == "$processor" for _, value in leaves(code.args))
