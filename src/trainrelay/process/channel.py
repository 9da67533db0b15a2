"""A child's connection to its parent, and the messages on it that only supervisors read."""

import os
import signal
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from trainrelay.errors import TrainrelayError


class Message:
    """Whatever a child sends. The messages that other code may listen for are in `events.py`."""


@dataclass(frozen=True)
class Heartbeat(Message):
    """The job is not hung."""


@dataclass(frozen=True)
class LogLine(Message):
    logger: str
    level: int
    text: str


@dataclass(frozen=True)
class Result(Message):
    value: Any


@dataclass(frozen=True)
class Failure(Message):
    error: TrainrelayError


@dataclass(frozen=True)
class Exited(Message):
    """A rank's last message to its launcher, once it has run its exit handlers."""


parent: Callable[[Message], None] | None = None
_owner_pid = 0
_lock = threading.RLock()  # a finalizer or a signal handler may log while a message is being sent


def connect(send: Callable[[Message], None]) -> None:
    global parent, _owner_pid, _lock
    parent, _owner_pid, _lock = send, os.getpid(), threading.RLock()


def send(message: Message) -> bool:
    """Returns whether this process has a parent to send to."""
    # DataLoader workers inherit the channel, but two writers would garble it.
    if parent is None or _owner_pid != os.getpid():
        return False
    try:
        with _lock:
            parent(message)
    except OSError:  # the parent is gone
        os.killpg(0, signal.SIGKILL)
    return True
