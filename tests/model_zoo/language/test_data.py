"""Tables of examples, and the tokens that count."""

import csv
import json
import re
from unittest import mock

import pyarrow
import pyarrow.parquet
import pytest

from tests.harness.language import CHATML, END, TURN_END, examples, tiny_model, write_examples
from trainrelay.errors import DataError
from trainrelay.model_zoo.hub_models import load_tokenizer
from trainrelay.model_zoo.language.data import Examples, pad, prepare
from trainrelay.model_zoo.processors import generation
from trainrelay.model_zoo.processors.generation_files import save_generation_files


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    found = {}
    for name, template in {"base": None, "chat": CHATML}.items():
        folder = found[name] = tiny_model(tmp_path_factory.mktemp(name), template=template)
        (folder / "processor").mkdir()
        save_generation_files(folder / "processor", str(folder))
    return found


@pytest.fixture
def build(models):
    def build(path, model="base", prepared=None, **args):
        prepared = prepared or prepare(path)
        with mock.patch.object(generation, "__file__", models[model] / "processor/generation.py"):
            build.processor = generation.Prompts(prepared["chat"])
        sides = prepared["train"], prepared["val"]
        return [Examples(path, side, build.processor, **args) for side in sides]

    return build


def write(path, rows):
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return path


def chat(*contents):
    turns = zip(["user", "assistant"] * len(contents), contents, strict=False)
    return {"messages": [{"role": role, "content": content} for role, content in turns]}


def both_sides(folder, *rows):
    for name in ("train.jsonl", "val.jsonl"):
        write(folder / name, rows)
    return folder


@pytest.mark.parametrize(
    ("model", "row", "counted"),
    [
        ("base", {"prompt": "cat:", "completion": " meow"}, f" meow{END}"),
        ("base", {"prompt": "2+2=", "completion": 4}, f"4{END}"),
        ("chat", {"prompt": "cat", "completion": "meow"}, f"meow{TURN_END}"),
        ("base", chat("cat", "meow", "dog", "woof"), f"meow{END}woof{END}"),
        ("chat", chat("cat", "meow", "dog", "woof", "cow"), f"meow{TURN_END}woof{TURN_END}"),
        ("chat", chat("cat", "meow") | {"prompt": "cat", "text": "x"}, f"meow{TURN_END}"),
        ("chat", {"text": "What does it say?"}, f" does it say?{TURN_END}"),
    ],
)
def test_only_what_the_model_is_to_write_counts(build, models, tmp_path, model, row, counted):
    labels = build(both_sides(tmp_path, row), model)[0][0]["labels"]
    assert load_tokenizer(str(models[model]), 128).decode(labels[labels >= 0]) == counted


def test_a_chat_has_the_tokens_of_its_template(build, models, tmp_path):
    row = chat("cat", "meow", "dog", "woof")
    expected = load_tokenizer(str(models["chat"]), 128).apply_chat_template(row["messages"])
    ids = build(both_sides(tmp_path, row), "chat")[0][0]["input_ids"].tolist()
    assert ids == expected["input_ids"][:-1]  # nothing follows the end token


@pytest.mark.parametrize("model", ["base", "chat"])
@pytest.mark.parametrize("kind", ["prompt", "messages", "text"])
def test_a_request_and_its_truth_give_the_sample(build, tmp_path, kind, model):
    rows = [row | {"shop": "north", "seed": "rye"} for row in examples(kind)]
    rows += [{"text": "猫は何と言いますか"}, {"text": " What"}] if kind == "text" else []
    for data in build(write(tmp_path / "rows.jsonl", rows), model):
        for index in range(len(data)):
            raw, processor = data.raw(index), build.processor
            ids = processor.encode_prompt(raw) + processor.encode_completion(raw, data.truth(index))
            assert ids == data[index]["input_ids"].tolist()
            assert "seed" not in raw and raw.get("shop", "north") == "north"


def test_rows_are_cut_on_the_right_and_counted(build, tmp_path, caplog):
    long = "x" * 60
    rows = chat("a", "b"), chat("a", long), chat("a", "b", long, "c"), chat(long, "b")
    train, _ = build(both_sides(tmp_path, *rows), "chat", max_length=30)
    assert "3 of 4 training rows were cut at the limit of 30 tokens, and 1 of" in caplog.text
    assert [len(train[n]["input_ids"]) == 30 for n in range(len(train))] == [False, True, False]
    assert (train.truth(1), train.raw(2), train.truth(2)) == (long, chat("a"), "b")
    assert build(tmp_path, "chat", max_length=4000)[0].max_length == 128
    with pytest.raises(DataError, match="every prompt for training fills all of the 3 tokens"):
        build(tmp_path, "chat", max_length=3)


