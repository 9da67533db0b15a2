"""The user's hooks."""

import logging
from typing import Any

from trainrelay.checkpoint.team import Team
from trainrelay.errors import suggestion
from trainrelay.recipe.targets import Builder
from trainrelay.seeding import reseed
from trainrelay.training.parts import seeded
from trainrelay.training.state import Training

log = logging.getLogger(__name__)

EVENTS = ("on_start", "before_step", "after_step", "after_validation", "on_end")


class Hooks:
    def __init__(self, builder: Builder, training: Training, team: Team) -> None:
        self.training, self.seed, self.team = training, builder.recipe.seed, team
        count = len(builder.recipe.train.hooks)
        self.hooks = [seeded(builder, "train", "hooks", index) for index in range(count)]
        for index, hook in enumerate(self.hooks):
            if isinstance(hook, type):
                raise builder.error(("train", "hooks", index), " is a class; use target, not ref")
            if not any(hasattr(hook, event) for event in (*EVENTS, "state_dict")):
                raise builder.error(
                    ("train", "hooks", index), f" has no event{suggestion('', EVENTS)}"
                )
            if hasattr(hook, "state_dict") and not hasattr(hook, "load_state_dict"):
                problem = " has state_dict but no load_state_dict, so a resume would lose its state"
                raise builder.error(("train", "hooks", index), problem)
            for name in dir(hook):
                like_event = name.startswith(("on_", "before_", "after_")) and name not in EVENTS
                if like_event and callable(getattr(type(hook), name, None)):
                    where, hint = type(hook).__name__, suggestion(name, EVENTS)
                    log.warning("%s.%s is no event, so it is not called%s", where, name, hint)

    def call(self, event: str) -> None:
        for index, hook in enumerate(self.hooks):
            if method := getattr(hook, event, None):
                reseed(self.seed, event, self.training.step, index)
                method(self.training)
        if self.hooks and event.startswith("after_"):  # a hook may have stopped only its own rank
            self.training.stopping = any(self.team.most(self.training.stopping))

    def stateful(self) -> dict[str, Any]:
        return {
            f"hook.{n}": hook for n, hook in enumerate(self.hooks) if hasattr(hook, "state_dict")
        }
