"""Importing this module makes the Hub's client obey `hub.pins`, whenever those are set.

The user's code, transformers and timm all ask the Hub through three calls of its client. Those are
wrapped once the client is imported, which a run that has no use for it need never do.
"""

import re
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial, wraps
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from trainrelay.runs.pinned import hub

_COMMIT = re.compile(r"[0-9a-f]{40}")
_SNAPSHOT = re.compile(r"/snapshots/([0-9a-f]{40})(/|$)")


def _branch(repository: str, revision: str | None, options: Mapping[str, Any]) -> str | None:
    """What to pin. A commit needs no pin, and the rows of a data set are meant to be today's."""
    is_model = options.get("repo_type") in (None, "model")
    if is_model and not _COMMIT.fullmatch(revision or ""):
        return f"{repository}@{revision or 'main'}"
    return None


def _wrap_resolve(module: Any) -> None:
    """transformers turns a branch into a commit once for each `from_pretrained`."""
    if not (resolve := getattr(module.HfApi, "resolve_revision", None)):
        return

    @wraps(resolve)
    def pinned(api: Any, repo_id: str, *, revision: Any = None, **options: Any) -> Any:
        asked = getattr(revision, "initial", revision)
        if not (pins := hub.pins) or not (branch := _branch(repo_id, asked, options)):
            return resolve(api, repo_id, revision=revision, **options)
        commit = pins.get(branch) or pins.setdefault(
            branch, resolve(api, repo_id, revision=revision, **options).resolved
        )
        return module.ResolvedRevision(commit, asked, repo_id)

    module.HfApi.resolve_revision = pinned


def _wrap_download(name: str, module: Any) -> None:
    download = getattr(module, name)

    @wraps(download)
    def pinned(repo_id: str, *args: Any, revision: Any = None, **options: Any) -> Any:
        branch = _branch(repo_id, getattr(revision, "resolved", revision), options)
        if not (pins := hub.pins) or not branch:
            return download(repo_id, *args, revision=revision, **options)
        path = download(repo_id, *args, revision=pins.get(branch) or revision, **options)
        if snapshot := _SNAPSHOT.search(str(path)):
            pins.setdefault(branch, snapshot[1])
        return path

    # Modules such as transformers may already have imported the function by name.
    for each in list(sys.modules.values()):
        if isinstance(each, ModuleType) and vars(each).get(name) is download:
            setattr(each, name, pinned)


_WRAPPERS: dict[str, Callable[[Any], None]] = {
    "huggingface_hub.hf_api": _wrap_resolve,
    "huggingface_hub.file_download": partial(_wrap_download, "hf_hub_download"),
    "huggingface_hub._snapshot_download": partial(_wrap_download, "snapshot_download"),
}


class _WrapOnImport:
    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: Any = None
    ) -> ModuleSpec | None:
        if fullname not in _WRAPPERS or not (spec := PathFinder.find_spec(fullname, path)):
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_and_wrap(module: ModuleType) -> None:
            execute(module)
            _WRAPPERS[fullname](module)

        loader.exec_module = execute_and_wrap
        return spec


sys.meta_path.insert(0, _WrapOnImport())
for _name in _WRAPPERS.keys() & sys.modules.keys():
    _WRAPPERS[_name](sys.modules[_name])
