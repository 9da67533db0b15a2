"""Messages between the launcher and the nodes, as files in the folder that they share.

A job holds the recipe with its variables read, and so may hold credentials. Messages are therefore
encrypted, with a key that travels in the job's environment and is never written to the folder.
"""

import pickle
from pathlib import Path
from typing import Any, NamedTuple

KEY = "TRAINRELAY_SLURM_KEY"
ORDERS = "trainrelay-orders"
POLL_SECONDS = 0.4
LEASE_SECONDS = 300
"""A job that has not heard from its launcher for this long saves and ends."""


class Arrived(NamedTuple):
    """A node's first message. The first node's says where rank 0 will listen."""

    host: str
    port: int


class Start(NamedTuple):
    """Sent once every node has arrived, so that a job whose flow has gone never begins."""

    job: bytes
    job_module: str
    path: list[str]
    processes: int
    rendezvous: Arrived


class Stop:
    """Save, and end."""


class Quit:
    """End at once."""


class Mailbox:
    """A file to which one process appends, with a line for each list of messages.

    Each call opens it anew, since only that makes NFS show what another machine has written.
    """

    def __init__(self, file: Path, key: str) -> None:
        from cryptography.fernet import Fernet

        self.file, self._cipher, self._offset = file, Fernet(key), 0

    @classmethod
    def of_node(cls, folder: Path, node: int, key: str) -> "Mailbox":
        return cls(folder / f"node-{node}", key)

    def put(self, *messages: Any) -> None:
        with self.file.open("ab") as out:
            out.write(self._cipher.encrypt(pickle.dumps(messages)) + b"\n")

    def take(self) -> list[Any]:
        """The messages that have arrived since the last call."""
        from cryptography.fernet import InvalidToken

        messages: list[Any] = []
        with self.file.open("rb") as lines:
            lines.seek(self._offset)
            for line in (each for each in lines if each.endswith(b"\n")):
                try:
                    messages += pickle.loads(self._cipher.decrypt(line))
                except InvalidToken:  # NFS may show the end of a line before its middle.
                    break
                self._offset += len(line)
        return messages


def new_key() -> str:
    from cryptography.fernet import Fernet

    return Fernet.generate_key().decode()
