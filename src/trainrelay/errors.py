"""Every way in which a command ends badly, with the kind and exit code that it reports."""

import difflib
import itertools
import signal
import textwrap
import traceback
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

_TRACEBACK = "Traceback (most recent call last):"


class TrainrelayError(Exception):
    """A failure whose message is complete, so that it is shown with no traceback."""

    kind: ClassVar[str] = "failed"
    status: ClassVar[str] = "failed"
    exit_code = 1
    fault: object = None
    """Equal for two errors that a child raised in the same place at the same step."""


class UsageError(TrainrelayError):
    kind = "usage"
    exit_code = 2


class RecipeError(UsageError):
    kind = "recipe"
    written: Mapping[str, Any] = {}
    """The recipe that was refused as invalid. Its `notify` may still say whom to tell."""


class DataError(TrainrelayError):
    """A data or weights file of the user's cannot be used as it is."""

    kind = "data"


class StateError(TrainrelayError):
    """State cannot be saved, or what was saved does not fit the objects that restore it."""

    kind = "state"


class Damaged(TrainrelayError):
    kind = "damaged"


class NewerFormat(TrainrelayError):
    kind = "format"


class Outage(TrainrelayError):
    """The store did not do what was asked. This says nothing about what it holds."""

    kind = "store"


class Superseded(TrainrelayError):
    kind = "superseded"


class Diverged(TrainrelayError):
    kind = "diverged"


class Inexact(TrainrelayError):
    """A rehearsal has shown that a resume would change the result."""

    kind = "inexact"


class Killed(TrainrelayError):
    """A child process ended without reporting a result or an error."""

    kind = "killed"


class Hung(Killed):
    kind = "hung"


class RankLost(Killed):
    """Another rank has gone. If that rank's own error is known, it is the one to report."""


class Preempted(Killed):
    """The cluster has taken a job's nodes back. That is no failure, and the work goes on."""

    kind = "preempted"


class CodeError(TrainrelayError):
    """An exception in a child process. The message holds its traceback."""

    kind = "exception"


class Refused(TrainrelayError):
    kind = "refused"
    status = "refused"
    exit_code = 3


class Interrupted(TrainrelayError):
    kind = "interrupted"
    status = "interrupted"

    def __init__(self, signum: int) -> None:
        super().__init__(signum)
        self.signum, self.exit_code = signum, 128 + signum

    def __str__(self) -> str:
        return f"stopped by {signal.Signals(self.signum).name}"


def headline(error: BaseException, when: str = "") -> str:
    """An exception's type and cause in one line, which is all that a list or a retry shows."""
    text = str(error).strip()
    # The text of a group only counts its exceptions.
    if isinstance(error, BaseExceptionGroup):
        text = headline(error.exceptions[0])
    elif (inner := error.__cause__) and not text:
        text = headline(inner)
    elif inner and inner is not error and str(inner) not in text:
        text = f"{text} (from {type(inner).__name__}: {inner})"
    if not text and error.__traceback__:
        text = traceback.extract_tb(error.__traceback__)[-1].line or ""
    if _TRACEBACK in text:
        # A loader worker's error holds the worker's traceback, which ends with the cause.
        below = text.rpartition(_TRACEBACK)[2].splitlines()[1:]
        text = "\n".join(itertools.dropwhile(lambda line: line.startswith(" "), below))
        text = text.removeprefix(f"{type(error).__name__}: ")
    cause = textwrap.shorten(" ".join(word[:200] for word in text.split()), 300)
    return f"{type(error).__name__}{when}" + (f": {cause}" if cause else "")


def suggestion(word: str, known: Iterable[str], prefix: str = "") -> str:
    """The end of a message about a misspelt `word`: the nearest of `known`, or else all of them."""
    choices = list(known)
    same = [each for each in choices if each.lower() == word.lower()]
    if close := same or difflib.get_close_matches(word, choices, n=1):
        return f"; did you mean {prefix}{close[0]}?"
    return f"; choose from {', '.join(choices)}" if 0 < len(choices) <= 20 else ""
