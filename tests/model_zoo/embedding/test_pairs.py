"""The table of pairs, and its split."""

import random

import pandas as pd
import pytest

from tests.model_zoo.embedding.saved import pairs, write_pairs
from trainrelay.errors import DataError
from trainrelay.model_zoo.embedding.pairs import Pairs, PairTexts, prepare


def sides(path, **options):
    pins = prepare(path, **options)
    train, val = Pairs(path, pins["train"]), PairTexts(path, pins["val"])
    trained = {train[n][key].lower() for n in range(len(train)) for key in ("query", "positive")}
    return trained, {val[n]["text"].lower() for n in range(len(val))}


@pytest.mark.parametrize("seed", range(3))
def test_no_text_is_on_both_sides_or_changes_side_as_rows_are_added(tmp_path, seed):
    draw = random.Random(seed)
    words = [f"{draw.choice(['text', 'Text'])} {draw.randrange(400)}" for _ in range(1200)]
    rows = [{"query": a, "positive": b} for a, b in zip(words[::2], words[1::2], strict=True)]
    first = sides(write_pairs(tmp_path / "a.jsonl", rows[:200]), val_fraction=0.3)
    second = sides(write_pairs(tmp_path / "a.jsonl", rows), val_fraction=0.3)
    assert not second[0] & second[1]
    assert first[0] < second[0] and first[1] < second[1]
    assert 0.15 < len(second[1]) / len(second[0] | second[1]) < 0.45


def test_every_format_gives_the_same_pairs(tmp_path):
    expected = sides(write_pairs(tmp_path / "a.jsonl", [r | {"tags": [1]} for r in pairs(80)]))
    table = pd.DataFrame(pairs(80)).rename(columns={"query": "Query "})
    table.to_csv(tmp_path / "a.csv", sep=";", encoding="utf-8-sig", lineterminator="\r\n")
    table.to_parquet(tmp_path / "a.parquet")
    assert sides(tmp_path / "a.csv") == sides(tmp_path / "a.parquet") == expected


def test_a_run_keeps_to_its_rows(tmp_path):
    pins = prepare(path := write_pairs(tmp_path / "a.jsonl", pairs(80)))
    before = Pairs(path, pins["train"])
    write_pairs(path, pairs(120))
    after, tonight = Pairs(path, pins["train"]), prepare(path)
    assert (len(after), after.fingerprint()) == (len(before), before.fingerprint())
    assert tonight["digest"] != pins["digest"]
    assert Pairs(path, tonight["train"]).fingerprint() != before.fingerprint()
    write_pairs(path, pairs(120)[1:])
    with pytest.raises(DataError, match=r"the first 80 rows of .* have changed"):
        Pairs(path, pins["train"])


def test_a_ready_made_split_is_kept_and_its_overlap_is_told(tmp_path, caplog):
    write_pairs(tmp_path / "train.jsonl", pairs(40))
    write_pairs(tmp_path / "dev.jsonl", [*pairs(70)[39:], pairs(70)[40] | {"query": "again"}])
    val = PairTexts(tmp_path, prepare(tmp_path)["val"])
    assert "1 validation samples are also in training, such as row 1 of dev.jsonl" in caplog.text
    assert val.raw(2) == {"text": "find 1480", "input_type": "query", "shop": "0", "pair_group": 1}
    assert [val.raw(n)["pair_group"] for n in (3, 4, len(val) - 1)] == [1, 2, 1]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"query": "a", "positives": "b"}], "no column 'positive'.*did you mean positives"),
        ([*pairs(3), {"query": " ", "positive": "b"}], "a.jsonl:4: 'query' is empty"),
        ([{"query": "a", "positive": ["b", "c"]}], "a.jsonl:1: 'positive' should be one text"),
        ([row | {"positive": "same"} for row in pairs(50)], "leaves none of its 50 samples"),
    ],
)
def test_mistakes_are_named(tmp_path, rows, message):
    with pytest.raises(DataError, match=message):
        prepare(write_pairs(tmp_path / "a.jsonl", rows))
