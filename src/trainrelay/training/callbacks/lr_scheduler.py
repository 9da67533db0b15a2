"""Steps the scheduler by step, by epoch or on a plateau."""

from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau

from trainrelay.build import build_seeded
from trainrelay.evaluation.monitor import best_mode, get_metric
from trainrelay.process import child
from trainrelay.recipe.code.builder import Builder
from trainrelay.training.loop import Callback, Loop


class SchedulerCallback(Callback):
    def __init__(self, builder: Builder, loop: Loop, monitor: dict[str, str] | None) -> None:
        config = builder.recipe.train.scheduler
        assert config is not None
        self.builder, self.loop, self.interval = builder, loop, config.interval
        self.metric: str | None = None
        path = ("train", "scheduler")
        target = builder.import_object(config.target, (*path, "target"))
        mode = None
        if monitor:
            self.metric = config.metric or monitor["metric"]
            mode = best_mode(loop.objective, self.metric) if config.metric else monitor["mode"]
        is_plateau = isinstance(target, type) and issubclass(target, ReduceLROnPlateau)
        defaults = {"mode": mode} if is_plateau and mode else {}
        self.scheduler = loop.state.scheduler = build_seeded(builder, *path, defaults=defaults)
        self.is_timm = hasattr(self.scheduler, "step_update")
        if self.is_timm and (config.metric or hasattr(self.scheduler, "lr_scheduler")):
            raise builder.error(
                path,
                ": timm's plateau scheduler does not save its state, and its others watch no "
                "metric; use torch.optim.lr_scheduler:ReduceLROnPlateau",
            )
        for method in ("step", "state_dict", "load_state_dict"):
            if not hasattr(self.scheduler, method):
                found = type(self.scheduler).__name__
                raise builder.error(path, f" gave a {found}, which has no method {method}")
        if not isinstance(self.scheduler, ReduceLROnPlateau) and not config.metric:
            self.metric = None
        elif monitor is None:
            raise builder.error(path, " watches a metric, so it needs data.val")
        elif mode and getattr(self.scheduler, "mode", mode) != mode:
            raise builder.error(
                path,
                f" has mode {self.scheduler.mode}, but the best {self.metric} is its {mode}; "
                "change args.mode, or name another metric in train.scheduler.metric",
            )

    def after_step(self) -> None:
        self._step(self.loop.stage_step, self.loop.finished_epoch)

    def after_validation(self) -> None:
        if self.metric:
            metrics, path = self.loop.state.metrics, ("train", "scheduler", "metric")
            self.scheduler.step(get_metric(self.builder, metrics, self.metric, path))

    def stateful(self) -> dict[str, Any]:
        return {"scheduler": self.scheduler}

    def advance(self, steps: int, per_epoch: int | None) -> None:
        """Bring a new scheduler to where it would be after `steps`."""
        for step in child.with_heartbeats(range(1, steps + 1)):
            self._step(step, step // per_epoch if per_epoch and step % per_epoch == 0 else None)

    def _step(self, steps: int, finished_epoch: int | None) -> None:
        if self.metric:
            return
        if self.is_timm:  # These know their own interval.
            self.scheduler.step_update(steps)
            if finished_epoch:
                self.scheduler.step(finished_epoch)
        elif self.interval == "step" or finished_epoch:
            self.scheduler.step()
