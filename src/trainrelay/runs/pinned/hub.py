"""Keeps each model of the Hugging Face Hub at the commit that the run first saw."""

import importlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trainrelay.disk.checksum import file_sha256
from trainrelay.errors import DataError
from trainrelay.store.base import Files, key_of


class HubPins:
    """Pins are files, since a loader's worker must not use the database that it inherits."""

    def __init__(self, files: Files) -> None:
        self.files = files
        self.known: dict[str, Any] = {}

    def get(self, name: str) -> Any:
        if name not in self.known and (content := self.files.get(_path(name))):
            self.known[name] = json.loads(content)["pinned"]
        return self.known.get(name)

    def setdefault(self, name: str, value: Any) -> Any:
        if self.get(name) is None:
            self.files.put(_path(name), json.dumps({"pinned": value}).encode())
            self.known[name] = value
        return self.known[name]


pins: HubPins | None = None


def pin_in(files: Files) -> None:
    """For the rest of this process's life, keep to the commits that these files of a run note."""
    global pins
    pins = HubPins(files)
    importlib.import_module("trainrelay.runs.pinned.hub_patches")


def check_folder(folder: Path, patterns: Sequence[str]) -> None:
    """A model's folder has no earlier commit to go back to, so a change in it is refused."""
    if pins is None:
        return
    files = [file for pattern in patterns for file in folder.glob(pattern) if file.is_file()]
    now = {file.name: file_sha256(file) for file in files}
    before = pins.setdefault(json.dumps([str(folder), *patterns]), now) if now else now
    if changed := [name for name in before | now if before.get(name) != now.get(name)]:
        raise DataError(
            f"{folder / changed[0]} has changed since this run began; put it back, "
            "or start a new run"
        )


def _path(name: str) -> str:
    return f"hub/{key_of(name)}.json"
