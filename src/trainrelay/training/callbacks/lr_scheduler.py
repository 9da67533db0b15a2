"""Steps the scheduler by step, by epoch or on a plateau."""

from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau

from trainrelay.build import build_seeded
from trainrelay.evaluation.monitor import best_mode, get_metric
from trainrelay.process import child
from trainrelay.recipe.code.builder import Builder


class SchedulerCallback:
    def __init__(self, builder: Builder, objective: Any, monitor: dict[str, str] | None) -> None:
        settings = builder.recipe.train.scheduler
        assert settings is not None
        self.builder, self.interval = builder, settings.interval
        self.metric: str | None = None
        path = ("train", "scheduler")
        made_by = builder.import_object(settings.target, (*path, "target"))
        mode = None
        if monitor:
            self.metric = settings.metric or monitor["metric"]
            mode = best_mode(objective, self.metric) if settings.metric else monitor["mode"]
        is_plateau = isinstance(made_by, type) and issubclass(made_by, ReduceLROnPlateau)
        defaults = {"mode": mode} if is_plateau and mode else {}
        self.scheduler = build_seeded(builder, *path, defaults=defaults)
        self.is_timm = hasattr(self.scheduler, "step_update")
        if self.is_timm and (settings.metric or hasattr(self.scheduler, "lr_scheduler")):
            raise builder.error(
                path,
                ": timm's plateau scheduler does not save its state, and its others watch no "
                "metric; use torch.optim.lr_scheduler:ReduceLROnPlateau",
            )
        for method in ("step", "state_dict", "load_state_dict"):
            if not hasattr(self.scheduler, method):
                found = type(self.scheduler).__name__
                raise builder.error(path, f" gave a {found}, which has no method {method}")
        if not isinstance(self.scheduler, ReduceLROnPlateau) and not settings.metric:
            self.metric = None
        elif monitor is None:
            raise builder.error(path, " watches a metric, so it needs data.val")
        elif mode and getattr(self.scheduler, "mode", mode) != mode:
            raise builder.error(
                path,
                f" has mode {self.scheduler.mode}, but the best {self.metric} is its {mode}; "
                "change args.mode, or name another metric in train.scheduler.metric",
            )

    def after_step(self, steps: int, finished_epoch: int | None) -> None:
        if self.metric:
            return
        if self.is_timm:  # these know their own interval
            self.scheduler.step_update(steps)
            if finished_epoch:
                self.scheduler.step(finished_epoch)
        elif self.interval == "step" or finished_epoch:
            self.scheduler.step()

    def advance(self, steps: int, per_epoch: int | None) -> None:
        """Bring a new scheduler to where it would be after `steps`."""
        for step in child.with_heartbeats(range(1, steps + 1)):
            self.after_step(
                step, step // per_epoch if per_epoch and step % per_epoch == 0 else None
            )

    def after_validation(self, metrics: dict[str, float]) -> None:
        if self.metric:
            path = ("train", "scheduler", "metric")
            self.scheduler.step(get_metric(self.builder, metrics, self.metric, path))
