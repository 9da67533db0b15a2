"""What MLflow's pages say of a version.

A description is a list of dated sentences, the newest first. Each tells what happened, so none
becomes untrue later, and what a person has added to it stays.
"""

import re
from datetime import datetime

from trainrelay.export.report_text import escape_markdown
from trainrelay.store.mlflow.registered_model import RegisteredModel

_LONGEST_REASON = 400
_LONGEST_DESCRIPTION = 5000
_OF_AN_ALIAS = re.compile(
    r"(Promoted to|Made|(Restored|Replaced|Rolled back|Declined|Proposed|Withdrawn from approval)"
    r" as) .* on \d{4}-\d\d-\d\d(: .*)?\."
)
# Markdown makes a link of a bare address, however it is escaped, unless a character interrupts it.
_IN_AN_ADDRESS = re.compile(r"(?<=:)(?=//)|(?<=www)(?=\.)|(?<=@)", re.IGNORECASE)
_WORD_JOINER = "\u2060"


def tell(model: RegisteredModel, version: int, what: str, time: str, why: str = "") -> None:
    """Put a sentence in front, unless it is there already or the version is gone."""
    why = " ".join(why.split()).rstrip(".")
    why = f"{why[:_LONGEST_REASON]} [...]" if len(why) > _LONGEST_REASON else why
    date = f"{datetime.fromisoformat(time):%Y-%m-%d}"
    sentence = as_markdown(f"{what} on {date}" + (f": {why}." if why else "."))
    if (present := model.description(version)) is None or present.startswith(sentence):
        return
    paragraphs = present.split("\n\n")
    own = list(filter(_OF_AN_ALIAS.fullmatch, paragraphs))
    while len(text := "\n\n".join([sentence, *paragraphs]).strip()) > _LONGEST_DESCRIPTION:
        if not own:
            return
        paragraphs.remove(own.pop())  # The oldest goes, and the ledger still has each move.
    model.set_description(version, text)


def as_markdown(text: str) -> str:
    """MLflow's tables show the source, so an apostrophe, which is harmless, stays as it is."""
    return "'".join(map(escape_markdown, _IN_AN_ADDRESS.sub(_WORD_JOINER, text).split("'")))
