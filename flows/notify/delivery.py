"""Sends a message through Apprise. Whatever goes wrong here is only a warning."""

import logging
import os
import re
import threading
import time
from collections.abc import Sequence

from trainrelay.recipe.sections.notify import NotifyEvent
from trainrelay.secrets import spellings

log = logging.getLogger(__name__)

SEND_SECONDS = 15
"""How long a message may take to reach all of its addresses."""

_TYPES = {"failed": "failure", "refused": "failure", "promoted": "success", "declined": "warning"}
_PART_OF_ADDRESS = re.compile(r"[^:/?&=@#,\s]{4,}")


def deliver(variables: Sequence[str], event: NotifyEvent, title: str, body: str) -> list[str]:
    """Send to the addresses in all of `variables` at once. Returns those that took the message."""
    problems: dict[str, str | None] = dict.fromkeys(variables, f"no answer in {SEND_SECONDS} s")

    def send(variable: str) -> None:
        problems[variable] = _send(os.environ.get(variable, "").strip(), event, title, body)

    # Apprise's own time limit leaves a thread behind that would keep the process from ending.
    threads = [threading.Thread(target=send, args=[each], daemon=True) for each in variables]
    for thread in threads:
        thread.start()
    deadline = time.monotonic() + SEND_SECONDS
    for thread in threads:
        thread.join(max(0, deadline - time.monotonic()))
    outcomes = problems.copy()
    for variable, problem in outcomes.items():
        if problem:
            log.warning("cannot notify ${%s} that %s: %s", variable, title, problem)
    return [variable for variable, problem in outcomes.items() if not problem]


def _send(address: str, event: NotifyEvent, title: str, body: str) -> str | None:
    """Returns what went wrong, if anything did."""
    if not address:
        return "that variable is not set"
    try:
        import apprise

        # Its log may quote parts of an address. The handler keeps it from standard error too.
        library_log = logging.getLogger("apprise")
        library_log.propagate = False
        library_log.handlers = library_log.handlers or [logging.NullHandler()]
        asset = apprise.AppriseAsset(async_mode=False, service_timeout=0, app_id="trainrelay")
        services = apprise.Apprise(asset=asset)
        if not services.add(address):
            return "it holds no address that Apprise knows"
        with services.notify(body, title, _TYPES.get(event, "info"), body_format="text") as result:
            if result:
                return None
            problem = next((entry.message for entry in result.logs()), "Apprise gives no reason")
    except Exception as error:
        problem = f"{type(error).__name__}: {error}"
    # Any part of an address may be its secret.
    parts = set().union(*map(spellings, _PART_OF_ADDRESS.findall(address.partition("://")[2])))
    for part in sorted(parts, key=len, reverse=True):
        problem = problem.replace(part, "***")
    return problem
