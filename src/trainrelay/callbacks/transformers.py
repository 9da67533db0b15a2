"""Commits the Hugging Face Trainer's checkpoints to the run."""

import shutil
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from trainrelay.process import child
from trainrelay.training.custom_loop.handle import RunHandle

__all__ = ["Commit"]

_PREFIX = "checkpoint-"


class Commit(TrainerCallback):  # type: ignore[misc]
    """Saves at the recipe's cadence and after each best evaluation, and logs the metrics.

    Set `output_dir` to the run's folder, and pass `checkpoint` as `resume_from_checkpoint`.
    """

    def __init__(self, run: RunHandle) -> None:
        self._run = run
        self._evaluated: dict[int, dict[str, float]] = {}
        """The metrics of the last evaluation, under its step."""

    @property
    def checkpoint(self) -> str | None:
        """The folder to resume from, if there is one."""
        return str(self._run.folder / f"{_PREFIX}{self._run.step}") if self._run.step else None

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if Path(args.output_dir).resolve() != self._run.folder:
            raise ValueError("only the run's folder is committed; set output_dir=run.folder")
        if state.global_step < self._run.step:
            raise ValueError(
                f"the run is at step {self._run.step}, but the Trainer starts at step "
                f"{state.global_step}; pass resume_from_checkpoint=commit.checkpoint to train()"
            )

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        epoch = int(state.epoch) if float(state.epoch).is_integer() else None
        control.should_save |= self._run.save_is_due(state.global_step, epoch)

    def on_prediction_step(self, *_: Any, **__: Any) -> None:
        child.heartbeat()

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        self._run.log(state.global_step, _numbers(logs))

    def on_evaluate(
        self, args: Any, state: Any, control: Any, metrics: dict[str, Any], **_: Any
    ) -> None:
        self._evaluated = {state.global_step: (numbers := _numbers(metrics))}
        control.should_save |= self._run.save_is_due(state.global_step, None, numbers)

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        step, metrics = state.global_step, self._evaluated.get(state.global_step, {})
        if step <= self._run.step and not self._run.save_is_due(step, None, metrics):
            return
        # The store keeps the older ones. Left here, each would be uploaded with every commit.
        needed = {f"{_PREFIX}{each}" for each in (step, state.best_global_step)}
        for folder in self._run.folder.glob(f"{_PREFIX}*"):
            if folder.name not in needed:
                shutil.rmtree(folder)
        self._run.commit(step, metrics)


def _numbers(values: dict[str, Any]) -> dict[str, float]:
    return {name: value for name, value in values.items() if isinstance(value, int | float)}
