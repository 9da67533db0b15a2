"""A table of examples as a data set. Its tokens come from the processor that ships."""

import functools
import json
import logging
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset

from trainrelay.errors import DataError, RecipeError
from trainrelay.model_zoo._readers import splits
from trainrelay.model_zoo._readers.files import as_path, reading
from trainrelay.model_zoo.language.objective import IGNORED
from trainrelay.model_zoo.language.table import (
    Example,
    read_examples,
    split_key,
    up_to_last_answer,
)
from trainrelay.model_zoo.processors.generation import Prompts
from trainrelay.process import child
from trainrelay.tables.read import TABLE_SUFFIXES

log = logging.getLogger(__name__)

_PADDING = {"input_ids": 0, "attention_mask": 0, "labels": IGNORED}
_OPENING_CHARACTERS = 40


def prepare(
    path: str | Path,
    prompt: str = "prompt",
    completion: str = "completion",
    messages: str = "messages",
    text: str = "text",
    split_by: str | None = None,
    val_fraction: float = 0.1,
) -> dict[str, Any]:
    """Pin the rows that `path` has now. It is a file, or a folder with a train and a val file.

    Rows that agree in the column `split_by` go to the same side. By default, those that ask the
    same do.
    """
    path = as_path(path)
    columns = {"prompt": prompt, "completion": completion, "messages": messages, "text": text}
    files = splits.find_tables(path, TABLE_SUFFIXES)
    tables = [read_examples(file, columns) for file in files]
    train, val = tables[0], tables[-1]
    if split_by and not any(split_by in each.others | each.content for each in train):
        raise DataError(f"{files[0]} has no column {split_by!r} to split by")
    keys = [[split_key(each, split_by) for each in table] for table in tables]
    total, held, fraction = sum(map(len, tables)), len(val), None
    if val is train:
        fraction = _workable_fraction(files[0], keys[0], val_fraction)
        held = sum(splits.held_out(key, fraction) for key in keys[0])
    elif ("text" in train[0].content) != ("text" in val[0].content):
        raise DataError(f"only one of {files[0]} and {files[1]} is a table of plain texts")
    else:
        trained = set(keys[0])
        if shared := [each.line for each, key in zip(val, keys[1], strict=True) if key in trained]:
            splits.warn_of_overlap(path, len(shared), f"{files[1].name}:{shared[0]}")
    log.info("%s: %d examples to train and %d to validate", path, total - held, held)
    pins = [
        {"file": file.name if path.is_dir() else "", "rows": len(table), "digest": _digest(table)}
        for file, table in zip(files, tables, strict=True)
    ]
    common = {"columns": columns, "split_by": split_by, "val_fraction": fraction}
    return {
        "chat": "text" not in train[0].content,
        "digest": splits.digest([pin["digest"] for pin in pins]),
        "train": pins[0] | common | {"held_out": False},
        "val": pins[-1] | common | {"held_out": True},
    }


