"""`trainrelay check` tries a recipe, and `doctor` the installation. Neither stores anything."""

import logging
import textwrap
from collections.abc import Sequence

from trainrelay.check.launch import rehearse
from trainrelay.cli.console import console_display
from trainrelay.cli.options import Json, Overrides, RecipeName
from trainrelay.cli.result import CommandResult
from trainrelay.errors import Inexact, Refused, TrainrelayError
from trainrelay.export.report_text import describe_processor, summary
from trainrelay.process import fork_server
from trainrelay.recipe.load import load
from trainrelay.secrets import without_credentials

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
        | {"message": summary(report), "processor": report.get("processor")}
        | {"optimized": report.get("optimized")}
        for report in found.exports
    ]
    topic = "resume of {}" if len(loaded.stages) > 1 else "resume"
    rows = [(each.exact, topic.format(name), each.text) for name, each in found.resumes.items()]
    rows += [(report["passed"], report["format"], summary(report)) for report in found.exports]
    if processor := next(filter(None, (each.get("processor") for each in found.exports)), None):
        rows.append((True, "processor", describe_processor(processor)))
    error: TrainrelayError | None = None
    if any(each["exact"] is False for each in resumes):
        error = Inexact("a resume would change the result of this recipe")
    elif not all(each["passed"] for each in exports):
        error = Refused("an export of this recipe would be refused")
    return CommandResult({"resumes": resumes, "exports": exports}, _format_findings(rows), error)


def doctor(*, json: Json = False) -> CommandResult:
    from trainrelay.doctor.launch import examine

    with console_display() as display:
        display.silence_libraries()
        log.info("trying the devices and the stores")
        findings = [each._replace(text=without_credentials(each.text)) for each in examine()]
    rows = [
        (not remedy, topic, f"{text}\nRemedy: {remedy}" if remedy else text)
        for topic, text, remedy in findings
    ]
    data = [
        {"topic": topic, "ok": not remedy, "message": text, "remedy": remedy}
        for topic, text, remedy in findings
    ]
    wrong = dict.fromkeys(each.topic for each in findings if each.remedy)
    error = TrainrelayError(f"something is wrong with: {', '.join(wrong)}") if wrong else None
    return CommandResult({"findings": data}, _format_findings(rows), error)


def _format_findings(rows: Sequence[tuple[bool | None, str, str]]) -> str:
    """Each row says whether it is in order, what it is about, and what was found."""
    marks = {True: "ok", False: "FAILED", None: "note"}
    width = max((len(topic) for _, topic, _ in rows), default=0)
    return "\n".join(
        f"{marks[ok]:<6}  {topic:<{width}}  {textwrap.indent(text, ' ' * (width + 10)).lstrip()}"
        for ok, topic, text in rows
    )
