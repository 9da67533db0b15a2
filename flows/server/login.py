"""The secret that the embedded servers ask for, and how trainrelay's own commands present it."""

import fcntl
import os
import secrets
from contextlib import suppress
from pathlib import Path

from trainrelay.disk import dirs
from trainrelay.errors import Outage
from trainrelay.flows.server import addresses

TOKEN_FILE = "login.token"
USER = "trainrelay"
"""Basic auth needs a name. The servers take any."""


def token_file() -> Path:
    return dirs.home() / TOKEN_FILE


def read_token() -> str:
    """The home's secret, which is made on first use."""
    file = dirs.make_home() / TOKEN_FILE
    try:
        with os.fdopen(os.open(file, os.O_RDWR | os.O_CREAT, 0o600), "r+") as stream:
            fcntl.flock(stream, fcntl.LOCK_EX)
            if os.fstat(stream.fileno()).st_mode & 0o077:  # a backup may not have kept its mode
                file.chmod(0o600)
            if not (token := stream.read().strip()):
                # A home of release 0.1.0 has none, and `git add .` would take the secret.
                with suppress(FileExistsError), file.with_name(".gitignore").open("x") as ignored:
                    ignored.write(f"/{TOKEN_FILE}\n")
                stream.write(token := secrets.token_hex(24))
    except OSError as error:
        raise Outage(f"cannot use {file}, the servers' secret: {error.strerror}") from None
    return token


def auth_string(token: str) -> str:
    """The value for PREFECT_API_AUTH_STRING."""
    return f"{USER}:{token}"


def log_in_to_served() -> None:
    """If the environment names a server that this home is serving now, give it the secret too."""
    if addresses.is_served("prefect", os.environ.get("PREFECT_API_URL", "")):
        os.environ["PREFECT_API_AUTH_STRING"] = auth_string(read_token())
    if addresses.is_served("mlflow", os.environ.get("MLFLOW_TRACKING_URI", "")):
        os.environ.update(MLFLOW_TRACKING_USERNAME=USER, MLFLOW_TRACKING_PASSWORD=read_token())
