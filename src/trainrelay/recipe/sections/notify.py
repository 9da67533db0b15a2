"""Who is told how a run ended."""

import re
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import ValidationError, model_validator

from trainrelay.errors import RecipeError
from trainrelay.recipe.environment import expand_variables
from trainrelay.recipe.sections.base import Section, option
from trainrelay.recipe.sections.values import ONE_OR_MANY, UNIQUE

NotifyEvent = Literal["failed", "refused", "declined", "promoted", "awaiting_approval"]

_VARIABLE = re.compile(r"\$\{([A-Za-z_]\w*)(?::-)?\}")


class NotifyConfig(Section):
    urls: Annotated[list[str], ONE_OR_MANY] = option([], "Variables that hold Apprise addresses.")
    events: Annotated[list[NotifyEvent], ONE_OR_MANY, UNIQUE] = list(get_args(NotifyEvent))

    @model_validator(mode="after")
    def _only_variables(self) -> Self:
        # An error of the field itself would quote the address.
        if not all(map(_VARIABLE.fullmatch, self.urls)):
            raise ValueError(
                'should have only variables in notify.urls, such as "${SLACK_URL}" with the '
                "quotes and no default: an address is a credential, and a recipe is stored"
            )
        return self

    @classmethod
    def of_written(cls, recipe: Any) -> Self:
        """The section of a recipe as it was written, however invalid the rest of that is."""
        section = recipe.get("notify") if isinstance(recipe, dict) else None
        try:
            return cls.model_validate(expand_variables(section, str, ("notify",)))
        except (ValidationError, RecipeError):
            return cls()

    @property
    def variables(self) -> list[str]:
        """The names in `urls`. They are read only when a message is sent."""
        return list(dict.fromkeys(_VARIABLE.sub(r"\1", url) for url in self.urls))
