"""Who is told how a run ended."""

from typing import Annotated, Literal, get_args

from trainrelay.recipe.sections.base import Section, option
from trainrelay.recipe.sections.values import ONE_OR_MANY, UNIQUE

NotifyEvent = Literal["failed", "refused", "declined", "promoted", "awaiting_approval"]


class NotifyConfig(Section):
    urls: Annotated[list[str], ONE_OR_MANY] = option([], "Variables that hold Apprise addresses.")
    events: Annotated[list[NotifyEvent], ONE_OR_MANY, UNIQUE] = list(get_args(NotifyEvent))
