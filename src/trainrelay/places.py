"""Where trainrelay keeps things on this machine."""

import os
from pathlib import Path

import platformdirs


def home() -> Path:
    """The folder of the embedded stores."""
    return Path(os.environ.get("TRAINRELAY_HOME") or ".trainrelay").expanduser().resolve()


def cache() -> Path:
    """The folder for downloads."""
    return platformdirs.user_cache_path("trainrelay")
