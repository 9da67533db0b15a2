"""One line of the doctor's report."""

from typing import NamedTuple


class Finding(NamedTuple):
    topic: str
    text: str
    remedy: str | None = None
    """Set if something is wrong."""
