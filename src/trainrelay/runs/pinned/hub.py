"""Keeps each model of the Hugging Face Hub at the commit that the run first saw.

The user's code, transformers and timm all ask the Hub through three calls of its client. Those are
wrapped once the client is imported, which a run that has no use for it need never do.
"""

import json
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from trainrelay.disk.checksum import file_sha256
from trainrelay.errors import DataError
from trainrelay.store.base import Files, key_of

_COMMIT = re.compile(r"[0-9a-f]{40}")
_SNAPSHOT = re.compile(r"/snapshots/([0-9a-f]{40})(/|$)")


class _Pins:
    """Files and not records, since a loader's worker must not use the database that it inherits."""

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


_pins: _Pins | None = None


def pin_in(files: Files) -> None:
    """For the rest of this process's life, keep to the commits that these files of a run note."""
    global _pins
    _pins = _Pins(files)
    sys.meta_path.insert(0, _AfterImport())
    for name in _WRAPPERS.keys() & sys.modules.keys():
        _WRAPPERS[name](sys.modules[name], _pins)


def check_folder(folder: Path, patterns: Sequence[str]) -> None:
    """A model's folder has no earlier commit to go back to, so a change in it is refused."""
    if _pins is None:
        return
    files = [file for pattern in patterns for file in folder.glob(pattern) if file.is_file()]
    now = {file.name: file_sha256(file) for file in files}
    before = _pins.setdefault(json.dumps([str(folder), *patterns]), now) if now else now
    if changed := [name for name in before | now if before.get(name) != now.get(name)]:
        raise DataError(
            f"{folder / changed[0]} has changed since this run began; put it back, "
            "or start a new run"
        )


def _path(name: str) -> str:
    return f"hub/{key_of(name)}.json"


def _branch(repository: str, revision: str | None, options: Mapping[str, Any]) -> str | None:
    """What to pin. A commit needs no pin, and the rows of a data set are meant to be today's."""
    is_model = options.get("repo_type") in (None, "model")
    if is_model and not _COMMIT.fullmatch(revision or ""):
        return f"{repository}@{revision or 'main'}"
    return None


def _wrap_resolve(module: Any, pins: _Pins) -> None:
    """transformers turns a branch into a commit once for each `from_pretrained`."""
    if not (resolve := getattr(module.HfApi, "resolve_revision", None)):
        return

    @wraps(resolve)
    def pinned(api: Any, repo_id: str, *, revision: Any = None, **options: Any) -> Any:
        asked = getattr(revision, "initial", revision)
        if not (branch := _branch(repo_id, asked, options)):
            return resolve(api, repo_id, revision=revision, **options)
        commit = pins.get(branch) or pins.setdefault(
            branch, resolve(api, repo_id, revision=revision, **options).resolved
        )
        return module.ResolvedRevision(commit, asked, repo_id)

    module.HfApi.resolve_revision = pinned


def _wrap_download(name: str) -> Callable[[Any, _Pins], None]:
    def wrap(module: Any, pins: _Pins) -> None:
        download = getattr(module, name)

        @wraps(download)
        def pinned(repo_id: str, *args: Any, revision: Any = None, **options: Any) -> Any:
            branch = _branch(repo_id, getattr(revision, "resolved", revision), options)
            commit = pins.get(branch) if branch else None
            path = download(repo_id, *args, revision=commit or revision, **options)
            if branch and (snapshot := _SNAPSHOT.search(str(path))):
                pins.setdefault(branch, snapshot[1])
            return path

        # Also where it has been imported already, as transformers is in the nursery.
        for each in list(sys.modules.values()):
            if isinstance(each, ModuleType) and vars(each).get(name) is download:
                setattr(each, name, pinned)

    return wrap


_WRAPPERS: dict[str, Callable[[Any, _Pins], None]] = {
    "huggingface_hub.hf_api": _wrap_resolve,
    "huggingface_hub.file_download": _wrap_download("hf_hub_download"),
    "huggingface_hub._snapshot_download": _wrap_download("snapshot_download"),
}


class _AfterImport:
    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: Any = None
    ) -> ModuleSpec | None:
        if fullname not in _WRAPPERS or not (spec := PathFinder.find_spec(fullname, path)):
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_and_wrap(module: ModuleType) -> None:
            execute(module)
            assert _pins is not None
            _WRAPPERS[fullname](module, _pins)

        loader.exec_module = execute_and_wrap
        return spec
