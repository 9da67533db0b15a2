"""Environments that hold only some of the packages of this one."""

import sysconfig
import venv
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ONNX_RUNTIME = (
    "onnxruntime-gpu" if [*metadata.distributions(name="onnxruntime-gpu")] else "onnxruntime"
)


def _with_dependencies(names, without):
    found, seen, wanted = {}, set(), [(name, "") for name in names]
    while wanted:
        name, extra = wanted.pop()
        if (name, extra) in seen or name in without:
            continue
        seen.add((name, extra))
        found[name] = metadata.distribution(name)
        for needed in map(Requirement, found[name].requires or ()):
            if not needed.marker or needed.marker.evaluate({"extra": extra}):
                wanted += [(canonicalize_name(needed.name), each) for each in ("", *needed.extras)]
    return found.values()


def linked_environment(folder, names, without=()):
    """A venv of links to the installed packages `names` and what they require. Returns its bin."""
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    for distribution in _with_dependencies(names, without):
        for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            with suppress(FileExistsError):
                (packages / top).symlink_to(distribution.locate_file(top))
        for script in distribution.entry_points.select(group="console_scripts"):
            file = folder / "bin" / script.name
            call = f"import {script.module} as module; raise SystemExit(module.{script.attr}())"
            file.write_text(f"#!{folder}/bin/python\n{call}\n")
            file.chmod(0o755)
    return folder / "bin"
