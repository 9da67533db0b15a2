"""The processor of a language model: prompts to tokens, and the loop that generates.

A version holds a copy of this file, so it imports neither torch, transformers nor trainrelay.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, NoReturn

import jinja2
import numpy as np
from jinja2.sandbox import ImmutableSandboxedEnvironment
from numpy.typing import NDArray
from tokenizers import AddedToken, Tokenizer

TOKENIZER, SETTINGS = "tokenizer.json", "generation.json"

Row = Mapping[str, Any]
Messages = list[dict[str, Any]]

_PLAIN_CHAT = (
    "{% for each in messages %}{{ each.role | capitalize }}:\n{{ each.content }}"
    "{{ eos_token if each.role == 'assistant' else '\n\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ 'Assistant:\n' }}{% endif %}"
)
# A template that asks for today's date gets this one, so that serving sees what training saw.
_TODAY = datetime(2025, 1, 1)
# Two of Unicode's noncharacters. One names a special token, and the other breaks one up.
_ALIAS, _BREAK = "\ufdd0", "\ufdd1"
# Attention takes memory for each pair of tokens, so a batch's prompts are fed this many at a time.
_TOKENS_AT_ONCE = 1024
# Padding costs as much as a token. A prompt is padded to this length at most, or to twice its own.
_SHORT_PROMPT = 256
_MOST_STOPS = 64


class BadField(ValueError):
    def __init__(self, field: str, problem: str) -> None:
        super().__init__(field, problem)
        self.field, self.problem = field, problem

    def __str__(self) -> str:
        return f"the field {self.field} {self.problem}"


class Prompts:
    """Turns rows into tokens, for training and for serving.

    With `chat`, a `prompt` is a user's turn if the tokenizer has a chat template, and a special
    token that is typed into a row stays text. Without it, a `prompt` is continued as it is written.
    """

    def __init__(self, chat: bool = True, context: int | None = None) -> None:
        folder = Path(__file__).parent
        settings = json.loads((folder / SETTINGS).read_text(encoding="utf-8"))
        self.context: int = min(context or settings["context"], settings["context"])
        self.chat, self.pad_id = chat, settings["end_ids"][0]
        self._start_ids: list[int] = settings["start_ids"]
        self._source, self._variables = settings["template"], settings["special_tokens"]
        self._tokenizer = Tokenizer.from_str((folder / TOKENIZER).read_text(encoding="utf-8"))
        self._give_special_tokens_aliases()
        self._template = _compile(self._source or _PLAIN_CHAT)
        self._end_of_text: int = settings["end_ids"][0]
        self._end_of_turn = self._find_end_of_turn()
        self.end_ids: list[int] = list(dict.fromkeys([*settings["end_ids"], self._end_of_turn]))

    def encode_prompt(self, row: Row) -> list[int]:
        messages = self._messages(row)
        ids = self._encode(self._prompt_text(row, messages))
        if not ids:
            raise BadField(_asking_field(row), "has no tokens")
        # A tokenizer's own template writes the start token itself.
        return ids if messages and self._source else self._started(ids)

    def encode_completion(self, row: Row, completion: str) -> list[int]:
        """The tokens that follow those of the prompt, with the end token."""
        messages = self._messages(row)
        prompt = self._prompt_text(row, messages)
        if messages is None:
            rest, end = self._as_typed(completion, "completion"), self._end_of_text
        else:
            rest, end = self._answer_text(messages, prompt, completion), self._end_of_turn
        # Some tokenizers put a space before a text, so a completion is read behind its prompt.
        for before in (prompt, "\n", ""):
            head, whole = self._encode(before), self._encode(before + rest)
            if whole[: len(head)] == head:
                break
        ids = whole[len(head) :]
        return ids if ids[-1:] == [end] else [*ids, end]

    def encode_example(self, row: Row) -> tuple[list[int], list[bool]]:
        """The tokens of a row to train on, and for each whether the loss counts it."""
        if row.get("prompt") is None and row.get("messages") is None:
            ids = self._started(self._encode(self._as_typed(row.get("text"), "text")))
            ids += [self._end_of_text] * (ids[-1:] != [self._end_of_text])
            return ids, [place > 0 for place in range(len(ids))]
        if (completion := row.get("completion")) is None:
            if row.get("messages") is None:
                raise BadField("completion", "is missing")
            messages = read_messages(row["messages"])
            answers = [n for n, each in enumerate(messages) if each["role"] == "assistant"]
            if not answers or not answers[-1]:
                raise BadField("messages", "has no assistant's turn that answers another")
            completion, row = (
                messages[answers[-1]]["content"],
                {"messages": messages[: answers[-1]]},
            )
        prompt, answer = self.encode_prompt(row), self.encode_completion(row, completion)
        return prompt + answer, self._earlier_answers(row, len(prompt)) + [True] * len(answer)

    def decode(self, ids: Sequence[int], after: Sequence[int] = ()) -> str:
        """The text of `ids`. Only behind the tokens `after` does a first space always show."""
        # A model may have more outputs than the tokenizer has tokens, and those are no aliases.
        ids = [int(each) for each in ids if each not in self._real_ids]
        tail = list(after[-8:]) if after and after[-1] not in self._real_ids.values() else []
        before, whole = self._tokenizer.decode(tail), self._tokenizer.decode(tail + ids)
        return str(
            whole[len(before) :] if whole.startswith(before) else self._tokenizer.decode(ids)
        )

    def _give_special_tokens_aliases(self) -> None:
        """From here on, the tokenizer reads a special token only where its alias is written."""
        tokenizer = self._tokenizer
        tokenizer.no_padding()
        tokenizer.no_truncation()
        special = {n: t for n, t in tokenizer.get_added_tokens_decoder().items() if t.special}
        self._aliases = {token.content: f"{_ALIAS}{n}{_ALIAS}" for n, token in special.items()}
        flags = ("single_word", "lstrip", "rstrip", "normalized")
        tokenizer.add_tokens(
            [
                AddedToken(self._aliases[each.content], **{f: getattr(each, f) for f in flags})
                for each in special.values()
            ]
        )
        tokenizer.encode_special_tokens = True
        self._real_ids = {
            tokenizer.token_to_id(self._aliases[each.content]): n for n, each in special.items()
        }
        longest_first = sorted(self._aliases, key=len, reverse=True)
        self._special = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    def _find_end_of_turn(self) -> int:
        """A base model's template may end an answer with another token than its texts end with."""
        chat = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "answer"}]
        with suppress(BadField):
            after = self._encode(self._render(chat, prompting=False).rpartition("answer")[2])
            return next((n for n in after if n in self._real_ids.values()), self._end_of_text)
        return self._end_of_text

    def _messages(self, row: Row) -> Messages | None:
        """None for a text that is continued as it is."""
        if row.get("messages") is not None:
            if row.get("prompt") is not None:
                raise BadField("messages", "cannot go with prompt; give one of the two")
            return read_messages(row["messages"])
        if row.get("prompt") is not None and self.chat and self._source:
            return [{"role": "user", "content": row["prompt"]}]
        return None

    def _started(self, ids: list[int]) -> list[int]:
        start = self._start_ids
        return ids if ids[: len(start)] == start else start + ids

    def _prompt_text(self, row: Row, messages: Messages | None) -> str:
        if messages:
            return self._render(messages, prompting=True, name=_asking_field(row))
        if row.get("prompt") is None:
            raise BadField("prompt", "is missing or empty; a row needs prompt or messages")
        return self._as_typed(row["prompt"], "prompt")

    def _answer_text(self, messages: Messages, prompt: str, answer: str) -> str:
        """As the template writes it behind `prompt`, up to its end token."""
        whole = self._render([*messages, {"role": "assistant", "content": answer}], prompting=False)
        rest, end, _ = whole[len(prompt) :].rpartition(f"{_ALIAS}{self._end_of_turn}{_ALIAS}")
        if whole.startswith(prompt) and end:
            return rest + end
        return str(self._escaped(answer, "completion")).replace(_BREAK, "")

    def _earlier_answers(self, row: Row, length: int) -> list[bool]:
        """For each token of a prompt, whether it is an assistant's or the end token of one."""
        messages = self._messages(row) or []
        if not any(each["role"] == "assistant" for each in messages):
            return [False] * length
        text = self._render(messages, prompting=True)
        spans = list(self._answer_spans(messages, text))
        offsets = self._tokenizer.encode(text, add_special_tokens=False).offsets
        counted = [
            any(start < last and first < end for start, end in spans) for first, last in offsets
        ]
        return [False] * (length - len(counted)) + counted

    def _answer_spans(self, messages: Messages, text: str) -> Iterator[tuple[int, int]]:
        """A template may rewrite earlier turns, so each is found by what changes without it."""
        end_token = f"{_ALIAS}{self._end_of_turn}{_ALIAS}"
        for number, message in enumerate(messages):
            if message["role"] == "assistant" and message["content"].strip():
                others = [*messages]
                others[number] = message | {"content": "\x00"}
                head, found, tail = self._render(others, prompting=True).partition("\x00")
                if found and text.startswith(head) and text.endswith(tail):
                    gap, ends, _ = tail.partition(end_token)
                    closing = len(gap + ends) if ends and not gap.strip() else 0
                    yield len(head), len(text) - len(tail) + closing

    def _render(self, messages: Messages, prompting: bool, name: str = "messages") -> str:
        try:
            text = self._template.render(
                self._variables,
                messages=self._escaped(messages, name),
                tools=None,
                documents=None,
                add_generation_prompt=prompting,
            )
        except (jinja2.TemplateError, TypeError) as error:
            raise BadField(name, f"does not suit the model's chat template: {error}") from None
        return self._with_aliases(text)

    def _as_typed(self, text: Any, name: str) -> str:
        if not isinstance(text, str):
            raise BadField(name, f"should be text, not {repr(text)[:60]}")
        plain = self._escaped(text, name).replace(_BREAK, "")
        return str(plain) if self.chat else self._with_aliases(plain)

    def _escaped(self, value: Any, name: str) -> Any:
        """`value` with each special token broken up, so that no alias replaces it."""
        if isinstance(value, dict):
            return {self._escaped(k, name): self._escaped(v, name) for k, v in value.items()}
        if isinstance(value, list):
            return [self._escaped(each, name) for each in value]
        if not isinstance(value, str):
            return value
        if half := re.search("[\ud800-\udfff]", value):
            raise BadField(name, f"holds half a character, {half[0]!a}")
        value = value.replace(_ALIAS, "").replace(_BREAK, "")
        return self._special.sub(lambda found: _BREAK.join(found[0]), value)

    def _with_aliases(self, text: str) -> str:
        return self._special.sub(lambda found: self._aliases[found[0]], text).replace(_BREAK, "")

    def _encode(self, text: str) -> list[int]:
        ids = self._tokenizer.encode(text, add_special_tokens=False).ids
        return [self._real_ids.get(each, each) for each in ids]


