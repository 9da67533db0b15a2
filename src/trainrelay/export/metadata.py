"""What an export carries for its consumer. docs/export.md describes metadata.json."""

import json
import re
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from datetime import date
from pathlib import Path, PurePath
from typing import Any

from trainrelay.download import file_sha256
from trainrelay.export.exporters import FILES
from trainrelay.export.paths import without_paths
from trainrelay.export.subject import Subject
from trainrelay.runs.exports import METADATA, REPORT, WEIGHTS

# The files of a registered version lie beside those of its ONNX export.
_RESERVED = {
    *(METADATA, REPORT, "report.md", WEIGHTS, *FILES.values(), f"{FILES['onnx']}.data"),
    *("MLmodel", "requirements.txt", "conda.yaml", "python_env.yaml"),
    *(f"metadata.{format}.json" for format in FILES),
}


def describe_data(subject: Subject) -> dict[str, Any]:
    """The classes and the preprocessing, as JSON data."""
    classes, preprocessing = (_as_json(subject.described(n)) for n in ("classes", "preprocessing"))
    return {"classes": classes, "preprocessing": without_paths(preprocessing)}


def add_files(subject: Subject, folder: Path) -> None:
    builder = subject.builder
    builder.values["collate"] = subject.data.samples.collate
    for index, entry in enumerate(subject.settings.files):
        key = ("export", "files", index)
        # Apart from the export, so that nothing can touch the file that has passed the gate.
        with tempfile.TemporaryDirectory() as scratch:
            added = Path(scratch)
            if not isinstance(entry, str):
                builder.build(*key, first=added)
            elif (source := Path(entry).expanduser()).is_dir():
                shutil.copytree(source, added / source.resolve().name)
            elif source.exists():
                shutil.copyfile(source, added / source.name)
            else:
                raise builder.error(key, f": there is no file {entry}")
            for name in digests(added):
                if name.partition("/")[0] in _RESERVED or (folder / name).exists():
                    raise builder.error(key, f": the name {name} is taken; put it in a folder")
            shutil.copytree(added, folder, dirs_exist_ok=True)


def write(folder: Path, facts: dict[str, Any]) -> None:
    content = _as_json({"metadata_version": 1, **facts, "files": digests(folder)})
    (folder / METADATA).write_text(json.dumps(content, indent=2) + "\n")


def digests(folder: Path) -> dict[str, str]:
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): file_sha256(path) for path in files}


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
    # A transform's text says what it does. An address in it would differ from run to run.
    text = str(value) if isinstance(value, PurePath | date) else repr(value)
    return without_paths(re.sub(r" at 0x[0-9a-f]+", "", text))
