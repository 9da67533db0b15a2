"""The training loop. Saving, validation, logging and the user's hooks attach as callbacks."""

from collections.abc import Callable, Iterator, Sequence
from time import perf_counter
from typing import Any

import torch

from trainrelay.checkpoint.protocol import policy
from trainrelay.data.training import DataPosition, StepBatches
from trainrelay.process import child
from trainrelay.recipe.schema import PeriodConfig, TrainConfig
from trainrelay.reproducibility.generators import HeldGenerators
from trainrelay.training.state import TrainState
from trainrelay.training.train_step import TrainStep


class Callback:
    """The loop calls these events in the order in which they stand here. Override any of them."""

    def before_step(self) -> None:
        """The batches are on the device, and the gradients are cleared."""

    def before_forward(self) -> None:
        """Every `before_step` has run, so the batches and the learning rate are final."""

    def after_step(self) -> None:
        """The optimizer has updated the weights, and the step is counted."""

    def after_validation(self) -> None:
        """Only in a step that was validated. `TrainState.metrics` holds the result."""

    def on_end(self) -> None:
        """Only in the stage's last step."""

    def on_step_done(self) -> None:
        """Nothing more changes in this step, so the state may be saved."""

    def stateful(self) -> dict[str, Any]:
        """What a checkpoint must hold for this callback, by name. Each has a `state_dict`."""
        return {}


def _handlers(callbacks: Sequence[Callback], event: str) -> list[Callable[[], None]]:
    """Those that do something, since a small model's step feels every call."""
    idle = getattr(Callback, event)
    return [getattr(each, event) for each in callbacks if getattr(type(each), event) is not idle]


class Loop:
    def __init__(self, state: TrainState, train_step: TrainStep, config: TrainConfig) -> None:
        self.state, self.train_step, self.config = state, train_step, config
        self.objective, self.strategy = train_step.objective, train_step.strategy
        self.first_step = state.step
        self.position = DataPosition()
        self.generators = HeldGenerators({})
        """Those of the model, the objective and the hooks, which are saved with the loop."""
        self.validated = False
        """Set by the callback that validates, in the steps in which it does."""
        self.samples, self.step_seconds, self.wait_seconds = 0, 0.0, 0.0
        """Sums over the latest steps, which the callback that logs them sets back to 0."""

    def run(self, steps: Iterator[StepBatches], callbacks: Sequence[Callback]) -> None:
        state, train_step = self.state, self.train_step
        before = _handlers(callbacks, "before_step") + _handlers(callbacks, "before_forward")
        after, done = _handlers(callbacks, "after_step"), _handlers(callbacks, "on_step_done")
        while not state.stopping:
            child.step = state.step + 1
            started = perf_counter()
            step = next(steps)
            self.wait_seconds += perf_counter() - started
            state.batches = [train_step.to_device(batch) for batch in step.batches]
            # Before the hooks, which would not find the last gradients after a resume.
            train_step.zero_grad()
            for handler in before:
                handler()
            state.loss = train_step.run(step)
            self.step_seconds += perf_counter() - started
            self.samples += step.total
            self.move_to(state.step + 1, step.next_position)
            for handler in after:
                handler()
            for callback in callbacks if self.validated else ():
                callback.after_validation()
            for callback in callbacks if state.stopping else ():
                callback.on_end()
            for handler in done:
                handler()

    def move_to(self, step: int, position: DataPosition) -> None:
        """Count `step` steps as finished, and stop if the stage is no longer than that."""
        state, steps = self.state, self.config.steps
        state.step, state.epoch, self.position = step, position.epoch, position
        state.metrics, self.validated = {}, False
        if self.stage_step >= steps if steps else state.epoch >= (self.config.last_epoch or 0):
            state.stop()

    @property
    def stage_step(self) -> int:
        return self.state.step - self.first_step

    @property
    def finished_epoch(self) -> int | None:
        """The count of epochs, if the last step ended one."""
        return self.position.epoch if self.position.batch == 0 else None

    def period_ends(self, period: PeriodConfig) -> bool:
        return policy.period_ends(period, self.state.step, self.finished_epoch)

    def state_dict(self) -> dict[str, Any]:
        state, model = self.state, self.state.model
        saved = {
            "step": state.step,
            "place": self.position._asdict(),
            "finished": state.stopping,
            # A hook may read these before the next step.
            "loss": (state.loss.item(), state.loss.dtype),
            "metrics": state.metrics,
            # A hook may have changed these, and no state_dict holds them.
            "frozen": [name for name, each in model.named_parameters() if not each.requires_grad],
            "eval": [name for name, each in model.named_modules() if not each.training],
        }
        if moved := self.generators.moved():
            saved["generators"] = {"processes": state.processes, "states": moved}
        return saved

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        state = self.state
        self.position = DataPosition(**saved["place"])
        state.step, state.epoch = saved["step"], self.position.epoch
        state.stopping, state.metrics = saved["finished"], saved["metrics"]
        loss, dtype = saved["loss"]
        state.loss = torch.tensor(loss, dtype=dtype, device=state.device)
        frozen, in_eval = set(saved["frozen"]), set(saved["eval"])
        for name, parameter in state.model.named_parameters():
            parameter.requires_grad_(name not in frozen)
        for name, module in state.model.named_modules():
            module.training = name not in in_eval
        # Another number of ranks would all get rank 0's generators, and draw the same numbers.
        if (generators := saved.get("generators")) and generators["processes"] == state.processes:
            self.generators.restore(generators["states"])
