"""The code that turns raw rows into a model's inputs, and its outputs into predictions."""

from typing import Annotated

from trainrelay.recipe.sections.base import option
from trainrelay.recipe.sections.code import FileOrTarget, TargetConfig
from trainrelay.recipe.sections.values import ONE_OR_MANY


class ProcessorConfig(TargetConfig):
    files: Annotated[list[FileOrTarget], ONE_OR_MANY] = option([], "They ship beside its source.")
    requirements: Annotated[list[str], ONE_OR_MANY] = option([], "What it imports, for pip.")
    optional: bool = option(False, "Ship without it if data.val has no raw rows.")
