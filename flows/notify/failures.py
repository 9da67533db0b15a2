"""Announces a run's failure, which may come before the run exists or while its store is down."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Self

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from trainrelay.errors import RecipeError, Superseded, TrainrelayError
from trainrelay.flows.notify.links import links_to
from trainrelay.flows.notify.message import failure_message
from trainrelay.flows.notify.receipts import HomeReceipts, Receipts, RunReceipts, deliver_once
from trainrelay.recipe.schema import Recipe
from trainrelay.recipe.sections.notify import NotifyConfig
from trainrelay.secrets import declare_secret
from trainrelay.store.base import ID_TAG, Run
from trainrelay.store.lookup import default_store
from trainrelay.store.status import RunOutcome

_inner_blocks: ContextVar[list[object] | None] = ContextVar("trainrelay.notify", default=None)


@dataclass
class FailureNotifier:
    """What is known so far of the run that may fail."""

    id: str | None
    page: str | None = None
    """The flow run's page in Prefect."""
    name: str = ""
    settings: NotifyConfig = field(default_factory=NotifyConfig)
    receipts: Receipts | None = None
    """Where a message is noted besides on the run. By default that is the home."""

    @classmethod
    def of_stored(cls, run: Run) -> Self:
        """For a process that has found a run dead, and has no recipe of its own."""
        info = run.info()
        return cls(info.tags.get(ID_TAG), name=info.name, settings=stored_settings(run))

    def use_recipe(self, recipe: Recipe) -> None:
        self.name, self.settings = recipe.name, recipe.notify

    @contextmanager
    def watching(self, but: tuple[type[Exception], ...] = ()) -> Iterator[Self]:
        """Announce an error of the block, unless it has handed over to another such block."""
        if (siblings := _inner_blocks.get()) is not None:
            siblings.append(self)
        inner: list[object] = []
        token = _inner_blocks.set(inner)
        try:
            yield self
        except Exception as error:
            if isinstance(error, RecipeError) and not self.name:
                self.name = str(error.written.get("name", "a recipe"))
                self.settings = NotifyConfig.of_written(error.written)
            outcome = RunOutcome.of(error)
            goes_on = outcome.status == "interrupted" or isinstance(error, (Superseded, *but))
            if not (inner or goes_on):
                self.announce(outcome)
            raise
        finally:
            _inner_blocks.reset(token)

    def announce(self, outcome: RunOutcome) -> None:
        message, variables = failure_message(self.name, outcome), self.settings.variables
        if not variables or message.event not in self.settings.events:
            return
        declare_secret(variables)
        places: list[Receipts] = []
        if self.id:
            places.append(self.receipts or HomeReceipts(self.name, self.id))
        if run := self._find_run():
            places.append(RunReceipts(run))
        deliver_once(variables, message, links_to(run, self.page), places)

    def _find_run(self) -> Run | None:
        with suppress(TrainrelayError):
            store = default_store()
            for info in store.search(self.id) if self.id else ():
                if info.name == self.name:
                    return store.run(info)
        return None


def stored_settings(run: Run, default: NotifyConfig | None = None) -> NotifyConfig:
    """`notify` of a run's stored recipe, whose other variables this machine may lack."""
    with suppress(YAMLError):
        if written := YAML(typ="safe", pure=True).load(run.files.get("recipe.yaml") or b""):
            return NotifyConfig.of_written(written)
    return default or NotifyConfig()
