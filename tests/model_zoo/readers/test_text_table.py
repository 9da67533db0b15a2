import itertools
import json
import tracemalloc

import pytest

from tests.model_zoo.samples import reviews
from trainrelay.errors import DataError
from trainrelay.model_zoo import text_table
from trainrelay.model_zoo.text_table import TextTable, prepare
from trainrelay.tables import json_file

CLEAN = 'text,label\n"très bon, oui",good\n"a ""b""\nc; d",bad\nNA,bad\n'
ROWS = [("très bon, oui", "good"), ('a "b"\nc; d', "bad"), ("NA", "bad")]
JSON_LINES = "".join(json.dumps({"text": text, "label": label}) + "\n" for text, label in ROWS)
ARRAY = json.dumps([{"text": text, "label": label} for text, label in ROWS])
STRAY = [('"never again', "bad"), ("lovely", "good"), ('a screen of 15"', "good"), ("no", "bad")]


def unquoted(rows, delimiter="\t"):
    return "".join(delimiter.join(row) + "\n" for row in [("text", "label"), *rows])


def read(folder, content, suffix=".csv", **args):
    for split in ("train", "val"):
        raw = content.encode() if isinstance(content, str) else content
        (folder / f"{split}{suffix}").write_bytes(raw)
    data = prepare(folder, **args)
    table = TextTable(folder, data["train"], data["classes"])
    return [(text, table.classes[label]) for text, label in table]


def texts(path, data, split):
    return [text for text, _ in TextTable(path, data[split], data["classes"])]


@pytest.mark.parametrize(
    ("suffix", "content"),
    [
        (".csv", CLEAN),
        (".CSV", "\ufeff" + CLEAN.replace("\n", "\r\n")),
        (".csv", 'sep=;\nText; Label ;\ntrès bon, oui;good;\n;;\n"a ""b""\nc; d"; bad\nNA;bad'),
        (".csv", "Reviews, by text\n\n" + CLEAN + ",\n\ntext,label\n"),
        (".tsv", '\tlabel\ttext\n0\tgood\ttrès bon, oui\n1\tbad\t"a ""b""\nc; d"\n2\tbad\tNA\n'),
        (".jsonl", JSON_LINES),
        (".jsonl", "\ufeff" + JSON_LINES.replace("\n", "\r\n\r\n")),
        (".json", ARRAY),
        (".json", "\ufeff" + json.dumps(json.loads(ARRAY), indent=2).replace("\n", "\r\n")),
        (".json", "\n".join(json.dumps(row, indent=2) for row in json.loads(ARRAY))),
    ],
    ids=[
        "clean",
        "windows",
        "semicolons",
        "title",
        "tabs",
        "json",
        "json-windows",
        "array",
        "indented",
        "jq",
    ],
)
def test_table_means_the_same_however_it_is_saved(tmp_path, suffix, content):
    assert read(tmp_path, content, suffix) == ROWS


@pytest.mark.parametrize(
    ("suffix", "second"),
    [
        (".csv", "\ufeffText,Label\nfine,good\n"),
        (".csv", '\ufeff"text","label"\r\n"fine","good"\r\n'),
        (".csv", "\ufefflabel,id,text\ngood,1,fine\n"),
        (".csv", "\ufefffine,good\n"),
        (".jsonl", '\ufeff{"Label": "good", "Text": "fine"}'),
        (".json", '\ufeff[{"text": "fine", "label": "good"}]'),
    ],
)
def test_files_joined_end_to_end_are_one_table(tmp_path, suffix, second):
    first = {".csv": CLEAN, ".jsonl": JSON_LINES, ".json": ARRAY}[suffix]
    assert read(tmp_path, f"\ufeff{first}{second}", suffix) == [*ROWS, ("fine", "good")]


def test_json_is_the_same_wherever_a_chunk_ends(tmp_path, monkeypatch):
    others = {"id": -1.5e-7, "seen": [None, False, float("-inf")], "note": "\U0001f600"}
    content = json.dumps([others | row for row in json.loads(ARRAY)], indent=1)
    for size in range(1, 150):
        monkeypatch.setattr(json_file, "_CHUNK", size)
        assert read(tmp_path, content, ".json") == ROWS


