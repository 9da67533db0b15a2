"""The embedded Prefect server.

Prefect's own temporary server outlives a SIGKILL, gives up after 20 s, and may lose the last task
records. This module does not import Prefect, so that both can start at once.
"""

import asyncio
import os
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path

from filelock import FileLock

from trainrelay import places, telemetry
from trainrelay.errors import Outage
from trainrelay.flows import addresses
from trainrelay.process.startup import uncollected
from trainrelay.process.tether import HOST, Server, reserve_port

_LEASES_ON_DISK = "prefect.server.concurrency.lease_storage.filesystem"


def prefect_home() -> Path:
    folder = places.home() / "prefect"
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise Outage(f"cannot create {folder}: {error.strerror}; set TRAINRELAY_HOME") from None
    return folder


@contextmanager
def prefect_server(ui: bool = False, port: int = 0) -> Iterator[Server]:
    """Starts it on loopback, and returns before it is ready."""
    home = prefect_home()
    with reserve_port(port) as reserved:
        port = reserved.getsockname()[1]
        environment = {key: value for key, value in os.environ.items() if "PREFECT_" not in key}
        environment |= telemetry.OFF | {
            "PREFECT_HOME": str(home),
            "PREFECT_API_URL": f"http://{HOST}:{port}/api",
            "PREFECT_SERVER_UI_ENABLED": str(ui),
            "PREFECT_UI_STATIC_DIRECTORY": str(home / "ui"),
            "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
            "PREFECT_SERVER_DATABASE_MIGRATE_ON_START": "false",
            "PREFECT_SERVER_DATABASE_TIMEOUT": "60",
            "PREFECT_SERVER_REGISTER_BLOCKS_ON_START": "false",
            # Automations are for the server that stays up, which may share this database.
            "PREFECT_SERVER_SERVICES_TRIGGERS_ENABLED": str(ui),
            # Prefect's default forgets them at a restart, and then crashes the runs that hold one.
            "PREFECT_SERVER_CONCURRENCY_LEASE_STORAGE": _LEASES_ON_DISK,
            # Or a page from any site could read and start runs through the user's browser.
            "PREFECT_SERVER_CORS_ALLOWED_ORIGINS": f"http://localhost:{port}",
        }
        command = [__name__, str(reserved.fileno()), str(int(ui))]
        log = home / "server.log"
        server = Server("Prefect", command, environment, port, log, [reserved.fileno()])
    if not ui:
        addresses.pageless.add(f"{server.url}/api")
    try:
        yield server
    finally:
        addresses.pageless.discard(f"{server.url}/api")
        server.stop()


def _serve(descriptor: int, ui: bool) -> None:
    with uncollected():
        import uvicorn
        from prefect.server.api.server import create_app

        from trainrelay.flows.busy import repeating

        _migrate(Path(os.environ["PREFECT_HOME"]))
        app = create_app(ephemeral=not ui, webserver_only=False, final=True)
    config = uvicorn.Config(repeating(app), log_level="error", timeout_graceful_shutdown=3)
    uvicorn.Server(config).run([socket.socket(fileno=descriptor)])


def _migrate(home: Path) -> None:
    from prefect.server.database import provide_database_interface

    marker, version = home / "migrated", metadata.version("prefect")
    with FileLock(home / "prefect.lock"):
        if not marker.exists():  # a first migration that was killed may have left anything
            for file in home.glob("prefect.db*"):
                file.unlink()
        elif marker.read_text() == version and (home / "prefect.db").exists():
            return
        asyncio.run(provide_database_interface().create_db())
        marker.write_text(version)


if __name__ == "__main__":
    _serve(int(sys.argv[1]), bool(int(sys.argv[2])))
