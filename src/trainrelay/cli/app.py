"""The list of commands. A command's file is imported only when that command is used."""

import sys

from cyclopts import App, CycloptsError, Parameter

import trainrelay
from trainrelay.cli.result import CommandOutput, run_and_exit
from trainrelay.disk.scratch import clear_abandoned
from trainrelay.errors import UsageError

# Each key is file:function in cli/commands. The summary stands here, so --help imports no command.
COMMANDS = {
    "run:run": "Train, export, validate, register and promote.",
    "run:resume": "Continue a run with its stored recipe.",
    "inspect:show": "Describe one run, or list them all.",
    "inspect:logs": "Print a run's stored log.",
    "inspect:weights": (
        "Write a checkpoint's weights as plain safetensors; by default the best one's."
    ),
    "inspect:verify": "Check every stored byte of a run against its digest.",
    "run:export": "Export and validate again, with no training.",
    "run:promote": "Score a version against the champion, and move the alias if it is better.",
    "compare:compare": "Score one version against another, and move nothing.",
    "rollback:rollback": "Move the alias back to the version that had it before.",
    "prune:prune": "Free the files of older runs and versions.",
    "predict:predict": "Give a version's predictions for a table, or for files and folders.",
    "endpoint:endpoint": "Serve predictions over HTTP, and follow the alias, until Ctrl-C.",
    "serve:deploy": "Hand recipes and their code to a Prefect work pool, with their schedules.",
    "serve:drain": "Have this machine's runs of a pool save and stop, and wait until they have.",
    "serve:serve": (
        "Run recipes on their schedules and from Prefect's UI, on this machine, until Ctrl-C."
    ),
    "serve:ui": "Serve the Prefect and MLflow pages of the embedded stores, until Ctrl-C.",
    "init:init": "Write a starter recipe, its Python files, and a JSON Schema for editors.",
    "check:check": "Rehearse a few steps, a resume and the exports, and store nothing.",
    "check:doctor": "Try the devices, ONNX Runtime, the installed packages and both stores.",
}

app = App(
    name="trainrelay",
    help=trainrelay.__doc__,
    version=trainrelay.__version__,
    default_parameter=Parameter(negative=(), show_default=False),
    result_action="return_value",
    help_format="plaintext",
)
for _position, (_target, _summary) in enumerate(COMMANDS.items()):
    app.command(f"trainrelay.cli.commands.{_target}", help=_summary, sort_key=_position)


def main() -> None:
    run_and_exit(_dispatch, as_json="--json" in sys.argv[1:])


def _dispatch() -> CommandOutput:
    arguments = sys.argv[1:]
    if arguments[:1] == ["--json"]:
        arguments = [*arguments[1:], "--json"]
    clear_abandoned()
    try:
        output: CommandOutput = app(arguments, exit_on_error=False, print_error=False)
    except CycloptsError as error:
        command = " ".join(["trainrelay", *(error.command_chain or ())])
        raise UsageError(f"{error}\nSee `{command} --help`.") from None
    return output
