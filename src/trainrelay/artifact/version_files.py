"""A version's files, checked against the digests in its report. Nothing here imports torch."""

import json
from collections.abc import Container
from pathlib import Path
from typing import Any

from trainrelay.disk.checksum import file_sha256
from trainrelay.errors import Damaged, NewerFormat, UsageError
from trainrelay.runs.exports import METADATA, REPORT
from trainrelay.store.local_files import LocalFiles
from trainrelay.store.mlflow.registered_model import CHECKPOINT_TAG, RegisteredModel


class VersionFiles:
    """The messages of its errors follow the version's name, as in "its report.json is missing"."""

    def __init__(self, model: RegisteredModel, version: int) -> None:
        # Asked first: another tool's files may lie where this machine cannot reach.
        if not is_ours(model, version):
            raise UsageError("it was not registered by trainrelay")
        self._files = files = model.files(version)
        gone = isinstance(files, LocalFiles) and not files.root.is_dir()
        self._present = set(() if gone else files.list(""))
        if REPORT not in self._present:
            raise Damaged(f"its files are gone, or are not mounted here (there is no {REPORT})")
        try:
            self.digests: dict[str, str] = dict(json.loads(files.get(REPORT) or "")["files"])
        except (ValueError, KeyError, TypeError):
            raise Damaged(f"its {REPORT} cannot be read") from None
        self._verified: dict[str, Path] = {}

    def verified(self, name: str) -> Path:
        if name not in self._verified:
            if name not in self._present:
                raise Damaged(f"its {name} is missing")
            if file_sha256(file := self._files.local(name)) != self.digests.get(name):
                raise Damaged(f"its {name} is not the file that was validated")
            self._verified[name] = file
        return self._verified[name]

    def verify(self, leaving_out: Container[str] = ()) -> None:
        for name in (METADATA, *self.digests):
            if name not in leaving_out:
                self.verified(name)

    def metadata(self) -> dict[str, Any]:
        metadata: dict[str, Any] = json.loads(self.verified(METADATA).read_bytes())
        if metadata["metadata_version"] > 1:
            raise NewerFormat("a newer trainrelay made it")
        return metadata

    def graph(self) -> list[Path]:
        """The ONNX file, followed by any external data."""
        name = self.metadata()["file"]
        data = [f"{name}.data"] if f"{name}.data" in self.digests else []
        return [self.verified(each) for each in (name, *data)]


def is_ours(model: RegisteredModel, version: int) -> bool:
    return CHECKPOINT_TAG in model.tags(version)


def damage(model: RegisteredModel, version: int) -> str | None:
    """What is wrong with a version's files. Another tool's version has no digests to fail."""
    try:
        if is_ours(model, version):
            VersionFiles(model, version).verify()
    except Damaged as found:
        return str(found)
    return None
