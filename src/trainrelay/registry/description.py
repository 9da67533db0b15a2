"""What MLflow's pages say of a version.

A description is a list of dated sentences, the newest first. Each tells what happened, so none
becomes untrue later, and what a person has added to it stays.
"""

from datetime import datetime

from trainrelay.export.report_text import escape_markdown
from trainrelay.store.mlflow.registered_model import RegisteredModel

_LONGEST_REASON = 400
_LONGEST_DESCRIPTION = 5000


def tell(model: RegisteredModel, version: int, what: str, time: str, why: str = "") -> None:
    """Put a sentence in front, unless it is there already or the version is gone."""
    why = " ".join(why.split()).rstrip(".")
    why = f"{why[:_LONGEST_REASON]} [...]" if len(why) > _LONGEST_REASON else why
    date = f"{datetime.fromisoformat(time):%Y-%m-%d}"
    sentence = as_markdown(f"{what} on {date}" + (f": {why}." if why else "."))
    if (present := model.description(version)) is None or present.startswith(sentence):
        return
    if len(text := f"{sentence}\n\n{present}".strip()) <= _LONGEST_DESCRIPTION:
        model.set_description(version, text)


def as_markdown(text: str) -> str:
    """MLflow's tables show the source, so an apostrophe, which is harmless, stays as it is."""
    return "'".join(map(escape_markdown, text.split("'")))