@pytest.mark.parametrize(
    "rows",
    [
        STRAY,
        [('"Stop" he said', "bad"), ('"Fine"', "good")],
        [("fine", "good"), ('"never closed', "bad")],
        [('"a', "bad"), ("b", "rare"), ("c", "rare"), ("d", "rare"), ('e"', "good")],
    ],
)
@pytest.mark.parametrize("delimiter", ["\t", "|"])
def test_quotes_in_a_file_that_never_quotes_are_text(tmp_path, rows, delimiter):
    assert read(tmp_path, unquoted(rows, delimiter), ".tsv") == rows


def test_stray_quotes_are_found_when_the_label_comes_first(tmp_path):
    content = "label\ttext\n" + "".join(f"{label}\t{text}\n" for text, label in STRAY)
    assert read(tmp_path, content, ".tsv") == STRAY


def test_quotes_that_may_join_rows_of_a_csv_are_the_users_to_settle(tmp_path):
    content = unquoted(STRAY, ",")
    with pytest.raises(DataError, match=r"train\.csv:2: the quotes on lines 2 and 4"):
        read(tmp_path, content)
    assert read(tmp_path, content, quotes=False) == STRAY
    assert len(read(tmp_path, content, quotes=True)) == 2


def test_prose_with_a_comma_on_every_line_is_one_text(tmp_path):
    text = "Well, good\nOh, no\nOh, no\nOh, no\nthe end"
    assert read(tmp_path, f'{CLEAN}"{text}",bad\n') == [*ROWS, (text, "bad")]


def test_stray_quotes_are_found_among_rows_that_leave_out_a_last_cell(tmp_path):
    content = unquoted(STRAY).replace("label", "label\tnote")
    assert read(tmp_path, content, ".tsv") == STRAY


@pytest.mark.parametrize(
    "texts",
    [["one\ntwo,good\nthree"], ["so-so,good\nor not", *(f"line\n{n}" for n in range(100))]],
    ids=["among-its-lines", "among-many-texts"],
)
def test_line_that_looks_like_a_row_by_chance_stays_in_its_text(tmp_path, texts):
    content = CLEAN + "".join(f'"{text}",bad\n' for text in texts)
    assert read(tmp_path, content) == [*ROWS, *((text, "bad") for text in texts)]


def test_punctuation_marks_are_different_labels(tmp_path):
    assert read(tmp_path, "text\tlabel\na\t.\nb\t,\n", ".tsv") == [("a", "."), ("b", ",")]


def test_whole_last_row_needs_no_line_break(tmp_path):
    assert read(tmp_path, CLEAN + "odd,rare")[-1] == ("odd", "rare")
    assert read(tmp_path, CLEAN + "odd,go\n")[-1] == ("odd", "go")


def test_last_row_that_is_finished_during_a_run_stays_as_it_was(tmp_path):
    path = tmp_path / "a.csv"
    path.write_text("label,text\n" + "\n".join(f"{n % 2},film {n}" for n in range(20)))
    data = prepare(path, val_fraction=0.3)
    before = texts(path, data, "train") + texts(path, data, "val")
    path.write_text(path.read_text() + " was long\n")
    assert texts(path, data, "train") + texts(path, data, "val") == before


def test_text_repeated_in_other_case_or_spacing_joins_the_first(tmp_path):
    path = reviews(tmp_path / "a.csv")
    val = texts(path, prepare(path, val_fraction=0.3), "val")
    copies = [row.capitalize().replace(" ", "  ") for row in path.read_text().splitlines()[1:]]
    path.write_text(path.read_text() + "\n".join(copies))
    after = texts(path, prepare(path, val_fraction=0.3), "val")
    assert [" ".join(text.lower().split()) for text in after] == val * 2


