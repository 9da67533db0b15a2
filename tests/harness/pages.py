"""The examples in docs/, so that tests run the very text that users read."""

import re
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"


def blocks(page, language=r"\w+"):
    return re.findall(rf"^```{language}\n(.*?)^```$", (DOCS / page).read_text(), re.S | re.M)


def files(page):
    """The blocks whose first line is a comment with a file's name."""
    named = (re.match(r"# (\w+\.\w+)\n", block) for block in blocks(page))
    return {match[1]: match.string for match in named if match}
