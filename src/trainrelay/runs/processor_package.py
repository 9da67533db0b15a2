"""Writes a recipe's processor as the folder that ships. Nothing here imports torch."""

import ast
import atexit
import importlib
import json
import sys
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from importlib import metadata
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from trainrelay import secrets
from trainrelay.artifact.processor_runtime import PROCESSOR_SPEC, Processor
from trainrelay.disk.checksum import file_sha256
from trainrelay.disk.scratch import scratch_folder
from trainrelay.leaks import find_leak
from trainrelay.recipe.code.builder import Builder
from trainrelay.recipe.code.code_files import imports_in, name_of
from trainrelay.recipe.environment import variables_in
from trainrelay.recipe.reader import leaves
from trainrelay.recipe.sections.processor import ProcessorConfig, takes_processor
from trainrelay.runs import extra_files

FORBIDDEN_IMPORTS = ("torch", "trainrelay")

_FROM_SECRET = " comes from the secret in ${{{}}}, and would ship with the model"
_FILES = ("processor", "files")
# A version's own requirements bring these.
_ALWAYS_THERE = {"mlflow", "numpy", "onnxruntime"}


def check_processor(builder: Builder) -> None:
    """These checks need no data, so they fail before a run exists."""
    # A target in `files` may need a token, and only what it writes ships.
    shipped = builder.stage.written["processor"] | {"files": None}
    for path, written in leaves(shipped, ("processor",)):
        for name, value in variables_in(str(written)).items():
            names = (name, str(path[-1]))
            if secrets.credentials_in(value) or any(secrets.is_secret(n, value) for n in names):
                raise builder.error(path, _FROM_SECRET.format(name))
    name, source = _source(builder)
    for statement in ast.parse(source).body:
        if isinstance(statement, ast.Import | ast.ImportFrom):
            _check_import(builder, name, statement)
    extra_files.list_configured_files(builder, key=_FILES, taken=(name, PROCESSOR_SPEC))


def write_processor(builder: Builder, folder: Path) -> dict[str, Any]:
    """Fill `folder`, and return its processor.json. `builder` knows `$dataset` and `$collate`."""
    settings, args = _settings(builder), _arguments(builder)
    name, source = _source(builder)
    folder.mkdir()
    (folder / name).write_bytes(source)
    others = _write_files(builder, folder, taken=[name, PROCESSOR_SPEC])
    spec = {
        "source": name,
        "target": settings.target.partition(":")[2],
        "args": args,
        "requirements": _requirements(settings.requirements, source),
        "files": {each: file_sha256(folder / each) for each in sorted([name, *others])},
    }
    (folder / PROCESSOR_SPEC).write_text(json.dumps(spec, indent=1) + "\n")
    known = secrets.distinctive_secrets(str(builder.stage.written["processor"]))
    leak = find_leak({name: folder / name, PROCESSOR_SPEC: folder / PROCESSOR_SPEC}, known)
    addresses = (each for _, each in leaves(args) if isinstance(each, str) and "://" in each)
    if leak or any(map(secrets.credentials_in, addresses)):
        problem = leak or "its args hold an address with a credential"
        raise builder.error(("processor",), f": {problem}, and would ship with the model")
    return spec


def with_processor(builder: Builder, key: str) -> Builder:
    """A builder that knows `$processor`, if `data.KEY` takes it."""
    if not takes_processor(getattr(builder.recipe.data, key)):
        return builder
    settings = _settings(builder)
    if not settings.files:
        # It comes from the user's own module, so that tracebacks and pickles name that.
        target = builder.import_object(settings.target, ("processor", "target"))
        return builder.with_values(processor=target(**_arguments(builder)))
    # Its files lie beside its source only once it is packaged.
    atexit.register((until_exit := ExitStack()).close)
    folder = until_exit.enter_context(scratch_folder("processor")) / "processor"
    write_processor(builder, folder)
    return builder.with_values(processor=Processor.load(folder).instance)


def _settings(builder: Builder) -> ProcessorConfig:
    assert builder.recipe.processor is not None
    return builder.recipe.processor


def _source(builder: Builder) -> tuple[str, bytes]:
    """The name of the target's file, and its content as the run has it."""
    target, where = _settings(builder).target, ("processor", "target")
    builder.import_object(target, where)
    file = Path(importlib.import_module(target.partition(":")[0]).__file__ or "")
    if file.suffix != ".py":
        raise builder.error(where, " should be in a Python file, which ships with the model")
    stored = (builder.loaded.snapshot or {}).get(name_of(file, builder.loaded.folders) or "")
    return file.name, file.read_bytes() if stored is None else stored


def _check_import(builder: Builder, file: str, statement: ast.Import | ast.ImportFrom) -> None:
    """The gate finds every other such import, by running the code."""
    for module in imports_in(ast.unparse(statement).encode(), ()):
        if module[0] in FORBIDDEN_IMPORTS:
            raise builder.error(
                ("processor", "target"),
                f": {file}:{statement.lineno} imports {module[0]}, which is not there where the "
                "model is served. Give the processor a file of its own, written with NumPy",
            )


def _arguments(builder: Builder) -> dict[str, Any]:
    """As the packaged processor will read them back."""
    found = {}
    for name, written in _settings(builder).args.items():
        value = builder.resolve(written, where := ("processor", "args", name))
        try:
            found[name] = json.loads(json.dumps(value, default=_plain))
        except (TypeError, ValueError) as error:
            advice = "To ship a file, name it in processor.files"
            raise builder.error(where, f" should be JSON: {error}. {advice}") from None
        for variable, secret in secrets.secret_variables().items():
            if value == secret:
                raise builder.error(where, _FROM_SECRET.format(variable))
    return found


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"it holds a {type(value).__name__}")


def _write_files(builder: Builder, folder: Path, taken: list[str]) -> list[str]:
    """Returns their names."""
    files = extra_files.list_configured_files(builder, key=_FILES, taken=taken)[0]
    extra_files.copy_files(files, folder)
    for index, entry in enumerate(_settings(builder).files):
        if not isinstance(entry, str):
            with scratch_folder("files") as scratch:
                path = *_FILES, index
                written = extra_files.run_target(builder, path, scratch, [*taken, *files])[0]
                extra_files.copy_files(written, folder)
            files |= written
    return list(files)


def _requirements(declared: list[str], source: bytes) -> list[str]:
    """The declared ones, and those of what the source imports."""
    found = {canonicalize_name(Requirement(each).name): each for each in declared}
    modules = {each[0] for each in imports_in(source, ()) if each}
    modules -= {*sys.stdlib_module_names, *FORBIDDEN_IMPORTS, *_ALWAYS_THERE}
    # Looking through every installed package is slow.
    providers = metadata.packages_distributions() if modules - found.keys() else {}
    for module in sorted(modules):
        names = set(map(canonicalize_name, providers.get(module, ())))
        if len(names) == 1 and names.isdisjoint(found):
            found |= {name: name for name in names}
    return [_pinned(each) for each in found.values()]


def _pinned(text: str) -> str:
    """A name without a version gets the one that the gate has run."""
    requirement = Requirement(text)
    if not (requirement.specifier or requirement.url or requirement.marker):
        with suppress(metadata.PackageNotFoundError):
            return f"{requirement}=={metadata.version(requirement.name).partition('+')[0]}"
    return text
