"""The copies of the user's Python files that a run keeps, and that its processes import.

The first copy is in the folder `code`, and later ones in `code-2`, `code-3` and so on. None is ever
changed, except that a file joins a copy when a process first imports it.
"""

import hashlib
import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from trainrelay.checkpoint.protocol.history import read_by_digest
from trainrelay.errors import Damaged
from trainrelay.recipe.code import importer
from trainrelay.recipe.code.code_files import locate, spellings
from trainrelay.recipe.load import LoadedRecipe
from trainrelay.store.base import FOLDERS_TAG, Run

_FIRST_FOLDER = "code"
_MANIFEST = "code-manifests/{}.json"
_CURRENT, _COPY_KEY, _ATTEMPT_KEY = "code.current.", "code.copy.{:04d}", "code.attempt.{:04d}"


class CodeCopy(NamedTuple):
    number: int
    digest: str
    """The SHA-256 of its manifest, which lists the files that the copy began with."""

    @property
    def folder(self) -> str:
        return _FIRST_FOLDER if self.number == 1 else f"{_FIRST_FOLDER}-{self.number}"


class StoredCode:
    """A copy, compared with the files of this machine."""

    def __init__(self, run: Run, copy: CodeCopy, folders: Sequence[Path]) -> None:
        self._files, self._folder = run.files, copy.folder
        listed = _read_manifest(run, copy)
        joined = _read_folder(run, copy.folder, but=listed)
        self._digests = listed | {name: _sha256(content) for name, content in joined.items()}
        files = {name: locate(name, folders) for name in self._digests}
        self._local = {name: file.read_bytes() for name, file in files.items() if file.is_file()}
        self.edited = {name: file for name, file in files.items() if self._is_edited(name, folders)}

    def as_stored(self) -> dict[str, bytes]:
        same = {name: content for name, content in self._local.items() if name not in self.edited}
        return {name: same[name] if name in same else self._read(name) for name in self._digests}

    def with_edits(self) -> dict[str, bytes]:
        """This machine's files, and the stored ones that it lacks."""
        lacking = self._digests.keys() - self._local.keys() - self.edited.keys()
        return self._local | {name: self._read(name) for name in lacking}

    def _is_edited(self, name: str, folders: Sequence[Path]) -> bool:
        if name in self._local:
            return _sha256(self._local[name]) != self._digests[name]
        # A module may have become a package, or a package a module.
        module = name.removesuffix(".py").removesuffix("/__init__").split("/")
        others = set(spellings(module)) - self._digests.keys()
        return any(locate(other, folders).is_file() for other in others)

    def _read(self, name: str) -> bytes:
        try:
            return read_by_digest(self._files, f"{self._folder}/{name}", self._digests[name])
        except Damaged as damage:
            raise Damaged(
                f"the run's stored code is damaged: {damage}. Restore it from a backup, or put "
                f"{name} in the recipe's folder and resume with --new-code"
            ) from None


def digest_of(snapshot: Mapping[str, bytes]) -> str:
    return _sha256(_manifest(snapshot))


def record_attempt_digest(run: Run, attempt: int, digest: str) -> None:
    run.record(_ATTEMPT_KEY.format(attempt), digest)


def attempt_digest(run: Run, attempt: int) -> str | None:
    """The digest of the code that an attempt ran."""
    records = run.info().records
    return records.get(_ATTEMPT_KEY.format(attempt)) or records.get(_COPY_KEY.format(1))


def current_copy(run: Run) -> CodeCopy | None:
    """The copy that the run goes on with, or None if it has stored no code yet."""
    if history := _history(run):
        return history[-1]
    if FOLDERS_TAG not in run.info().tags:
        return None
    # An earlier release began this run, and stored its one copy without a manifest.
    make_current(run, copy := store(run, _read_folder(run, _FIRST_FOLDER, but={})))
    return copy


def make_current(run: Run, copy: CodeCopy) -> None:
    while (history := _history(run))[-1:] != [copy]:
        run.record(f"{_CURRENT}{len(history) + 1:04d}", json.dumps(copy._asdict()))


def store(run: Run, snapshot: Mapping[str, bytes], copy: CodeCopy | None = None) -> CodeCopy:
    """Store what `copy` lacks of `snapshot`. Without a copy, begin one beside the others."""
    if copy is None:
        digest = digest_of(snapshot)
        run.files.put(_MANIFEST.format(digest), _manifest(snapshot))
        copy = _claim_copy(run, snapshot, digest)
    present = _names(run, copy.folder)
    for name, content in snapshot.items():
        if name not in present or run.files.get(f"{copy.folder}/{name}") != content:
            run.files.put(f"{copy.folder}/{name}", content)
    return copy


def install_importer(run: Run, copy: CodeCopy | None, loaded: LoadedRecipe) -> None:
    """Make this child process import the user's files as the run has them."""
    snapshot = loaded.snapshot or {}
    if copy is None:
        importer.install(dict(snapshot), loaded.folders)
        return

    def keep(name: str, content: bytes) -> bytes:
        if (stored := run.files.get(f"{copy.folder}/{name}")) is not None:
            return stored
        run.files.put(f"{copy.folder}/{name}", content)
        return content

    importer.install(snapshot | _read_folder(run, copy.folder, snapshot), loaded.folders, keep)


def verify(run: Run) -> Iterator[str]:
    """The damage to the copies that the run has used."""
    for copy in dict.fromkeys(_history(run)):
        try:
            for name, sha256 in _read_manifest(run, copy).items():
                read_by_digest(run.files, f"{copy.folder}/{name}", sha256)
        except Damaged as damage:
            yield str(damage)


def _claim_copy(run: Run, snapshot: Mapping[str, bytes], digest: str) -> CodeCopy:
    """The first number that is free, or that holds these very files and no others."""
    copies = (CodeCopy(number, digest) for number in itertools.count(1))
    return next(
        copy
        for copy in copies
        if run.record(_COPY_KEY.format(copy.number), digest) == digest
        and snapshot.keys() >= _names(run, copy.folder)
    )


def _history(run: Run) -> list[CodeCopy]:
    records = run.info().records
    keys = sorted(key for key in records if key.startswith(_CURRENT))
    return [CodeCopy(**json.loads(records[key])) for key in keys]


def _names(run: Run, folder: str) -> set[str]:
    names = {path.removeprefix(f"{folder}/") for path in run.files.list(folder)}
    return {name for name in names if not Path(name).name.startswith(".")}  # a write under way


def _read_folder(run: Run, folder: str, but: Mapping[str, object]) -> dict[str, bytes]:
    found = {name: run.files.get(f"{folder}/{name}") for name in _names(run, folder) - set(but)}
    return {name: content for name, content in found.items() if content is not None}


def _manifest(snapshot: Mapping[str, bytes]) -> bytes:
    digests = {name: _sha256(content) for name, content in snapshot.items()}
    return json.dumps(digests, indent=1, sort_keys=True).encode()


def _read_manifest(run: Run, copy: CodeCopy) -> dict[str, str]:
    return dict(json.loads(read_by_digest(run.files, _MANIFEST.format(copy.digest), copy.digest)))


def _sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