@dataclass
class Request:
    """One row, and what has been generated for it."""

    prompt: list[int]
    max_new_tokens: int
    temperature: float
    top_p: float
    stop: list[str]
    random: np.random.Generator
    written: list[int] = field(default_factory=list)

    def choose(self, logits: NDArray[np.float32]) -> int:
        if not np.isfinite(best := logits.max()):
            raise FloatingPointError("the model's logits are not finite")
        if not self.temperature:
            return int(logits.argmax())
        with np.errstate(over="ignore", divide="ignore"):
            scores = (logits - best).astype(np.float64) / self.temperature
            if self.top_p < 1:
                ranked = np.sort(scores)[::-1]
                total = np.exp(ranked).cumsum()
                scores[scores < ranked[np.searchsorted(total, self.top_p * total[-1])]] = -np.inf
            # Each token draws its own noise (Gumbel-max). With one draw from the cumulative sum,
            # the rounding of another batch would often move it to a neighbouring token.
            return int((scores - np.log(self.random.standard_exponential(len(scores)))).argmax())


class TextGenerator(Prompts):
    """Gives the continuation's `text`, its `finish_reason`, and the number of its `tokens`."""

    fields: ClassVar = {
        "prompt": "string?",
        "messages": "json?",
        "max_new_tokens": "integer?",
        "temperature": "number?",
        "top_p": "number?",
        "seed": "integer?",
        "stop": "json?",
    }

    def __init__(
        self, chat: bool = True, max_new_tokens: int = 128, context: int | None = None
    ) -> None:
        if max_new_tokens < 1:
            raise ValueError(f"max_new_tokens should be 1 or more, not {max_new_tokens}")
        super().__init__(chat, context)
        self.max_new_tokens = max_new_tokens

    def predict(self, run: Any, rows: Sequence[Row]) -> list[dict[str, Any]]:
        batches: dict[int, dict[int, Request]] = {}
        for number, request in enumerate(map(self._request, rows)):
            size = (len(request.prompt) // _SHORT_PROMPT).bit_length()
            batches.setdefault(size, {})[number] = request
        done: dict[int, dict[str, Any]] = {}
        for requests in batches.values():
            done |= self._generate(run, requests)
        return [done[number] for number in range(len(rows))]

    def _generate(self, run: Any, waiting: dict[int, Request]) -> dict[int, dict[str, Any]]:
        batch, done = CachedBatch(run, [each.prompt for each in waiting.values()]), {}
        while True:
            for (number, request), logits in zip(waiting.items(), batch.logits, strict=True):
                request.written.append(request.choose(logits))
                if prediction := self._finished(request):
                    done[number] = prediction
            if done.keys() >= waiting.keys():
                return done
            batch.keep([number not in done for number in waiting])
            waiting = {number: each for number, each in waiting.items() if number not in done}
            batch.append([each.written[-1] for each in waiting.values()])

    def _request(self, row: Row) -> Request:
        options = {"max_new_tokens": self.max_new_tokens, "temperature": 0.0, "top_p": 1.0}
        options |= {name: row[name] for name in options if row.get(name) is not None}
        most, temperature, top_p = options.values()
        if most < 1:
            raise BadField("max_new_tokens", f"should be 1 or more, not {most}")
        if temperature < 0:
            raise BadField("temperature", f"should be 0 or more, not {temperature}")
        if not 0 < top_p <= 1:
            raise BadField("top_p", f"should be above 0 and at most 1, not {top_p}")
        # Megabytes of text would hold up the other rows while the tokenizer reads them.
        length = len(self._prompt_text(row, self._messages(row)))
        if length > self.context and length > self.context * self._longest_token:
            problem = f"has {length} characters, and the model's context holds {self.context}"
            raise BadField(_asking_field(row), f"{problem} tokens")
        prompt = self.encode_prompt(row)
        if (room := self.context - len(prompt)) < 1:
            problem = f"has {len(prompt)} tokens, and the model's context holds {self.context}"
            raise BadField(_asking_field(row), f"{problem}, the answer included")
        seed, stop = row.get("seed"), _read_stop(row.get("stop"))
        random = np.random.default_rng(None if seed is None else seed % 2**64)
        return Request(prompt, min(int(most), room), temperature, top_p, stop, random)

    @cached_property
    def _longest_token(self) -> int:
        return max(map(len, self._tokenizer.get_vocab()))

    def _finished(self, request: Request) -> dict[str, Any] | None:
        written = request.written
        has_ended, is_full = written[-1] in self.end_ids, len(written) == request.max_new_tokens
        if not (has_ended or is_full or request.stop):
            return None
        text = self.decode(written[: len(written) - has_ended], after=request.prompt)
        stops = [text.index(each) for each in request.stop if each in text]
        if not (has_ended or is_full or stops):
            return None
        reason = "stop" if has_ended or stops else "length"
        text = text[: min(stops, default=None)]
        return {"text": text, "finish_reason": reason, "tokens": len(written)}


class CachedBatch:
    """Rows that are padded on the left, their key-value cache, and the `logits` of what follows."""

    def __init__(self, run: Any, prompts: Sequence[Sequence[int]]) -> None:
        self._run, count, width = run, len(prompts), max(map(len, prompts))
        tokens, mask = np.zeros((2, count, width), np.int64)
        for row, prompt in enumerate(prompts):
            tokens[row, -len(prompt) :], mask[row, -len(prompt) :] = prompt, 1
        self._mask = mask[:, :0]
        self._cache = {
            each["name"]: np.zeros((count, each["shape"][1], 0, each["shape"][3]), each["dtype"])
            for each in run.inputs
            if each["name"].startswith("past_key_values")
        }
        size = max(_TOKENS_AT_ONCE // count, 16)
        for start in range(0, width, size):
            self._feed(tokens[:, start : start + size], mask[:, start : start + size])

    def append(self, tokens: Sequence[int]) -> None:
        """One token for each row."""
        column = np.array(tokens, np.int64)[:, None]
        self._feed(column, np.ones_like(column))

    def keep(self, rows: list[bool]) -> None:
        """Drop the other rows, and the padding that only they needed."""
        if not all(rows):
            first = int(self._mask[rows].any(0).argmax())
            self._mask = self._mask[rows, first:]
            self._cache = {name: each[rows, :, first:] for name, each in self._cache.items()}

    def _feed(self, tokens: NDArray[np.int64], mask: NDArray[np.int64]) -> None:
        self._mask, count = np.concatenate([self._mask, mask], 1), tokens.shape[1]
        step = {
            "input_ids": tokens,
            "attention_mask": self._mask,
            "position_ids": np.maximum(self._mask.cumsum(1) - 1, 0)[:, -count:],
            "logits_to_keep": [count - 1],
        }
        outputs = self._run(step | self._cache)
        self.logits = outputs["logits"][:, -1]
        self._cache = {n: outputs[n.replace("past_key_values", "present")] for n in self._cache}


def _asking_field(row: Row) -> str:
    return "prompt" if row.get("messages") is None else "messages"


def read_messages(given: Any) -> Messages:
    if isinstance(given, str):  # a cell of a CSV file
        with suppress(ValueError):
            given = json.loads(given)
    if not (isinstance(given, list) and given and all(isinstance(m, Mapping) for m in given)):
        example = '[{"role": "user", "content": "Hello"}]'
        raise BadField("messages", f"should be a list such as {example}, not {repr(given)[:60]}")
    messages = []
    for number, each in enumerate(given):
        message = {key: value for key, value in each.items() if value is not None}
        content = message.get("content", "" if "tool_calls" in message else None)
        with suppress(KeyError, TypeError):
            if isinstance(content, list):  # the parts of OpenAI's format
                content = "".join(part["text"] for part in content)
        if not (isinstance(message.get("role"), str) and isinstance(content, str)):
            raise BadField("messages", f"needs a role and a content, as text, in turn {number}")
        messages.append(message | {"content": content})
    return messages


def _read_stop(given: Any) -> list[str]:
    if isinstance(given, str) and re.match(r'\s*\[\s*"', given):  # a list in a cell of a CSV file
        with suppress(ValueError):
            given = json.loads(given)
    stops = [] if given is None else [given] if isinstance(given, str) else given
    if not (isinstance(stops, list) and all(isinstance(each, str) and each for each in stops)):
        raise BadField("stop", f"should be a text or a list of texts, not {repr(given)[:60]}")
    if len(stops) > _MOST_STOPS:
        raise BadField("stop", f"should have at most {_MOST_STOPS} texts, not {len(stops)}")
    return stops


def _compile(template: str) -> jinja2.Template:
    """With the names that transformers gives a template. It is a stranger's code, so sandboxed."""

    def raise_exception(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    def to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
        return json.dumps(value, ensure_ascii=ensure_ascii, **options)

    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = to_json
    sandbox.globals.update(raise_exception=raise_exception, strftime_now=_TODAY.strftime)
    # The block `generation` only marks an assistant's text, and `with` changes nothing either.
    plain = re.sub(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})", r"\1with\2", template)
    return sandbox.from_string(plain)
