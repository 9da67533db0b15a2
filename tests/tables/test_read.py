import csv
import datetime
import decimal
import json

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.tables.rows import read_table
from trainrelay.errors import DataError
from trainrelay.tables import csv_file, json_file
from trainrelay.tables.read import open_table

ROWS = [{"code": "007", "land": "NA"}, {"code": "", "land": "Côte d'Ivoire"}]
CLEAN = "code,land\n007,NA\n,Côte d'Ivoire\n"


def rows_of(folder, name, content, expected=("code", "land")):
    """Each row's cells, or else its line and problem."""
    (file := folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    with open_table(file, expected) as table:
        return [f"{line}: {problem}" if problem else cells for line, cells, problem in table.rows]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ", "),
        "sep=;\n" + CLEAN.replace(",", ";"),
        "Customers, by land\n\n" + CLEAN,
        CLEAN.replace("code,land", "Code ,LAND"),
        CLEAN.replace("\n", ",,\n\n,,,\n"),
        CLEAN.replace("NA\n", "NA\n\ufeffcode,land\n"),
        ",code,land\n0,007,NA\n1,,Côte d'Ivoire",
    ],
)
def test_a_csv_file_gives_the_same_text_however_it_was_saved(tmp_path, content):
    assert rows_of(tmp_path, "t.csv", content) == ROWS


@pytest.mark.parametrize(
    "content",
    [
        "\n".join(map(json.dumps, ROWS)),
        "\ufeff" + "\r\n\r\n".join(json.dumps(row, ensure_ascii=False) for row in ROWS),
        json.dumps(ROWS, indent=2).replace("code", "Code"),
    ],
)
def test_json_may_be_lines_or_an_array(tmp_path, content):
    assert rows_of(tmp_path, "t.jsonl", content) == ROWS


@pytest.mark.parametrize(
    ("name", "line", "problem"),
    [
        ("t.csv", b"1,2,3", "the header has 2 cells, but this row has 3"),
        ("t.csv", b"1", "the header has 2 cells, but this row has 1"),
        ("t.csv", b'1,"open', "a quote is out of place"),
        ("t.csv", b"1,caf\xe9", "not UTF-8"),
        ("t.csv", b"1," + b"x" * 300, "too long"),
        ("t.jsonl", b'{"code": "1", "land": ', "cannot be read"),
        ("t.jsonl", b"[1, 2]", "must be one JSON object"),
        ("t.jsonl", b'{"code": "caf\xe9"}', "not UTF-8"),
        ("t.jsonl", b'{"code": "' + b"x" * 200_000 + b'"}', "too long"),
        ("t.jsonl", b"[" * 5000, "nested too deeply"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_row_spoils_no_other(tmp_path, monkeypatch, name, line, problem):
    for module in (csv_file, json_file):
        monkeypatch.setattr(module, "MAX_ROW_LENGTH", 100)
    good = [{"code": "1", "land": "a"}, {"code": "2", "land": "b"}, {"code": "3", "land": "c\nd"}]
    lines = [b"code,land\n1,a", line, b"2,b", b'3,"c\nd"']
    if name == "t.jsonl":
        lines = [json.dumps(row).encode() for row in good]
        lines[:1] = [b"\n" + lines[0], line]
    found = rows_of(tmp_path, name, b"\n".join(lines))
    assert found.pop(1).startswith("3: ") and found == good
    with pytest.raises(DataError, match=f"{name}:3: .*{problem}"):
        list(read_table(tmp_path / name))


def test_quotes_may_be_only_text_in_tsv(tmp_path):
    lands = ['"Great" land', '"it begins', 'it ends"', "plain"]
    content = "code\tland\n" + "".join(f"1\t{land}\n" for land in lands)
    assert [row["land"] for row in rows_of(tmp_path, "t.tsv", content)] == lands


def test_an_empty_cell_in_the_only_column_is_a_row(tmp_path):
    found = rows_of(tmp_path, "t.csv", 'code\n1\n""\n\ncode\n')
    assert found == [{"code": "1"}, {"code": ""}, {"code": "code"}]


@pytest.mark.parametrize(
    ("name", "content", "problem"),
    [
        ("t.csv", b"\n", "is empty"),
        ("t.csv", CLEAN.encode("utf-16"), "not UTF-8"),
        ("t.csv", b"code,land,land\n", "two columns named 'land'"),
        ("t.parquet", b"code,land\n", "as Parquet"),
    ],
)
def test_a_file_that_is_no_table_is_refused(tmp_path, name, content, problem):
    with pytest.raises(DataError, match=problem):
        rows_of(tmp_path, name, content)


def test_parquet_keeps_its_types_but_dates_and_decimals_become_text(tmp_path):
    day, price = datetime.date(2026, 1, 2), decimal.Decimal("1.50")
    columns = {"Code": [7, None], "day": [day, None], "price": [price, None], "image": [b"x", b""]}
    table = pyarrow.table({**columns, "__index_level_0__": [4, 9]})
    pyarrow.parquet.write_table(table, tmp_path / "t.parquet")
    assert list(read_table(tmp_path / "t.parquet", ["code"])) == [
        {"code": 7, "day": "2026-01-02", "price": "1.50", "image": b"x"},
        {"code": None, "day": None, "price": None, "image": b""},
    ]


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(st.text('a ,;|"\né'), max_size=5), st.sampled_from(",;\t|"))
def test_what_the_csv_module_writes_comes_back(tmp_path_factory, texts, delimiter):
    rows = [{"code": str(number), "land": text} for number, text in enumerate(texts)]
    with (file := tmp_path_factory.getbasetemp() / "any.csv").open("w", newline="") as out:
        writer = csv.DictWriter(out, ["code", "land"], delimiter=delimiter)
        writer.writeheader()
        writer.writerows(rows)
    assert list(read_table(file, ["code"])) == rows
