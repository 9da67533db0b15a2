"""Passes the loop's events on to the hooks in `train.hooks`."""

import difflib
import inspect
import sys
from collections.abc import Iterator, Sequence
from functools import partialmethod
from types import FunctionType
from typing import Any

from trainrelay.build import build_seeded
from trainrelay.distributed.communicator import Communicator
from trainrelay.errors import suggestion
from trainrelay.recipe.code.builder import Builder
from trainrelay.reproducibility import object_graph
from trainrelay.reproducibility.seeding import reseed
from trainrelay.training.loop import Callback
from trainrelay.training.state import TrainState

EVENTS = ("on_start", "before_step", "after_step", "after_validation", "on_end")


class UserHooks(Callback):
    def __init__(self, builder: Builder, state: TrainState, comm: Communicator) -> None:
        self.builder, self.state, self.comm = builder, state, comm
        count = len(builder.recipe.train.hooks)
        self.hooks = [build_seeded(builder, "train", "hooks", index) for index in range(count)]
        for index, hook in enumerate(self.hooks):
            if isinstance(hook, type):
                raise builder.error(("train", "hooks", index), " is a class; use target, not ref")
            if not any(hasattr(hook, event) for event in (*EVENTS, "state_dict")):
                hint = suggestion(next(misspelt_events(hook, self.hooks), ""), EVENTS)
                raise builder.error(("train", "hooks", index), f" has no event{hint}")
            if hasattr(hook, "state_dict") and not hasattr(hook, "load_state_dict"):
                problem = " has state_dict but no load_state_dict, so a resume would lose its state"
                raise builder.error(("train", "hooks", index), problem)

    def has(self, event: str) -> bool:
        return any(hasattr(hook, event) for hook in self.hooks)

    def on_start(self) -> None:
        self._call("on_start")
        if self.state.stopping:
            problem = ": stop() in on_start leaves no step to save"
            raise self.builder.error(("train", "hooks"), problem)

    def _call(self, event: str) -> None:
        for index, hook in enumerate(self.hooks):
            if method := getattr(hook, event, None):
                reseed(self.builder.recipe.seed, event, self.state.step, index)
                method(self.state)
        if self.hooks and event.startswith("after_"):  # A hook may have stopped only its own rank.
            self.state.stopping = any(self.comm.all_reduce_max(self.state.stopping))

    before_step = partialmethod(_call, "before_step")
    after_step = partialmethod(_call, "after_step")
    after_validation = partialmethod(_call, "after_validation")
    on_end = partialmethod(_call, "on_end")

    def stateful(self) -> dict[str, Any]:
        named = {f"hook.{index}": hook for index, hook in enumerate(self.hooks)}
        return {name: hook for name, hook in named.items() if hasattr(hook, "state_dict")}


def misspelt_events(hook: Any, hooks: Sequence[Any]) -> Iterator[str]:
    """Its methods that are named like an event, and that neither the loop nor any hook calls."""
    kinds = type(hook).__mro__
    packages = {each: each.__module__.partition(".")[0] for each in kinds}
    own = [k for k in kinds if object_graph.is_user_code(k) or packages[k] == packages[kinds[0]]]
    # A method that overrides a library's belongs to that library's trainer.
    inherited = {name for each in kinds if each not in own for name in vars(each)}
    names = {name for each in own for name in vars(each)} | object_graph.attributes_of(hook).keys()
    suspects = [name for name in sorted(names - inherited) if _is_like_event(hook, name)]
    called = _names_in_code(hooks) if suspects else set()
    return (name for name in suspects if name not in called)


def _is_like_event(hook: Any, name: str) -> bool:
    if name in EVENTS or name.startswith("_"):
        return False
    member = inspect.getattr_static(hook, name)
    if not (callable(member) or isinstance(member, classmethod)) or isinstance(member, type):
        return False
    if difflib.get_close_matches(name.lower(), EVENTS, cutoff=0.8):
        return True
    if not name.startswith(("on_", "before_", "after_", "pre_", "post_")):
        return False
    try:
        return bool(inspect.signature(getattr(hook, name)).parameters)
    except (TypeError, ValueError):  # A built-in function, such as torch.sigmoid, has none.
        return False


def _names_in_code(hooks: Sequence[Any]) -> set[Any]:
    """The attributes and the strings that the code around the hooks mentions."""
    kinds = {kind for hook in hooks for kind in type(hook).__mro__}
    around = [*hooks, *(sys.modules.get(kind.__module__) for kind in kinds)]
    around += [member for kind in kinds for member in vars(kind).values()]
    found = object_graph.reachable({str(number): each for number, each in enumerate(around)})
    functions = [each for _, each in found if type(each) is FunctionType]
    codes = [code for each in functions for code in object_graph.nested_code(each.__code__)]
    return {name for code in codes for name in (*code.co_names, *code.co_consts)}
