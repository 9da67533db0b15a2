"""The commands and their options. Each imports its work late, so that `--help` answers at once."""

import re
import sys
from pathlib import Path
from typing import Annotated

from cyclopts import App, CycloptsError, Parameter

import trainrelay
from trainrelay.cli import operating, result
from trainrelay.cli.options import Json, ModelName, Overrides, RecipeName, RunName
from trainrelay.cli.result import CommandResult
from trainrelay.disk.scratch import clear_abandoned
from trainrelay.errors import UsageError

app = App(
    name="trainrelay",
    help=trainrelay.__doc__,
    version=trainrelay.__version__,
    default_parameter=Parameter(negative=(), show_default=False),
    result_action="return_value",
    help_format="plaintext",
)


@app.command(sort_key=0)
def run(
    recipe: RecipeName,
    /,
    *overrides: Overrides,
    id: Annotated[str | None, Parameter(help="The same name and id continue one run.")] = None,
    json: Json = False,
) -> CommandResult:
    """Train, export, validate, register and promote."""
    from trainrelay.cli import running

    return running.run(recipe, overrides, id)


@app.command(sort_key=1)
def resume(
    run: Annotated[str | None, Parameter(help="By default the newest unfinished run.")] = None,
    /,
    *overrides: Overrides,
    new_code: Annotated[
        bool, Parameter(help="Use your Python files as they are now, not the run's stored copy.")
    ] = False,
    json: Json = False,
) -> CommandResult:
    """Continue a run with its stored recipe."""
    from trainrelay.cli import running

    if run and re.match(r"\w+(\.\w+)+=|(export|promote|checkpoint)=", run):
        return running.resume(None, (run, *overrides), new_code)
    return running.resume(run, overrides, new_code)


@app.command(sort_key=2)
def show(run: RunName | None = None, /, *, json: Json = False) -> CommandResult:
    """Describe one run, or list them all."""
    from trainrelay.cli import inspecting

    return inspecting.show_all() if run is None else inspecting.show(run)


@app.command(sort_key=3)
def weights(
    run: Annotated[str, Parameter(help="RUN, RUN@best, RUN@latest or RUN@STEP.")],
    /,
    *,
    output: Annotated[Path, Parameter(alias="-o", help="The file to write.")],
    json: Json = False,
) -> CommandResult:
    """Write a checkpoint's weights as plain safetensors; by default the best one's."""
    from trainrelay.cli import inspecting

    return inspecting.weights(run, output)


@app.command(sort_key=4)
def verify(run: RunName, /, *, json: Json = False) -> CommandResult:
    """Check every stored byte of a run against its digest."""
    from trainrelay.cli import inspecting

    return inspecting.verify(run)


@app.command(sort_key=5)
def export(run: RunName, /, *overrides: Overrides, json: Json = False) -> CommandResult:
    """Export and validate again, with no training."""
    from trainrelay.cli import running

    return running.export(run, overrides)


@app.command(sort_key=6)
def promote(
    name: ModelName,
    version: Annotated[int, Parameter(help="The challenger.")],
    /,
    *,
    alias: Annotated[str | None, Parameter(help="By default the recipe's.")] = None,
    force: Annotated[bool, Parameter(help="Promote it whatever the figures say.")] = False,
    json: Json = False,
) -> CommandResult:
    """Score a version against the champion, and move the alias if it is better."""
    from trainrelay.cli import running

    return running.promote(name, version, alias, force)


@app.command(sort_key=7)
def rollback(
    name: ModelName,
    /,
    *,
    alias: Annotated[str, Parameter(help="By default champion.")] = "champion",
    json: Json = False,
) -> CommandResult:
    """Move the alias back to the version that had it before."""
    from trainrelay.registry.launch import roll_back

    done = roll_back(name, alias)
    text = f"{name}@{alias} is version {done['version']} again, in place of {done['previous']}"
    return CommandResult(done, text)


for _command in operating.COMMANDS:
    app.command(_command, sort_key=8)


@app.command(sort_key=9)
def ui(
    *,
    prefect_port: Annotated[int, Parameter(help="By default 4200, or a free one.")] = 4200,
    mlflow_port: Annotated[int, Parameter(help="By default 5000, or a free one.")] = 5000,
    json: Json = False,
) -> CommandResult:
    """Serve the Prefect and MLflow pages of the embedded stores, until Ctrl-C."""
    from trainrelay.cli import pages

    return pages.serve(prefect_port, mlflow_port)


@app.command(sort_key=10)
def init(
    folder: Annotated[Path, Parameter(help="By default the present one.")] = Path(),
    /,
    *,
    schema: Annotated[bool, Parameter(help="Write only the JSON Schema.")] = False,
    json: Json = False,
) -> CommandResult:
    """Write a starter recipe, its Python file, and a JSON Schema for editors."""
    from trainrelay.cli import starting

    return starting.init(folder, schema)


@app.command(sort_key=11)
def check(recipe: RecipeName, /, *overrides: Overrides, json: Json = False) -> CommandResult:
    """Rehearse a few steps, a resume and the exports, and store nothing."""
    from trainrelay.cli import starting

    return starting.check(recipe, overrides)


@app.command(sort_key=12)
def doctor(*, json: Json = False) -> CommandResult:
    """Try the devices, ONNX Runtime, the installed packages and both stores."""
    from trainrelay.cli import starting

    return starting.doctor()


def main() -> None:
    result.run_and_exit(_dispatch, as_json="--json" in sys.argv[1:])


def _dispatch() -> CommandResult | None:
    arguments = sys.argv[1:]
    if arguments[:1] == ["--json"]:
        arguments = [*arguments[1:], "--json"]
    clear_abandoned()
    try:
        answer = app(arguments, exit_on_error=False, print_error=False)
    except CycloptsError as error:
        command = " ".join(["trainrelay", *(error.command_chain or ())])
        raise UsageError(f"{error}\nSee `{command} --help`.") from None
    return answer if isinstance(answer, CommandResult) else None
