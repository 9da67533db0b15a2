"""`trainrelay doctor`."""

import logging

from trainrelay.cli.console import console_display
from trainrelay.cli.options import Json
from trainrelay.cli.result import CommandResult
from trainrelay.cli.summary import format_findings
from trainrelay.errors import TrainrelayError
from trainrelay.secrets import without_credentials

log = logging.getLogger(__name__)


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
    return CommandResult({"findings": data}, format_findings(rows), error)