def test_padding_is_hidden_and_never_counts(build, tmp_path):
    data, _ = build(both_sides(tmp_path, {"text": "a"}, {"text": "a b c d"}))
    batch, length = pad([data[0], data[1]]), len(data[0]["input_ids"])
    assert batch["attention_mask"].sum(1).tolist() == [length, batch["labels"].shape[1]]
    assert set(batch["labels"][0, length:].tolist()) == {-100}


@pytest.mark.parametrize("kind", ["prompt", "messages", "text"])
def test_every_format_gives_the_same_samples(build, tmp_path, kind):
    rows = examples(kind)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "rows.parquet")
    (tmp_path / "rows.json").write_text(json.dumps(rows, indent=1))
    with (tmp_path / "rows.csv").open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.writer(file, delimiter=";")
        writer.writerow(name.title() for name in rows[0])
        for row in rows:
            writer.writerow(json.dumps(c) if kind == "messages" else c for c in row.values())
    write(tmp_path / "rows.jsonl", rows)
    prints = [[each.fingerprint() for each in build(file)] for file in tmp_path.iterdir()]
    assert prints == [prints[0]] * 4 and prints[0][0] != prints[0][1]


def test_rows_keep_their_side_and_a_run_keeps_its_rows(build, tmp_path):
    def requests(data):
        return {data.raw(index)["prompt"] for index in range(len(data))}

    path = write_examples(tmp_path / "rows.jsonl")
    pinned, first = prepare(path), build(path)
    answered_again = [row | {"completion": "no idea"} for row in examples()]
    write(path, examples(rows=200) + answered_again)
    again, later = build(path, prepared=pinned), build(path)
    assert [each.fingerprint() for each in again] == [each.fingerprint() for each in first]
    assert all(requests(old) < requests(new) for old, new in zip(first, later, strict=True))
    assert requests(later[0]).isdisjoint(requests(later[1]))
    write(path, answered_again)
    with pytest.raises(DataError, match=r"the first 60 rows .* have changed since the run began"):
        build(path, prepared=pinned)


def test_columns_may_have_other_names_and_one_may_decide_the_side(build, tmp_path):
    rows = [{"q": f"q{n}", "a": "a", "author": n % 20} for n in range(100)]
    path = write(tmp_path / "rows.jsonl", rows)
    sides = build(path, prepared=prepare(path, prompt="q", completion="a", split_by="author"))
    train, val = ({data.raw(n)["author"] for n in range(len(data))} for data in sides)
    assert train and val and train.isdisjoint(val)


@pytest.mark.parametrize("rows", range(2, 7))
def test_a_few_rows_are_enough_to_try(build, tmp_path, rows):
    assert all(map(len, build(write_examples(tmp_path / "rows.jsonl", rows=rows))))


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "a"}, "completion is missing or empty"),
        ({"prompt": " ", "completion": "b"}, "prompt is missing or empty"),
        ({"prompt": "a", "completion": {"b": 1}}, "completion should be text"),
        ({"prompt": "\ud83d", "completion": "b"}, "prompt should be text"),
        ({"question": "a"}, "and this one has 'question'"),
        ({"text": "a"}, "this row has text, but the first has prompt and completion"),
        ({"messages": "hello"}, "messages should be a list"),
        ({"messages": [{"from": "human", "value": "a"}]}, "needs a role and a content"),
        ({"messages": [{"role": "bot", "content": "a"}]}, "has the role 'bot'"),
        (chat("a"), "has no answer of the assistant's"),
        (chat("a", ""), "ends with an answer that has no text"),
        ([1, 2], "each line must be one JSON object"),
    ],
)
def test_a_bad_row_is_named_by_its_line(tmp_path, row, message):
    path = write(tmp_path / "rows.jsonl", [*examples(rows=2), row])
    with pytest.raises(DataError, match=rf"rows\.jsonl:3: .*{re.escape(message)}"):
        prepare(path)
