"""What ships beside the model: metadata.json and `export.files`, both free of credentials."""

import copy
import json
import re
from collections.abc import Mapping, Sequence
from datetime import date
from pathlib import Path, PurePath
from typing import Any

from trainrelay import secrets
from trainrelay.artifact.schema import METADATA
from trainrelay.disk.checksum import file_sha256
from trainrelay.disk.scratch import scratch_folder
from trainrelay.export.errors import CannotShip
from trainrelay.export.local_paths import without_own_paths, without_paths
from trainrelay.export.reference_model import ReferenceModel
from trainrelay.leaks import find_leak
from trainrelay.recipe.code.builder import Builder
from trainrelay.recipe.credentials import mask_credentials
from trainrelay.recipe.reader import leaves
from trainrelay.runs import extra_files

_DESCRIPTIONS = ("classes", "preprocessing")


def describe_data(reference: ReferenceModel) -> dict[str, Any]:
    """The classes and the preprocessing, as they were given, and the recipe."""
    loaded, described = reference.builder.loaded, {}
    for name in _DESCRIPTIONS:
        if (written := getattr(reference.settings, name)) is None:
            described[name] = _as_json(reference.data.samples.attribute(name))
        else:
            described[name] = _as_json(reference.builder.resolve(written, ("export", name)))
    described["preprocessing"] = without_own_paths(described["preprocessing"], loaded.folders)
    known = _known_secrets(reference.builder)
    for name, value in described.items():
        if credential := _credential_in(value, known):
            raise CannotShip(
                f"{name} holds {credential}",
                f"Take it out of export.{name}, or of the validation set's attribute {name}",
            )
    recipe = without_paths(mask_credentials(loaded.written), elsewhere_too=True)
    for name in loaded.written.get("export", {}).keys() & _DESCRIPTIONS:
        recipe["export"][name] = without_own_paths(loaded.written["export"][name], loaded.folders)
    return described | {"recipe": recipe}


def _credential_in(value: Any, known: Mapping[str, str]) -> str | None:
    text = json.dumps(value)
    for secret, variable in known.items():
        if any(json.dumps(each)[1:-1] in text for each in secrets.spellings(secret)):
            return f"the credential in the variable {variable}"
    addresses = (each for _, each in leaves(value) if isinstance(each, str) and "://" in each)
    return "an address with a credential" if any(map(secrets.credentials_in, addresses)) else None


def refuse_leak(builder: Builder, folder: Path) -> None:
    """`folder` has the files that an exporter has just written."""
    if leak := find_leak(extra_files.list_folder(folder)[0], _known_secrets(builder)):
        raise CannotShip(leak, "Use it while the model is built, and do not keep it in the model")


def add_extra_files(
    reference: ReferenceModel, folder: Path, scanned: Mapping[str, str]
) -> tuple[dict[str, str], list[str]]:
    """Fill `folder` with what `export.files` names. Returns the digests, and notes for the report.

    `scanned` has the digests of files that are known to hold no credential. This comes before the
    export, so that a fault here costs none, and nothing can touch a file that has passed the gate.
    """
    builder = reference.builder
    files, left_out = extra_files.list_configured_files(builder, scanned)
    extra_files.copy_files(files, folder)
    for index, entry in enumerate(reference.settings.files):
        if isinstance(entry, str):
            continue
        writer = builder.with_values(collate=reference.data.samples.collate)
        if "$model" in str(entry.args):
            # What the target does to its model must not reach the one that is exported.
            writer = writer.with_values(model=copy.deepcopy(reference.model))
        with scratch_folder("files") as scratch:
            path = "export", "files", index
            written, hidden = extra_files.run_target(writer, path, scratch, files)
            extra_files.copy_files(written, folder)
        files, left_out = files | written, left_out + hidden
    found = digests(folder)
    if any(found.get(name, digest) != digest for name, digest in scanned.items()):
        extra_files.list_configured_files(builder)  # a file has changed since it was scanned
    note = f"export.files leaves out {', '.join(left_out[:10])}"
    return found, [f"{note}; a hidden file ships only if it is named itself"] if left_out else []


def _known_secrets(builder: Builder) -> dict[str, str]:
    written = builder.stage.written
    return secrets.distinctive_secrets(str([written["model"], written.get("export")]))


def write(folder: Path, facts: dict[str, Any], files: dict[str, str]) -> dict[str, str]:
    """Write metadata.json, with the digests in `files`. Returns those and its own."""
    content = _as_json({"metadata_version": 1, **facts, "files": _sorted(files)})
    (folder / METADATA).write_text(json.dumps(content, indent=2) + "\n")
    return _sorted(files | {METADATA: file_sha256(folder / METADATA)})


def digests(folder: Path) -> dict[str, str]:
    files = sorted(filter(Path.is_file, folder.rglob("*")))
    return {path.relative_to(folder).as_posix(): file_sha256(path) for path in files}


def _sorted(files: dict[str, str]) -> dict[str, str]:
    return {name: files[name] for name in sorted(files, key=PurePath)}


def _as_json(value: Any) -> Any:
    # A recipe may hold an infinity, and JSON may not.
    return json.loads(json.dumps(value, default=_plain), parse_constant=str)


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Sequence):
        return list(value)
    if isinstance(value, set | frozenset):
        return sorted(value, key=repr)
    # A transform's text says what it does. An address in it would differ from run to run.
    text = str(value) if isinstance(value, PurePath | date) else repr(value)
    return without_paths(re.sub(r" at 0x[0-9a-f]+", "", text))
