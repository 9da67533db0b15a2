import json

import pytest

from tests.model_zoo.samples import reviews
from trainrelay.errors import DataError
from trainrelay.model_zoo.text_table import TextTable, prepare

CLEAN = 'text,label\n"très bon, oui",good\n"a ""b""\nc; d",bad\nNA,bad\n'
ROWS = [("très bon, oui", "good"), ('a "b"\nc; d', "bad"), ("NA", "bad")]
JSON_LINES = "".join(json.dumps({"text": text, "label": label}) + "\n" for text, label in ROWS)


def read(folder, content, suffix=".csv"):
    for split in ("train", "val"):
        raw = content.encode() if isinstance(content, str) else content
        (folder / f"{split}{suffix}").write_bytes(raw)
    data = prepare(folder)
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
    ],
    ids=["clean", "windows", "semicolons", "title", "tabs", "json", "json-windows"],
)
def test_table_means_the_same_however_it_is_saved(tmp_path, suffix, content):
    assert read(tmp_path, content, suffix) == ROWS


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
    ],
    ids=range(18),
)
def test_bad_table_is_refused_with_its_line(tmp_path, suffix, content, message):
    with pytest.raises(DataError, match=f"train{suffix}{message}"):
        read(tmp_path, content, suffix)
