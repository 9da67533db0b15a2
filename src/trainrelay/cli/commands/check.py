"""`trainrelay check`, which rehearses a recipe and leaves nothing in the stores."""

import logging

from trainrelay.check.launch import rehearse
from trainrelay.cli.console import console_display
from trainrelay.cli.options import Json, Overrides, RecipeName
from trainrelay.cli.result import CommandResult
from trainrelay.cli.summary import format_findings
from trainrelay.errors import Inexact, Refused, TrainrelayError
from trainrelay.export.report_text import summary
from trainrelay.process import fork_server
from trainrelay.recipe.load import load

log = logging.getLogger(__name__)


def check(recipe: RecipeName, /, *overrides: Overrides, json: Json = False) -> CommandResult:
    loaded = load(recipe, overrides)
    # What the trainer says of six steps, three times over, would bury the findings.
    with console_display(only=(__name__, "trainrelay.check.")):
        log.info("starting")
        try:
            found = rehearse(loaded)
        finally:
            fork_server.stop()
    resumes = [
        {"stage": name, "exact": each.exact, "lost": each.lost, "message": each.text}
        for name, each in found.resumes.items()
    ]
    exports = [
        {key: report[key] for key in ("format", "passed", "provider")}
        | {"message": summary(report)}
        for report in found.exports
    ]
    rows = [
        (each.exact, f"resume of {name}" if len(loaded.stages) > 1 else "resume", each.text)
        for name, each in found.resumes.items()
    ]
    rows += [(report["passed"], report["format"], summary(report)) for report in found.exports]
    error: TrainrelayError | None = None
    if any(each["exact"] is False for each in resumes):
        error = Inexact("a resume would change the result of this recipe")
    elif not all(each["passed"] for each in exports):
        error = Refused("an export of this recipe would be refused")
    return CommandResult({"resumes": resumes, "exports": exports}, format_findings(rows), error)
