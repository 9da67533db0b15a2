"""Notes which addresses have been told of which events, so that a retry repeats no message."""

import json
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Protocol

from filelock import FileLock

from trainrelay.disk import dirs
from trainrelay.errors import Outage
from trainrelay.flows.notify.delivery import SEND_SECONDS, deliver
from trainrelay.flows.notify.message import Notice
from trainrelay.store.base import Run, key_of
from trainrelay.store.local_files import write_durably

RECEIPTS_KEY = "trainrelay.notified"


class Receipts(Protocol):
    """One place that keeps a text for a run. It raises `Outage` or `OSError` while it is out."""

    def read(self) -> str | None: ...

    def write(self, text: str) -> None: ...


@dataclass(frozen=True)
class RunReceipts:
    run: Run

    def read(self) -> str | None:
        return self.run.info().tags.get(RECEIPTS_KEY)

    def write(self, text: str) -> None:
        self.run.set_tags({RECEIPTS_KEY: text})


class HomeReceipts:
    """For a failure that the store may never hear of, because it is down or has no run yet."""

    def __init__(self, name: str, id: str) -> None:
        self._path = f"notified/{key_of(json.dumps([name, id]))}.json"

    def read(self) -> str | None:
        return (dirs.home() / self._path).read_text()

    def write(self, text: str) -> None:
        write_durably(dirs.make_home() / self._path, text.encode())


def deliver_once(
    variables: Sequence[str], message: Notice, links: Sequence[str], places: Sequence[Receipts]
) -> None:
    """Send to each address for which none of `places` has a receipt.

    A receipt follows the message, so a kill between the two repeats it, and never loses it.
    """
    with _one_sender():
        receipts: dict[str, list[str]] = {}
        for place in places:
            with suppress(Outage, OSError, ValueError, TypeError):  # Anyone may edit a label.
                for key, names in dict(json.loads(place.read() or "{}")).items():
                    receipts[key] = sorted({*receipts.get(key, ()), *names})
        told = receipts.get(message.key, [])
        due = [variable for variable in variables if variable not in told]
        if reached := deliver(due, message.event, message.title, message.body(links)):
            for place in places:
                with suppress(Outage, OSError):
                    place.write(json.dumps(receipts | {message.key: [*told, *reached]}))


@contextmanager
def _one_sender() -> Iterator[None]:
    """Two attempts, or two threads of `serve`, may come upon one event at the same moment."""
    with ExitStack() as stack:
        with suppress(Outage, OSError):  # A full disk is itself something to tell of.
            stack.enter_context(FileLock(dirs.make_home() / "notify.lock", 2 * SEND_SECONDS))
        yield
