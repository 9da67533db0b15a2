"""The folder of an export or of a version. Each file is checked before it is handed out."""

import json
import posixpath
from collections.abc import Container
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Self

from trainrelay.artifact import schema
from trainrelay.artifact.processor_runtime import PROCESSOR_FOLDER, PROCESSOR_SPEC, Processor
from trainrelay.artifact.schema import LOADER_FOLDER, METADATA, REPORT, RESERVED
from trainrelay.disk.checksum import file_sha256
from trainrelay.errors import Damaged, NewerFormat
from trainrelay.store.base import Files


@dataclass
class ModelArtifact:
    files: Files
    folder: str
    """Its place among `files`. It is empty if they hold nothing else, as a version's do."""
    report: schema.GateReport
    use_cache: bool = False
    """Take a cached copy that has the right digest. That says nothing of what the store holds."""
    _verified: dict[str, Path] = field(default_factory=dict, init=False, repr=False)

    @classmethod
    def find(cls, files: Files, folder: str = "") -> Self | None:
        """The artifact in `folder`, or None if no report there can be read."""
        try:
            report = json.loads(files.get(posixpath.join(folder, REPORT)) or "")
            return cls(files, folder, report) if isinstance(report["files"], dict) else None
        except (ValueError, KeyError, TypeError):
            return None

    @classmethod
    def open(cls, files: Files, folder: str) -> Self:
        if (artifact := cls.find(files, folder)) is None:
            raise Damaged(f"{posixpath.join(folder, REPORT)} is missing, or cannot be read")
        return artifact

    @property
    def passed(self) -> bool:
        # While an export is being replaced, its report holds nothing but an empty list of files.
        return self.report.get("passed", False)

    @property
    def digests(self) -> dict[str, str]:
        return self.report["files"]

    @property
    def extra_digests(self) -> dict[str, str]:
        """The digests of the files that `export.files` and the processor added."""
        own = {name for name in self.digests if name.startswith(f"{LOADER_FOLDER}/")} | RESERVED
        return {name: digest for name, digest in self.digests.items() if name not in own}

    @cached_property
    def metadata(self) -> schema.ModelMetadata:
        metadata: schema.ModelMetadata = json.loads(self.file(METADATA).read_bytes())
        if metadata["metadata_version"] > 1:
            raise NewerFormat("a newer trainrelay made it")
        return metadata

    @property
    def signature(self) -> schema.TensorSignature:
        return self.metadata["signature"]

    def path_of(self, name: str) -> str:
        return posixpath.join(self.report.get("stored_in", self.folder), name)

    def file(self, name: str) -> Path:
        """A local path to the very bytes that passed the gate. Raises `Damaged` otherwise."""
        if name not in self._verified:
            if (path := self.path_of(name)) not in self._stored_paths:
                raise self._damaged(name, "is missing")
            local = self.files.cached(path) if self.use_cache else None
            if not (local and self._is_intact(name, local)):
                local = self.files.local(path)
                if not self._is_intact(name, local):
                    raise self._damaged(name, "is not the file that was validated")
            self._verified[name] = local
        return self._verified[name]

    def verify(self, leaving_out: Container[str] = ()) -> dict[str, Path]:
        """Check every file, and return their local paths by name."""
        return {name: self.file(name) for name in self.digests if name not in leaving_out}

    def onnx_files(self) -> list[Path]:
        """The ONNX file, followed by its external data if it has any."""
        name = self.metadata["file"]
        data = [f"{name}.data"] if f"{name}.data" in self.digests else []
        return [self.file(each) for each in (name, *data)]

    @property
    def has_processor(self) -> bool:
        return "processor" in self.metadata

    def load_processor(self) -> Processor:
        """This runs the code that the artifact holds."""
        names = [name for name in self.digests if name.startswith(f"{PROCESSOR_FOLDER}/")]
        files = {name: self.file(name) for name in names}
        return Processor.load(files[f"{PROCESSOR_FOLDER}/{PROCESSOR_SPEC}"].parent)

    @cached_property
    def _stored_paths(self) -> set[str]:
        return set(self.files.list(self.report.get("stored_in", self.folder)))

    def _is_intact(self, name: str, file: Path) -> bool:
        return file_sha256(file) == self.digests.get(name)

    def _damaged(self, name: str, problem: str) -> Damaged:
        if not self.folder:  # the caller puts the version's name in front
            return Damaged(f"its {name} {problem}")
        return Damaged(f"{self.path_of(name)} is missing, or is not the file that was validated")
