import json

import pytest

from tests.tables.rows import read_table
from trainrelay.errors import DataError, UsageError
from trainrelay.tables.write import write_table


def test_text_does_not_become_a_formula(tmp_path):
    risky, plain = ["=1+1", " @A1", "+A1", "-A1", "\tx"], ["-1.5", "007", "a=b"]
    write_table(tmp_path / "t.csv", [{"=name": text, "n": -2} for text in risky + plain])
    expected = [f"'{text}" for text in risky] + plain
    assert list(read_table(tmp_path / "t.csv")) == [{"'=name": t, "n": "-2"} for t in expected]


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".jsonl", ".json", ".parquet"])
def test_columns_and_types_that_come_late_are_kept(tmp_path, suffix):
    early = {"id": 1, "value": 1, "boxes": []}
    late = {"id": "b\udce9", "value": 0.5, "boxes": [{"x": 1.5}], "note": "é"}
    rows = [{"error": "no", "value": float("nan")}, *[early] * 600, late]
    write_table(file := tmp_path / f"t{suffix}", rows, last="error")
    found = list(read_table(file))
    assert len(found) == len(rows) and found[0]["error"] == "no"
    boxes = found[-1]["boxes"]
    assert (json.loads(boxes) if isinstance(boxes, str) else boxes) == late["boxes"]
    assert (float(found[-1]["value"]), found[-1]["note"]) == (0.5, "é")
    assert "json" in suffix or list(found[0])[-1] == "error"
    assert "NaN" not in file.read_text(errors="replace")


@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".parquet"])
def test_a_failure_leaves_the_old_file_and_nothing_else(tmp_path, suffix):
    def rows():
        yield from [{"a": 1}] * 1000
        raise DataError("cut short")

    (file := tmp_path / f"t{suffix}").write_text("old")
    with pytest.raises(DataError):
        write_table(file, rows())
    assert list(tmp_path.iterdir()) == [file] and file.read_text() == "old"


def test_an_unknown_format_is_refused(tmp_path):
    with pytest.raises(UsageError, match=r"end its name with \.csv"):
        write_table(tmp_path / "t.xlsx", [])
