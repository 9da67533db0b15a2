"""What an export carries for its consumer. docs/export.md describes metadata.json."""

import json
import re
import shutil
from pathlib import Path
from typing import Any

from trainrelay.download import file_sha256
from trainrelay.export.subject import Subject
from trainrelay.runs.exports import METADATA, REPORT, WEIGHTS
from trainrelay.secrets import without_credentials

# The files of a registered version lie beside those of its ONNX export.
_RESERVED = {METADATA, REPORT, "report.md", "MLmodel", "requirements.txt", WEIGHTS}
_ABSOLUTE = re.compile(r"(?:^|(?<=:-)|(?<=file://))[/~][^}\n]*/([^/}\n]+)/?")


def describe_data(subject: Subject) -> dict[str, Any]:
    """The classes and the preprocessing, as JSON data."""
    preprocessing = without_paths(subject.described("preprocessing"))
    found = {"classes": subject.described("classes"), "preprocessing": preprocessing}
    return dict(json.loads(json.dumps(found, default=_plain), parse_constant=str))


def add_files(subject: Subject, folder: Path) -> None:
    builder = subject.builder
    for index, entry in enumerate(subject.settings.files):
        own = digests(folder)
        if not isinstance(entry, str):
            builder.build("export", "files", index, first=folder)
        elif (source := Path(entry).expanduser()).is_dir():
            shutil.copytree(source, folder / source.resolve().name, dirs_exist_ok=True)
        else:
            shutil.copyfile(source, folder / source.name)
        now = digests(folder)
        taken = [name for name in now if name in _RESERVED or own.get(name, now[name]) != now[name]]
        for name in [*taken, *(own.keys() - now.keys())]:
            problem = f" would replace the export's own {name}; put it in a folder"
            raise builder.error(("export", "files", index), problem)


def write(folder: Path, facts: dict[str, Any]) -> None:
    content = {"metadata_version": 1, **facts, "files": digests(folder)}
    text = json.dumps(content, indent=2, ensure_ascii=False)
    # A recipe may hold an infinity, and JSON may not.
    strict = json.dumps(json.loads(text, parse_constant=str), indent=2, ensure_ascii=False)
    (folder / METADATA).write_text(strict + "\n", encoding="utf-8")


def digests(folder: Path) -> dict[str, str]:
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): file_sha256(path) for path in files}


def without_paths(value: Any) -> Any:
    """`value` with each absolute path cut down to its last part, and no credentials."""
    if isinstance(value, dict):
        return {key: without_paths(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [without_paths(item) for item in value]
    if isinstance(value, str | Path):
        return without_credentials(_ABSOLUTE.sub(r".../\1", str(value)))
    return value


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    # A transform's text says what it does. An address in it would differ from run to run.
    return without_paths(re.sub(r" at 0x[0-9a-f]+", "", repr(value)))
