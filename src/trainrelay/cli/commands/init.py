"""`trainrelay init`."""

import shlex
from importlib import resources
from json import dumps
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from trainrelay.cli.options import Json
from trainrelay.cli.result import CommandResult
from trainrelay.errors import UsageError
from trainrelay.recipe.json_schema import json_schema


def init(
    folder: Annotated[Path, Parameter(help="By default the present one.")] = Path(),
    /,
    *,
    schema: Annotated[bool, Parameter(help="Write only the JSON Schema.")] = False,
    json: Json = False,
) -> CommandResult:
    starter = resources.files("trainrelay") / "starter"
    names = () if schema else ("recipe.yaml", "my_code.py", "my_processor.py")
    files = {folder / name: (starter / name).read_bytes() for name in names}
    if taken := [str(path) for path in files if path.exists()]:
        raise UsageError(
            f"{' and '.join(taken)} would be overwritten; name another folder, "
            "or pass --schema to write only the schema"
        )
    files[folder / "recipe.schema.json"] = f"{dumps(json_schema(), indent=1)}\n".encode()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for path, content in files.items():
            path.write_bytes(content)
    except OSError as error:
        raise UsageError(f"cannot write to {folder}: {error.strerror}") from None
    text = f"Wrote {', '.join(map(str, files))}"
    if not schema:
        recipe = shlex.quote(str(folder / "recipe.yaml"))
        text += f"\n\nRehearse it, then run it:\n  trainrelay check {recipe}"
        text += f"\n  trainrelay run {recipe}"
    return CommandResult({"files": [str(path.resolve()) for path in files]}, text)
