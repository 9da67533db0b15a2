"""The real training job, cut short, with a record of the state that it ends in."""

import copy
import itertools
import signal
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch.utils.data import IterableDataset, Subset

from trainrelay import tree
from trainrelay.check.attributes import digest, module_variables, walk
from trainrelay.check.verdict import FUNCTION_SECONDS, RunPart, StageEndState
from trainrelay.checkpoint.protocol.history import read_history
from trainrelay.checkpoint.restore import read_state
from trainrelay.errors import Interrupted
from trainrelay.process import child
from trainrelay.recipe.code.builder import Builder
from trainrelay.recipe.load import Stage
from trainrelay.recipe.reader import dotted
from trainrelay.recipe.schema import CadenceConfig, CheckpointConfig, PeriodConfig
from trainrelay.recipe.sections.code import CodeConfig
from trainrelay.runs.context import RunContext
from trainrelay.training import jobs as training_jobs
from trainrelay.training.custom_loop.handle import FOLDER, MODEL, RunHandle
from trainrelay.training.state import TrainState

_HALF_STEPS = 3  # before the stop, and again after it
_VALIDATION_ROWS = 64
# An optimizer is compared through its state, and validation data affects no weight.
_NOT_WATCHED = ("data.val", "data.val_collate", "train.function", "train.optimizer")


def train(context: RunContext, index: int, part: RunPart) -> StageEndState:
    shortened = _ShortenedContext(context, index, part)
    try:
        training_jobs.train(shortened, index)
        finished = True
    except Interrupted:
        finished = False
    signal.alarm(0)
    if child.rank.global_rank:
        return StageEndState(finished)
    live = [each for each in read_history(context.run).live if each.stage == index]
    state = read_state(context.run.files, live[-1]) if live else {}
    has_files = bool(state.pop(FOLDER, None))
    state.pop(MODEL, None)  # A copy for the export, which another trainer's resume does not read.
    digests = {"/".join(map(str, path)): digest(leaf) for path, leaf in tree.leaves(state)}
    objects, seen = shortened.built | module_variables(context), set[int]()
    attributes = dict(each for name in objects for each in walk(objects[name], name, 0, seen))
    step, on_cpu = live[-1].step if live else None, not torch.cuda.max_memory_allocated()
    return StageEndState(finished, step, digests, attributes, has_files, on_cpu)


class StopHook:
    """The hook that ends a stage early, and with `stop` interrupts it half-way."""

    def __init__(self, stop: bool) -> None:
        self.stop, self.steps = stop, 0

    def after_step(self, training: TrainState) -> None:
        self.steps += 1
        if self.steps == 2 * _HALF_STEPS:
            training.stop()
        elif self.stop and (self.steps == _HALF_STEPS or training.step + 1 == training.total_steps):
            signal.raise_signal(signal.SIGTERM)

    def state_dict(self) -> int:
        return self.steps

    def load_state_dict(self, steps: int) -> None:
        self.steps = steps


class _ShortenedContext(RunContext):
    def __init__(self, context: RunContext, index: int, part: RunPart) -> None:
        loaded = copy.copy(context.loaded)
        loaded.stages = [
            _shorten(each, part) if each.index == index else each for each in loaded.stages
        ]
        super().__init__(context.run, loaded)
        self.attempt, self.part = context.attempt, part
        self.built: dict[str, Any] = {}

    def builder(self, stage: Stage | None = None) -> Builder:
        return _RecordingBuilder(super().builder(stage), self)


class _RecordingBuilder(Builder):
    """Remembers what it builds, and cuts the validation data and `train.function` short."""

    def __init__(self, plain: Builder, context: _ShortenedContext) -> None:
        super().__init__(plain.loaded, plain.stage, plain.values["data"])
        self.context = context

    def build(self, *path: str | int, first: Any = None, defaults: Any = None) -> Any:
        if path == ("train", "function"):
            if self.context.part is RunPart.SKIP:
                first._unrestored = None
                return first.model
            _stop_function_after(first, saves=2 if self.context.part is RunPart.WHOLE else 1)
        made = super().build(*path, first=first, defaults=defaults)
        if dotted(path) not in _NOT_WATCHED and not isinstance(made, StopHook):
            self.context.built.setdefault(dotted(path), made)
        return _first_rows(made) if path == ("data", "val") else made


def _shorten(stage: Stage, part: RunPart) -> Stage:
    """The length stays as it is, because schedules and `$total_steps` depend on it."""
    recipe = stage.recipe
    if not recipe.trains:
        return stage
    stop_hook = CodeConfig(target=f"{__name__}:StopHook", args={"stop": part is RunPart.FIRST_HALF})
    # Validate often, so that state which a validation changes is compared too.
    often = {"every": PeriodConfig(steps=2), "patience": None}
    changes = {
        "train": recipe.train.model_copy(update={"hooks": [*recipe.train.hooks, stop_hook]}),
        # What workers do to a data set cannot be seen from here.
        "data": recipe.data.model_copy(update={"workers": 0}),
        "monitor": recipe.monitor.model_copy(update=often),
        "checkpoint": CheckpointConfig(every=CadenceConfig(steps=_HALF_STEPS, epochs=1)),
    }
    return replace(stage, recipe=recipe.model_copy(update=changes))


def _stop_function_after(run: RunHandle, saves: int) -> None:
    counter = itertools.count(1)

    def after_save() -> None:
        if next(counter) == saves:
            run._manager.stop_signal = signal.SIGTERM

    run._after_save = after_save
    signal.signal(signal.SIGALRM, lambda *_: signal.raise_signal(signal.SIGTERM))
    signal.alarm(FUNCTION_SECONDS)


class _StreamHead(IterableDataset[Any]):
    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __iter__(self) -> Iterator[Any]:
        return itertools.islice(self.dataset, _VALIDATION_ROWS)


def _first_rows(dataset: Any) -> Any:
    if isinstance(dataset, IterableDataset):
        return _StreamHead(dataset)
    if hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__"):
        return Subset(dataset, range(min(len(dataset), _VALIDATION_ROWS)))
    return dataset
