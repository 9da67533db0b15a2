"""A run's files in a folder of this machine."""

import errno
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from trainrelay.errors import Outage
from trainrelay.store.base import Content, DeleteRefused


@dataclass(frozen=True)
class LocalFiles:
    root: Path
    """Made with the run and never again, so that a missing mount is not taken for an empty run."""

    def put(self, path: str, content: Content) -> None:
        with self._at(path, "write") as file:
            write_durably(file, content)

    def get(self, path: str) -> bytes | None:
        with self._at(path, "read") as file, suppress(FileNotFoundError):
            return file.read_bytes()
        return None

    def local(self, path: str) -> Path:
        return self.root / path

    cached = local

    def keep_copy(self, path: str, file: Path) -> None:
        """The stored file is on this machine already."""

    def address(self, path: str) -> str:
        return self.local(path).absolute().as_uri()

    def list(self, folder: str) -> list[str]:
        def fail(error: OSError) -> None:
            if not isinstance(error, FileNotFoundError):
                raise error

        with self._at(folder, "list") as top:
            return sorted(
                Path(parent, name).relative_to(self.root).as_posix()
                for parent, _, names in os.walk(top, onerror=fail)
                for name in names
            )

    def sizes(self, folder: str) -> dict[str, int]:
        found = {}
        with self._at(folder, "list"):
            for path in self.list(folder):
                with suppress(FileNotFoundError):  # it was deleted just now
                    found[path] = self.local(path).stat().st_size
        return found

    def delete(self, path: str) -> None:
        with self._at(path, "delete") as file:
            try:
                file.unlink(missing_ok=True)
            except OSError as error:
                if error.errno in (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTSUP):
                    raise DeleteRefused(f"cannot delete {file}: {error.strerror}") from error
                raise
            if file.parent != self.root:
                with suppress(OSError):  # it holds other files
                    file.parent.rmdir()

    @contextmanager
    def _at(self, path: str, verb: str) -> Iterator[Path]:
        try:
            check_mounted(self.root)
            yield self.root / path
            check_mounted(self.root)  # or a mount that has just gone would pass for an absent file
        except OSError as error:
            raise Outage(f"cannot {verb} {self.root / path}: {error.strerror}") from error


def check_mounted(folder: Path) -> None:
    if not folder.is_dir():
        raise Outage(f"the run's artifact folder {folder} is missing; is it mounted?")


def write_durably(file: Path, content: Content, *, replace: bool = True) -> None:
    """Put `content` at `file` in one step. Without `replace`, a file that is there stays."""
    _make_folder(file.parent)
    partial = file.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as out:
            if isinstance(content, Path):
                with content.open("rb") as original:
                    shutil.copyfileobj(original, out)
            else:
                out.writelines(content if isinstance(content, list) else [content])
            out.flush()
            os.fsync(out.fileno())
        if replace:
            partial.replace(file)
        else:
            file.hardlink_to(partial)
    except FileExistsError:
        pass
    finally:
        partial.unlink(missing_ok=True)
    with suppress(FileNotFoundError):  # a later attempt has deleted the file, and its folder
        _sync(file.parent)


def _make_folder(folder: Path) -> None:
    if not folder.is_dir():
        _make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        _sync(folder.parent)


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
