"""An objective's pictures of an exported file's outputs. Nothing here imports torch."""

import re
from pathlib import PurePosixPath
from typing import Any, Protocol

from trainrelay.store.base import Files


class Plot(Protocol):
    def update(self, outputs: Any, batch: Any) -> None:
        """Called for each validation batch, as the objective's `score` is."""

    def svg(self, classes: Any) -> str:
        """`classes` is what the export's metadata has."""


def create_plots(objective: Any) -> dict[str, Plot]:
    method = getattr(objective, "plots", None)
    plots = dict(method()) if callable(method) else {}
    # A name becomes that of a file.
    return {re.sub(r"\W", "_", name, flags=re.ASCII): plot for name, plot in plots.items()}


def store_plot(files: Files, step: int, name: str, svg: str) -> None:
    files.put(f"{_folder(step)}/{name}.svg", svg.encode())


def read_plots(files: Files, step: int) -> dict[str, str]:
    found = {path: files.get(path) for path in files.list(_folder(step))}
    return {PurePosixPath(path).stem: svg.decode() for path, svg in found.items() if svg}


def _folder(step: int) -> str:
    return f"plots/step-{step:08d}"
