"""A call that another process is to make, and the resources that it asks for."""

import pkgutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Generic, NamedTuple, ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")


class Job(Generic[R]):
    """A module-level function with its arguments. They and the result must be picklable."""

    def __init__(self, function: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> None:
        self.module, self.name = function.__module__, function.__qualname__
        self.args, self.kwargs = args, kwargs

    def run(self) -> R:
        """Import the function and call it, in this process."""
        function: Callable[..., R] = pkgutil.resolve_name(f"{self.module}:{self.name}")
        return function(*self.args, **self.kwargs)


class SlurmAllocation(NamedTuple):
    name: str
    """How the name of the Slurm job begins."""
    folder: Path
    """The job makes a folder of its own in this one."""
    nodes: int
    save_seconds: int
    options: Mapping[str, str | int]
    """sbatch's long options. True stands for one that takes no value."""
    supersedes: Sequence[str] = ()
    """Jobs whose names begin so are ended first."""


class Resources(NamedTuple):
    """Where a job runs. Each of the `processes` runs all of it, and rank 0's result counts."""

    launcher: str
    processes: int = 1
    device: str = "auto"
    slurm: SlurmAllocation | None = None


class LazyJobs:
    """Stands in for the `jobs.py` beside `module`, so that `Job` can name a function unimported.

    mypy sees the real module under `TYPE_CHECKING`, and checks the arguments and the result.
    """

    def __init__(self, module: str) -> None:
        self._module = f"{module.rpartition('.')[0]}.jobs"

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return SimpleNamespace(__module__=self._module, __qualname__=name)
