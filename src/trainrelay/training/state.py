"""What the loop works on, and what hooks are handed."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, SupportsFloat

import torch
from torch import nn


@dataclass
class TrainState:
    """The argument of every hook. docs/training.md says what may be relied on."""

    model: nn.Module
    optimizer: torch.optim.Optimizer
    device: torch.device
    attempt: int
    step: int
    """Finished optimizer updates, over all stages."""
    total_steps: int | None
    """The step at which this stage is planned to end, if that is known."""
    scheduler: Any = None
    ema: nn.Module | None = None
    epoch: int = 0
    """Finished epochs of this stage."""
    batches: list[Any] = field(default_factory=list)
    """The micro-batches of the present step."""
    loss: torch.Tensor = field(default_factory=lambda: torch.zeros(()))
    metrics: dict[str, float] = field(default_factory=dict)
    """Of the validation at this step, if there was one."""
    stopping: bool = False
    rank: int = 0
    """The number of this process. A hook runs in each of them."""
    processes: int = 1
    _log: Callable[[Mapping[str, float]], None] = lambda _: None

    def log(self, values: Mapping[str, SupportsFloat]) -> None:
        """Add points at this step to curves of the run."""
        with torch.no_grad():
            self._log({name: float(value) for name, value in values.items()})

    def stop(self) -> None:
        """End the stage after this step."""
        self.stopping = True