class Examples(Dataset[dict[str, Tensor]]):
    """`samples` is `$data.train` or `$data.val`. Rows are cut on the right at `max_length` tokens.

    A row whose prompt alone fills that length has nothing to learn from, and is left out.
    """

    def __init__(
        self,
        path: str | Path,
        samples: Mapping[str, Any],
        processor: Prompts,
        max_length: int = 1024,
    ) -> None:
        if max_length < 2:
            raise RecipeError(f"max_length must be 2 tokens or more, not {max_length}")
        self.max_length, self._processor = min(max_length, processor.context), processor
        self._examples: list[Example] = []
        self._tokens: list[NDArray[np.int32]] = []
        self._pin, file = dict(samples), as_path(path) / samples["file"]
        chosen, cut = _pinned_examples(file, samples), 0
        for example in child.with_heartbeats(chosen):
            try:
                cut += self._add(example)
            except ValueError as error:
                raise DataError(f"{file}:{example.line}: {error}") from None
        side = "validation" if samples["held_out"] else "training"
        limit = f"{self.max_length} tokens"
        advice = "raise MAX_LENGTH" if self.max_length < processor.context else "shorten them"
        if not self._examples:
            raise DataError(f"{file}: every prompt for {side} fills all of the {limit}; {advice}")
        if cut:
            lost = len(chosen) - len(self)
            note = f", and {lost} of those are left out, as their prompt fills it" if lost else ""
            counts = f"{cut} of {len(chosen)} {side} rows were cut at the limit of {limit}"
            _warn_once(f"{file}: {counts}{note}; to keep them whole, {advice}")

    def _add(self, example: Example) -> bool:
        """Returns whether the example was too long."""
        content, processor = example.content, self._processor
        ids, counted = processor.encode_example(content)
        is_cut = len(ids) > self.max_length
        if is_cut and "text" not in content:
            # A chat loses whole exchanges until its last answer begins within the limit.
            while len(processor.encode_prompt(_request(content))) >= self.max_length:
                content = {"messages": up_to_last_answer(content.get("messages", [])[:-1])}
                if not content["messages"]:
                    return True
            ids, counted = processor.encode_example(content)
        tokens = np.array([ids, np.where(counted, ids, IGNORED)], np.int32)
        self._tokens.append(tokens[:, : self.max_length].copy())
        self._examples.append(example._replace(content=content))
        return is_cut

    def __len__(self) -> int:
        return len(self._examples)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        ids, labels = torch.tensor(self._tokens[index], dtype=torch.int64)
        return {"input_ids": ids, "labels": labels}

    def raw(self, index: int) -> dict[str, Any]:
        """The request that `truth` answers. Other columns are there for `promote.slices`."""
        _, content, others = self._examples[index]
        return others | (
            {"prompt": self._opening(index)} if "text" in content else _request(content)
        )

    def truth(self, index: int) -> str:
        content = self._examples[index].content
        if "text" in content:
            return str(content["text"]).removeprefix(self._opening(index))
        return str(content.get("completion") or content["messages"][-1]["content"])

    def example(self, index: int) -> dict[str, Any]:
        """The row as the processor's `encode_example` takes it."""
        return dict(self._examples[index].content)

    def fingerprint(self) -> str:
        tokens = xxhash.xxh3_128()
        for each in self._tokens:
            tokens.update(each.tobytes())
        return splits.digest([self._pin, tokens.hexdigest()])

    def _opening(self, index: int) -> str:
        """A text's first word, or failing that the shortest start that cuts no token in two."""
        text: str = self._examples[index].content["text"]
        ids, head = self._tokens[index][0].tolist(), text[:_OPENING_CHARACTERS]
        word_ends = [found.end() for found in re.finditer(r"\S(?=\s)", head)]
        for end in (*word_ends, *range(1, len(head))):
            if text[:end].strip():
                prompt = self._processor.encode_prompt({"prompt": text[:end]})
                if prompt == ids[: len(prompt)]:
                    return text[:end]
        return text


def pad(samples: Sequence[Mapping[str, Tensor]]) -> dict[str, Tensor]:
    """Pads on the right. The mask hides the padding, so the tokenizer needs no token for it."""
    rows = [{**each, "attention_mask": torch.ones_like(each["input_ids"])} for each in samples]
    return {
        name: pad_sequence([row[name] for row in rows], batch_first=True, padding_value=value)
        for name, value in _PADDING.items()
    }


def _request(content: Mapping[str, Any]) -> dict[str, Any]:
    if "messages" in content:
        return {"messages": content["messages"][:-1]}
    return {"prompt": content["prompt"]}


def _workable_fraction(file: Path, keys: Sequence[str], fraction: float) -> float:
    """Chance may leave a small table with no row to validate. Then the next one in line does."""
    distinct = set(keys)
    if len(distinct) == 1:
        raise DataError(
            f"{file}: all of its {len(keys)} rows would go to one side of the split; add rows "
            "that ask something else, or set data.prepare.args.split_by=completion"
        )
    while 0 < fraction < 0.95 and not any(splits.held_out(key, fraction) for key in distinct):
        fraction += 0.01
    held = sum(splits.held_out(key, fraction) for key in keys)
    splits.check_split(file, len(keys), held, fraction)
    return fraction


def _digest(examples: Sequence[Example]) -> str:
    rows = (json.dumps(each[1:], default=str, sort_keys=True) for each in examples)
    return splits.digest_each(rows)


def _pinned_examples(file: Path, pin: Mapping[str, Any]) -> list[Example]:
    with reading(file):
        status = file.stat()
    stamp = status.st_ino, status.st_size, status.st_ctime_ns
    table = _load(file, tuple(pin["columns"].items()), pin["rows"], pin["digest"], stamp)
    if (fraction := pin["val_fraction"]) is None:
        return table
    sides = (splits.held_out(split_key(each, pin["split_by"]), fraction) for each in table)
    return [each for each, held in zip(table, sides, strict=True) if held == pin["held_out"]]


@functools.lru_cache(maxsize=1)
def _load(
    file: Path, columns: Sequence[tuple[str, str]], rows: int, digest: str, stamp: object
) -> list[Example]:
    """The two splits of a file share one table. `stamp` changes when the file does."""
    table = read_examples(file, dict(columns), rows)
    if _digest(table) != digest:
        raise DataError(
            f"the first {rows} rows of {file} have changed since the run began; "
            "put them back, or start a new run. Rows may be added at the end"
        )
    return table


@functools.cache
def _warn_once(message: str) -> None:
    """The checks before training build each data set several times."""
    log.warning("%s", message)
