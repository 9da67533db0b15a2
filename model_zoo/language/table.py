"""Reads a table of examples: prompts with completions, chats, or plain texts."""

import itertools
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from trainrelay.artifact.processor_runtime import RowError, as_json, parse_fields, read_row
from trainrelay.errors import DataError
from trainrelay.model_zoo._readers.files import check_size
from trainrelay.model_zoo.processors.generation import BadField, TextGenerator, read_messages
from trainrelay.process import child
from trainrelay.tables.base import Line
from trainrelay.tables.read import open_table
from trainrelay.tables.values import as_text

_MAX_GIGABYTES = 1
_ROLES = {"system", "developer", "user", "assistant", "tool", "function", "ipython"}
_AS_TEXT = parse_fields({"cell": "string?"})


class Example(NamedTuple):
    line: Line
    content: dict[str, Any]
    """`prompt` and `completion`, `messages` that end with an answer, or `text`."""
    others: dict[str, Any]
    """The row's other cells."""


def read_examples(
    path: Path, columns: Mapping[str, str], limit: int | None = None
) -> list[Example]:
    """`columns` has the table's names for prompt, completion, messages and text."""
    check_size(path, _MAX_GIGABYTES, "a table of examples")
    # A column named seed or stop would be taken for a part of the request.
    taken, examples = {*columns.values(), *columns, *TextGenerator.fields}, list[Example]()
    with open_table(path, list(columns.values())) as table:
        for line, cells, problem in child.with_heartbeats(itertools.islice(table.rows, limit)):
            try:
                if problem:
                    raise ValueError(problem)
                content = _content(cells, columns)
                if examples and ("text" in content) != ("text" in examples[0].content):
                    raise ValueError(
                        f"this row has {_form(content)}, but the first has "
                        f"{_form(examples[0].content)}; keep plain texts in a table of their own"
                    )
            except (ValueError, RecursionError) as error:
                raise DataError(f"{path}:{line}: {error}") from None
            others = {name: cell for name, cell in cells.items() if name not in taken}
            examples.append(Example(line, content, others))
    if not examples:
        raise DataError(f"{path} has no rows")
    return examples


def up_to_last_answer(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Empty if no turn of the assistant's follows another turn."""
    answers = (n for n, turn in enumerate(messages) if n and turn["role"] == "assistant")
    return messages[: max(answers, default=-1) + 1]


def _content(cells: Mapping[str, Any], columns: Mapping[str, str]) -> dict[str, Any]:
    """Public tables often repeat a chat's first turn as `prompt`, or a whole row as `text`."""
    row = {key: cells.get(name) for key, name in columns.items()}
    if row["messages"] not in (None, ""):
        return {"messages": _chat(row["messages"])}
    if isinstance(row["prompt"], list) and isinstance(row["completion"], list):
        return {"messages": _chat(row["prompt"] + row["completion"])}
    present = {key for key, name in columns.items() if name in cells}
    if present >= {"prompt", "completion"} or (
        "text" not in present and present & {"prompt", "completion"}
    ):
        return {key: _text(row[key], columns[key]) for key in ("prompt", "completion")}
    if "text" in present:
        return {"text": _text(row["text"], columns["text"])}
    if "messages" in present:
        raise BadField(columns["messages"], "is empty; fill it in, or delete the row")
    raise ValueError(
        "a row needs {prompt} and {completion}, {messages}, or {text}".format_map(columns)
        + f", and this one has {', '.join(map(repr, cells)) or 'no cells':.200}. Rename the "
        "columns, or name yours, as in data.prepare.args.prompt=question"
    )


def _text(cell: Any, column: str) -> str:
    """As a version reads a request, so that the answer 42 is the text "42"."""
    try:
        text: str | None = read_row({"cell": cell}, _AS_TEXT)["cell"]
    except RowError:
        raise BadField(column, f"should be text, not {cell!a:.60}") from None
    if not (text and text.strip()):
        raise BadField(column, "is missing or empty; fill it in, or delete the row")
    return text


def _chat(cell: Any) -> list[dict[str, Any]]:
    with suppress(TypeError):
        cell = as_json(cell)
    messages = read_messages(cell)
    if unknown := [turn["role"] for turn in messages if turn["role"] not in _ROLES]:
        problem = f"has the role {unknown[0]!r:.60}; use system, user, assistant or tool"
        raise BadField("messages", problem)
    if not (answered := up_to_last_answer(messages)):
        raise BadField("messages", "has no answer of the assistant's, so nothing to learn")
    if not answered[-1]["content"].strip():
        raise BadField("messages", "ends with an answer that has no text")
    return answered


def _form(content: Mapping[str, Any]) -> str:
    return " and ".join(content)


def split_key(example: Example, split_by: str | None) -> str:
    """What was asked, so that no question is on both sides. Or else the cell in `split_by`."""
    content = example.content
    if split_by:
        return as_text((example.others | content).get(split_by)).strip()
    if "messages" in content:
        return "\n".join(turn["content"].strip() for turn in content["messages"][:-1])
    return str(content.get("prompt") or content["text"]).strip()