def test_both_splits_share_one_pass_and_little_more_memory_than_the_file(tmp_path, monkeypatch):
    path = tmp_path / "a.csv"
    path.write_text(
        unquoted([(f"{n} \U0001f600" + " word" * 15, "ab"[n % 2]) for n in range(9999)])
    )
    passes, read_rows = [], text_table.read_rows
    monkeypatch.setattr(text_table, "read_rows", lambda *args: passes.append(1) or read_rows(*args))
    tracemalloc.start()
    data = prepare(path)
    splits = [TextTable(path, data[split], data["classes"]) for split in ("train", "val")]
    fingerprints = {split.fingerprint() for split in splits}
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (sum(map(len, splits)), len(fingerprints), len(passes)) == (9999, 2, 1)
    assert peak < 2.2 * path.stat().st_size


def test_long_text_and_unusual_line_separators_stay_whole(tmp_path):
    text = "a\u2028b" * 50_000
    assert read(tmp_path, f"text,label\n{text},x\nb,y")[0] == (text, "x")


def test_numbers_as_labels_keep_their_order(tmp_path):
    path = tmp_path / "a.jsonl"
    labels = [10, "9", 9.0, 2, "1.000000000000000000e+01"] * 5
    path.write_text("\n".join(json.dumps({"body": n, "y": y}) for n, y in enumerate(labels)))
    assert prepare(path, "body", "y", 0.5)["classes"] == ["2", "9", "10"]


def test_word_that_recurs_among_numbers_is_a_class(tmp_path):
    rows = read(tmp_path, "text,label\na,01\nb,3+\nc,3+\nd,1e5\ne,1.5")
    assert [label for _, label in rows] == ["01", "3+", "3+", "1e5", "1.5"]


def test_added_rows_are_left_out_and_never_move_old_ones(tmp_path):
    path = reviews(tmp_path / "a.csv", 40)
    before = prepare(path, val_fraction=0.3)
    train, val = texts(path, before, "train"), texts(path, before, "val")
    assert len({*train, *val}) == len(train) + len(val) == 40
    after = prepare(reviews(path, 80), val_fraction=0.3)
    assert texts(path, before, "val") == val == texts(path, after, "val")[: len(val)]


@pytest.mark.parametrize("row", [b"no label yet,", b'"half, writ', b"caf\xc3"])
def test_unfinished_row_at_the_end_does_not_stop_a_run_that_has_begun(tmp_path, row):
    path = reviews(tmp_path / "a.csv")
    data = prepare(path, val_fraction=0.3)
    before = texts(path, data, "train")
    path.write_bytes(path.read_bytes() + row)
    assert texts(path, data, "train") == before
    with pytest.raises(DataError, match=r"a\.csv:42"):
        prepare(path)


def test_two_files_for_one_split_are_refused(tmp_path):
    for name in ("train.csv", "train.tsv", "val.csv"):
        reviews(tmp_path / name)
    with pytest.raises(DataError, match=r"train\.csv and .*train\.tsv name the same split"):
        prepare(tmp_path)


def test_log_counts_the_splits_and_names_the_classes(tmp_path, caplog):
    path = reviews(tmp_path / "a.csv")
    with caplog.at_level("INFO", "trainrelay"):
        data = prepare(path, val_fraction=0.3)
        prepare(path, label="text", val_fraction=0.3)
    train, val = (len(texts(path, data, split)) for split in ("train", "val"))
    right, wrong = caplog.messages
    assert right.endswith(
        f"a.csv: {train} samples to train and {val} to validate, in 2 classes: 'bad', 'good'"
    )
    assert "in 40 classes: 'awful film 0', " in wrong
    assert wrong.endswith("', ...")


def test_edited_row_is_refused(tmp_path):
    path = reviews(tmp_path / "a.csv")
    data = prepare(path, val_fraction=0.3)
    path.write_text(path.read_text().replace("film 3,good", "film 3,bad"))
    with pytest.raises(DataError, match=r"first 40 rows of .*a\.csv have changed"):
        texts(path, data, "train")


