"""The commands of the first ten minutes. None of them leaves anything in the stores."""

import json
import logging
import shlex
import textwrap
from collections.abc import Sequence
from importlib import resources
from pathlib import Path

from trainrelay.cli.console import displayed, silence_libraries
from trainrelay.cli.result import CommandResult
from trainrelay.errors import Inexact, Refused, TrainrelayError, UsageError
from trainrelay.process import spawn
from trainrelay.recipe.json_schema import json_schema
from trainrelay.recipe.load import load
from trainrelay.secrets import without_credentials

log = logging.getLogger(__name__)

_SCHEMA = "recipe.schema.json"


def init(folder: Path, only_schema: bool) -> CommandResult:
    starter = resources.files("trainrelay") / "starter"
    names = () if only_schema else ("recipe.yaml", "my_code.py")
    files = {folder / name: (starter / name).read_bytes() for name in names}
    if taken := [str(path) for path in files if path.exists()]:
        raise UsageError(
            f"{' and '.join(taken)} would be overwritten; name another folder, "
            "or pass --schema to write only the schema"
        )
    files[folder / _SCHEMA] = f"{json.dumps(json_schema(), indent=1)}\n".encode()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for path, content in files.items():
            path.write_bytes(content)
    except OSError as error:
        raise UsageError(f"cannot write to {folder}: {error.strerror}") from None
    text = f"Wrote {', '.join(map(str, files))}"
    if not only_schema:
        recipe = shlex.quote(str(folder / "recipe.yaml"))
        text += f"\n\nRehearse it, then run it:\n  trainrelay check {recipe}"
        text += f"\n  trainrelay run {recipe}"
    return CommandResult({"files": [str(path.resolve()) for path in files]}, text)


def check(recipe: str, overrides: Sequence[str]) -> CommandResult:
    from trainrelay.check.launch import rehearse
    from trainrelay.export.report_text import summary

    loaded = load(recipe, overrides)
    with displayed() as display:
        # What the trainer says of six steps, three times over, would bury the findings.
        display.addFilter(lambda r: display.verbose or r.levelno > logging.INFO or _is_own(r))
        log.info("starting")
        try:
            found = rehearse(loaded)
        finally:
            spawn.stop()
    several = len(loaded.stages) > 1
    rows = [
        (verdict.exact, f"resume of {name}" if several else "resume", verdict.text)
        for name, verdict in found.resumes.items()
    ]
    rows += [(report["passed"], report["format"], summary(report)) for report in found.exports]
    data = {
        "resumes": [
            {"stage": name, "exact": each.exact, "lost": each.lost, "message": each.text}
            for name, each in found.resumes.items()
        ],
        "exports": [
            {key: report[key] for key in ("format", "passed", "provider")} | {"message": text}
            for report, text in zip(found.exports, map(summary, found.exports), strict=True)
        ],
    }
    error: TrainrelayError | None = None
    if any(verdict.exact is False for verdict in found.resumes.values()):
        error = Inexact("a resume would change the result of this recipe")
    elif not all(report["passed"] for report in found.exports):
        error = Refused("an export of this recipe would be refused")
    return CommandResult(data, _table(rows), error)


def doctor() -> CommandResult:
    from trainrelay.doctor.launch import examine

    with displayed() as display:
        silence_libraries(display)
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
    return CommandResult({"findings": data}, _table(rows), error)


def _is_own(record: logging.LogRecord) -> bool:
    exporting = record.name == "trainrelay.export.launch" and record.msg.startswith("exporting")
    return exporting or record.name.startswith((__name__, "trainrelay.check"))


def _table(rows: Sequence[tuple[bool | None, str, str]]) -> str:
    marks = {True: "ok", False: "FAILED", None: "note"}
    width = max((len(topic) for _, topic, _ in rows), default=0)
    return "\n".join(
        f"{marks[mark]:<6}  {topic:<{width}}  {textwrap.indent(text, ' ' * (width + 10)).lstrip()}"
        for mark, topic, text in rows
    )
