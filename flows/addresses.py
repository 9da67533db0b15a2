"""Where the pages of the embedded stores are, or were when they were last served."""

import json
from contextlib import suppress

from trainrelay import places
from trainrelay.process.tether import HOST
from trainrelay.store.local_files import write_durably

USUAL_PORTS = {"prefect": 4200, "mlflow": 5000}

pageless: set[str] = set()
"""The API addresses of this process's embedded Prefect servers that serve no pages."""

_FILE = "pages.json"


def read() -> dict[str, str]:
    found = {name: f"http://{HOST}:{port}" for name, port in USUAL_PORTS.items()}
    with suppress(FileNotFoundError):
        found |= json.loads((places.home() / _FILE).read_bytes())
    return found


def write(urls: dict[str, str]) -> None:
    write_durably(places.home() / _FILE, json.dumps(urls).encode())