def test_validation_file_uses_the_training_classes(tmp_path):
    reviews(tmp_path / "train.csv")
    (tmp_path / "val.csv").write_text("text,label\nnice,good\n")
    data = prepare(tmp_path)
    assert list(TextTable(tmp_path, data["val"], data["classes"])) == [("nice", 1)]
    (tmp_path / "val.csv").write_text("text,label\nnice,goood\n")
    with pytest.raises(DataError, match=r"val\.csv:2: .*did you mean good"):
        prepare(tmp_path)


@pytest.mark.parametrize(
    ("suffix", "content", "message"),
    [
        (".csv", "\n", " is empty"),
        (".csv", "text,label\n", " has a header but no rows"),
        (".csv", "text;labels\na;b", ":1: there is no column 'label'.*did you mean labels"),
        (".csv", "text,label,Label\na,b,c", ":1: there are two columns"),
        (".csv", CLEAN + "one, two,good", ":6: the header has 2 cells, but this row has 3"),
        (".csv", CLEAN + '"open,good\nnext,bad', ":6: a quote is out of place"),
        (".csv", CLEAN + "fine,", ":6: 'label' is empty"),
        (".csv", CLEAN + "fine,Good", ":6: the label 'Good' is 'good' on line 2"),
        (".csv", CLEAN + "fine,bad.", ":6: the label 'bad.' is 'bad' on line 3"),
        (".csv", "text,label\na,0\nb,1\nc,N/A", ":4: the label is 'N/A', but the others"),
        (".csv", "text,label\na,0\nb,about 1\nc,1", ":3: the label is 'about 1', but the others"),
        (".csv", CLEAN + "fine,#REF!", ":6: the label is a spreadsheet's error, #REF!"),
        (".jsonl", '{"text": "so \\ud83d", "label": 1}', r":1: 'text' holds half .*\\ud83d"),
        (".csv", CLEAN.encode("cp1252"), ":2: this is not UTF-8"),
        (".csv", "text,label\na,b", " has only the label 'b'"),
        (".jsonl", JSON_LINES + '{"text": "a"', ":4: each line must be one JSON object"),
        (".jsonl", JSON_LINES + '{"text": "a", "label": NaN}', ":4: 'label' is empty"),
        (".jsonl", '{"text": "a", "label": [1, 2]}', ":1: 'label' must be one value"),
        (".csv", CLEAN + "fine,goo", ":6: the last row seems half written.*start of 'good'"),
        (".csv", "text,label\na,1\nb,2\nTotal,3\n", ":4: the last row, 'Total', seems to sum up"),
        (".csv", "text,label\na,can't\nb,can\u2019t\n", ":3: the label .* is .* on line 2"),
        (".csv", CLEAN + "fin", ":6: the header has 2 cells.*half written"),
        (".csv", CLEAN + "fine,go" + "\0" * 9, ":6: the label holds zero bytes"),
        (".csv", CLEAN + "fine,go\u200bod\n", ":6: the label .* is 'good' on line 2"),
        (".csv", CLEAN + "fine,good\ufefftext,label\n", ":6: the header has 2 cells"),
        (".csv", CLEAN.encode() * 3000 + b"\xe9", ":15001: this is not UTF-8"),
        (".tsv", unquoted([('"a ""b"""', "bad"), *STRAY]), ":3: the quotes on lines 3 and 5"),
        (".tsv", unquoted(STRAY[:1]) + '"half', ":2: a quote is out of place"),
        (".json", ARRAY[:-1], ":1: the array has no closing"),
        (".json", ARRAY[:-9], r":1 \(record 3\): each line must be .* cannot be read"),
        (".json", '[\n{"text": "a", "label": 1},\n["b", 2]]', r":3 \(record 2\): each line"),
        (".json", "[]", " has no rows"),
    ],
    ids=itertools.count(),
)
def test_bad_table_is_refused_with_its_line(tmp_path, suffix, content, message):
    with pytest.raises(DataError, match=f"train{suffix}{message}"):
        read(tmp_path, content, suffix)
