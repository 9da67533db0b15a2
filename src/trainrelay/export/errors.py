"""Why a file cannot ship."""

from typing import Any


class CannotShip(Exception):
    """This file, or any file of this model, cannot ship. `advice` says what to try."""

    def __init__(self, problem: str, advice: str = "", inputs: Any = None) -> None:
        super().__init__(problem)
        self.problem, self.advice = problem, advice
        self.inputs = inputs
        """The batch on which the file gave a wrong answer, if it gave one."""


def last_line(error: BaseException) -> str:
    """The line that names the cause: TorchScript and the exporters put a traceback before it."""
    while error.__cause__ is not None:
        error = error.__cause__
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    ends_with_cause = any(line.startswith("Traceback") for line in lines)
    return f"{type(error).__name__}: {lines[-1 if ends_with_cause else 0] if lines else ''}"[:400]
