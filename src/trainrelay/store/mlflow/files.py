"""The files at one of MLflow's artifact addresses."""

import posixpath
import re
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from mlflow.store.artifact.artifact_repo import ArtifactRepository
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository
from mlflow.utils.file_utils import local_file_uri_to_path

from trainrelay.disk import cache, dirs
from trainrelay.disk.scratch import scratch_folder
from trainrelay.errors import Outage, UsageError
from trainrelay.secrets import without_credentials
from trainrelay.store.base import Content, DeleteRefused, Files, key_of
from trainrelay.store.local_files import LocalFiles
from trainrelay.store.mlflow.client import Connection
from trainrelay.store.relocation.path_map import in_home


def files_at(connection: Connection, uri: str) -> Files:
    # MLflow's own local repository neither syncs nor notices a missing mount.
    if urlsplit(uri).scheme in ("", "file"):
        path = Path(local_file_uri_to_path(uri))
        return LocalFiles(in_home(path, connection.home) if connection.home else path)
    return RemoteFiles(connection, uri)


@dataclass(frozen=True)
class RemoteFiles:
    connection: Connection
    uri: str

    def put(self, path: str, content: Content) -> None:
        # MLflow puts the path in a URL as it is, and would store a#b as a.
        if re.search("[#?%]", path):
            raise UsageError(f"cannot store {path} in MLflow; rename it without #, ? and %")
        folder, name = posixpath.split(path)
        with self.connection.to(f"upload {path}"), scratch_folder("upload") as scratch:
            file = scratch / name
            if isinstance(content, Path):
                file.symlink_to(content.resolve())
            else:
                with file.open("wb") as out:
                    out.writelines(content if isinstance(content, list) else [content])
            self._repository.log_artifact(str(file), folder or None)

    def get(self, path: str) -> bytes | None:
        try:
            with self.connection.to(f"download {path}"), scratch_folder("download") as scratch:
                return self._download(path, scratch).read_bytes()
        except Outage:
            # A 503 and a missing file raise alike, and a folder that is not mounted lists as empty.
            if self._entries("") and path not in self._entries(posixpath.dirname(path)):
                return None
            raise

    def local(self, path: str) -> Path:
        with self.connection.to(f"download {path} to {dirs.cache()}"):
            return self._fill_cache(path, lambda scratch: self._download(path, scratch))

    def keep_copy(self, path: str, file: Path) -> None:
        with suppress(OSError):  # the cache cannot be used
            self._fill_cache(path, lambda scratch: shutil.copyfile(file, scratch / file.name))

    def cached(self, path: str) -> Path | None:
        return cache.find(*self._cache_entry(path), path)

    def address(self, path: str) -> str:
        return without_credentials(f"{self.uri}/{path}")

    def list(self, folder: str) -> list[str]:
        return sorted(self.sizes(folder))

    def sizes(self, folder: str) -> dict[str, int]:
        found: dict[str, int] = {}
        for path, size in self._entries(folder).items():
            found |= self.sizes(path) if size is None else {path: size}
        return found

    def delete(self, path: str) -> None:
        assert path, "MLflow takes an empty path for everything"
        try:
            with self.connection.to(f"delete {path}"):
                self._repository.delete_artifacts(path)
        except Outage as error:
            # Each store refuses in its own way, and a server in front of one answers 500.
            if path in self._entries(posixpath.dirname(path)):
                raise DeleteRefused(str(error)) from error

    def _cache_entry(self, path: str) -> tuple[cache.Kind, str]:
        # An export that becomes a version has its files in the version's folder.
        kind: cache.Kind = "exports" if path.startswith(("exports/", "versions/")) else "artifacts"
        return kind, key_of(self.connection.uri + self.uri)

    def _fill_cache(self, path: str, write_into: Callable[[Path], Path]) -> Path:
        return cache.fill(*self._cache_entry(path), path, write_into)

    def _download(self, path: str, folder: Path) -> Path:
        return Path(self._repository.download_artifacts(path, str(folder)))

    def _entries(self, folder: str) -> dict[str, int | None]:
        """What is directly in `folder`, with its size in bytes, or None for a folder."""
        with self.connection.to(f"list {folder or 'the artifacts'}"):
            listing = self._repository.list_artifacts(folder or None)
            return {each.path: None if each.is_dir else each.file_size or 0 for each in listing}

    @property
    def _repository(self) -> ArtifactRepository:
        return get_artifact_repository(self.uri, tracking_uri=self.connection.uri)
