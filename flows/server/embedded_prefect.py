"""The embedded Prefect server.

Prefect's own temporary server outlives a SIGKILL, gives up after 20 s, and may lose the last task
records. This module does not import Prefect, so that both can start at once.
"""

import asyncio
import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path

from filelock import FileLock

from trainrelay.disk import dirs
from trainrelay.errors import Outage
from trainrelay.flows.server import addresses, login
from trainrelay.flows.server.login_server import LoginServer, listen
from trainrelay.process.gc_freeze import gc_frozen
from trainrelay.process.tether import HOST, reserve_port

_LEASES_ON_DISK = "prefect.server.concurrency.lease_storage.filesystem"
_UI = "PREFECT_SERVER_UI_ENABLED"


def prefect_home() -> Path:
    folder = dirs.make_home() / "prefect"
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise Outage(f"cannot create {folder}: {error.strerror}; set TRAINRELAY_HOME") from None
    return folder


@contextmanager
def prefect_server(ui: bool = False, port: int = 0, token: str = "") -> Iterator[LoginServer]:
    """Starts the server, and yields before it is ready. `token` is by default the home's."""
    home, token = prefect_home(), token or login.read_token()
    environment = {key: value for key, value in os.environ.items() if "PREFECT_" not in key}
    with dirs.full_disk_named(home), reserve_port(port) as reserved:
        environment |= {
            "PREFECT_HOME": str(home),
            "PREFECT_API_URL": f"http://{HOST}:{reserved.getsockname()[1]}/api",
            _UI: str(ui),
            # The pages ask the address that they came from, which may be a tunnel's.
            "PREFECT_SERVER_UI_API_URL": "/api",
            "PREFECT_UI_STATIC_DIRECTORY": str(home / "ui"),
            "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
            "PREFECT_SERVER_DATABASE_MIGRATE_ON_START": "false",
            "PREFECT_SERVER_DATABASE_TIMEOUT": "60",
            "PREFECT_SERVER_REGISTER_BLOCKS_ON_START": "false",
            # Automations are for the server that stays up, which may share this database.
            "PREFECT_SERVER_SERVICES_TRIGGERS_ENABLED": str(ui),
            # Prefect's default forgets them at a restart, and then crashes the runs that hold one.
            "PREFECT_SERVER_CONCURRENCY_LEASE_STORAGE": _LEASES_ON_DISK,
        }
        server = LoginServer("Prefect", __name__, environment, reserved, home / "server.log", token)
    if not ui:
        addresses.apis_without_ui.add(f"{server.url}/api")
    try:
        with dirs.full_disk_named(home):
            yield server
    finally:
        addresses.apis_without_ui.discard(f"{server.url}/api")
        server.stop()


def point_at(server: LoginServer) -> None:
    """Make this process and its children use `server`. Call it before Prefect is imported."""
    os.environ["PREFECT_HOME"] = str(prefect_home())
    os.environ["PREFECT_API_URL"] = f"{server.url}/api"
    os.environ["PREFECT_API_AUTH_STRING"] = login.auth_string(server.token)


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
    with gc_frozen():
        from prefect.server.api.server import create_app

        from trainrelay.flows.server.busy_middleware import retry_when_busy

        _migrate(Path(os.environ["PREFECT_HOME"]))
        app = create_app(ephemeral=os.environ[_UI] != "True", webserver_only=False, final=True)
    listen(retry_when_busy(app))
