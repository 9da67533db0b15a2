"""The error that refuses a file, and the line of another error that names its cause."""

from dataclasses import dataclass
from typing import Any


@dataclass(eq=False)
class CannotShip(Exception):
    """This file, or any file of this model, cannot ship. `advice` says what to try."""

    problem: str
    advice: str = ""
    inputs: Any = None
    """The batch on which the file gave a wrong answer, if it gave one."""
    diverges_at: str | None = None


def last_line(error: BaseException) -> str:
    """The line that names the cause: TorchScript and the exporters put a traceback before it."""
    while error.__cause__ is not None:
        error = error.__cause__
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    ends_with_cause = any(line.startswith("Traceback") for line in lines)
    return f"{type(error).__name__}: {lines[-1 if ends_with_cause else 0] if lines else ''}"[:400]
