"""Copies an export to `export.output`. A folder there holds one checkpoint of one run."""

import fcntl
import json
import os
from collections.abc import Container, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from trainrelay.artifact.model_artifact import ModelArtifact
from trainrelay.artifact.schema import METADATA
from trainrelay.disk.checksum import file_sha256
from trainrelay.disk.scratch import scratch_folder
from trainrelay.errors import UsageError
from trainrelay.recipe.export_formats import FORMATS
from trainrelay.store.local_files import write_durably


def copy_out(
    export: ModelArtifact, run_id: str, root: Path, name: str, keep: Container[str]
) -> Path:
    """Returns where it went: to `name`, or beside it if that folder holds another's files.

    An earlier export in the folder stays only if the digest of its metadata is in `keep`.
    """
    export.verify()
    folder = root / name
    beside = root / run_id if folder == root else folder.with_name(f"{folder.name}-{run_id}")
    for target in (folder, beside):
        try:
            with _locked(target):
                if _try_copy(export, run_id, target, keep):
                    return target
        except OSError as error:
            raise UsageError(f"export.output: cannot write to {target}: {error.strerror}") from None
    raise UsageError(f"export.output: {target} holds files that are not this run's; move them")


def _try_copy(export: ModelArtifact, run_id: str, folder: Path, keep: Container[str]) -> bool:
    format, earlier = export.report["format"], _exports_in(folder)
    if any(each["run_id"] != run_id for each in earlier.values()):
        return False
    kept = {name: each for name, each in earlier.items() if file_sha256(folder / name) in keep}
    ours, obsolete = _names(earlier), _names(earlier) - _names(kept)
    # Formats may share a folder, and the first one's metadata then keeps the plain name.
    taken = (folder / METADATA).exists() and METADATA not in obsolete
    metadata = FORMATS[format].metadata_file if taken else METADATA
    new = {metadata if name == METADATA else name: name for name in export.digests}
    present = {name: file_sha256(folder / name) for name in new if (folder / name).is_file()}
    changed = [name for name in new if present.get(name) != export.digests[new[name]]]
    if any((folder / name).exists() for name in set(changed) - ours):
        return False
    with scratch_folder("output", folder) as staged:
        for name in changed:
            write_durably(staged / name, export.file(new[name]))
        # The old files all go before a new one comes. Metadata goes last and comes first, so that
        # after a kill the folder still says whose its files are.
        going = (obsolete - new.keys()) | (ours & set(changed))
        for name in sorted(going, key=lambda name: name in earlier):
            (folder / name).unlink(missing_ok=True)
            with suppress(OSError):  # it holds other files
                for inner in Path(name).parents[:-1]:
                    (folder / inner).rmdir()
        for name in sorted(changed, key=lambda name: name != metadata):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (staged / name).replace(folder / name)
    return True


def _exports_in(folder: Path) -> dict[str, dict[str, Any]]:
    """The metadata of each export in `folder`, by its file's name."""
    found = {}
    for file in folder.glob("metadata*.json"):
        with suppress(ValueError, KeyError, TypeError):  # the file is the user's own
            content = json.loads(file.read_bytes())
            keys = "metadata_version", "run_id", "format", "files"
            found[file.name] = {key: content[key] for key in keys}
    return found


def _names(exports: Mapping[str, Mapping[str, Any]]) -> set[str]:
    names = {*exports, *(name for each in exports.values() for name in each["files"])}
    return {name for name in names if not {"/", ".."} & set(Path(name).parts)}


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Two runs that finish at once must not both find the folder empty."""
    folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):  # some network file systems cannot lock a folder
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)
