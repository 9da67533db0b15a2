import gc
import json
import os
import pty
import re
import subprocess
import sys
import textwrap
import tracemalloc
from pathlib import Path

import pytest

from tests.released import homes
from tests.serving.versions import IMAGE
from tests.tables.rows import read_table
from trainrelay.cli.commands.predict import predict
from trainrelay.errors import Damaged, DataError, TrainrelayError, UsageError
from trainrelay.serving import inputs
from trainrelay.tables.write import write_table

PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}


@pytest.fixture(autouse=True)
def in_this_process(monkeypatch, caplog):
    """The command takes over the log and the collector, as a process of its own may."""
    monkeypatch.setattr(gc, "freeze", lambda: None)
    monkeypatch.setattr(
        "trainrelay.cli.commands.predict.console_display", lambda: caplog.at_level(0, "trainrelay")
    )


def written(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)
    return Path(name)


def predictions(*paths, model="churn", **options):
    predict(model, *paths, output=Path("out.jsonl"), **options)
    return list(read_table(Path("out.jsonl")))


def values(rows):
    return [row["error"]["message"] if "error" in row else row["value"] for row in rows]


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".jsonl", ".parquet"])
def test_each_format_is_read_and_written_in_order(add_version, suffix):
    add_version()
    rows = [{"id": f"{n:03}", "age": n, "plan": "gold" if n % 2 else None} for n in range(40)]
    write_table(given := Path(f"in{suffix}"), rows)
    result = predict("churn", given, given, output=Path(f"out{suffix}"), keep=["id"])
    found = list(read_table(Path(result.data["output"])))
    expected = [(row["id"], 2 * (row["age"] + 100 * bool(row["plan"]))) for row in rows]
    assert [(row["id"], float(row["value"])) for row in found] == expected * 2
    assert (result.error, int(found[0]["batch"])) == (None, 17)


def test_the_model_is_a_name_an_alias_or_a_version(model, add_version):
    for factor in (2, 3, 4):
        add_version(factor, promote=factor == 3)
    model.set_alias("staging", 3)
    table = written("in.csv", "age\n1\n")
    for name, value in [("churn/1", 2), ("churn", 3), ("models:/churn@staging", 4)]:
        assert values(predictions(table, model=name)) == [value]
    for name, problem in [
        ("other", "no registered model other"),
        ("churn/9", "no version 9"),
        ("churn@stagin", "did you mean staging"),
        ("churn/x", "write NAME, NAME@ALIAS or NAME/VERSION"),
    ]:
        with pytest.raises(UsageError, match=problem):
            predictions(table, model=name)


def test_a_version_that_will_not_load_says_why(add_version):
    table = written("in.csv", "age\n1\n")
    add_version(code="import no_such_package")
    with pytest.raises(TrainrelayError, match=r"version 1 of churn.*no_such_package.*for pillow"):
        predictions(table)
    (add_version() / "processor/rows.py").write_text("open('ran', 'w')")
    with pytest.raises(Damaged, match=r"version 2 of churn: its processor/rows\.py is not the"):
        predictions(table)
    assert not Path("ran").exists()


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize("shape", [("batch", 1), (1, 1), (1,)])
def test_a_bad_row_spoils_no_other(add_version, shape):
    add_version(shape=shape)
    table = written("in.csv", "age,plan\n1,basic\nold,\n2,tin\n3\n,gold\n1e300,\n4,gold\n")
    assert values(predictions(table)) == [
        2,
        "in.csv:3: the field age should be a finite number, not 'old'",
        "in.csv:4: preprocess fails on the field plan: KeyError: 'tin'",
        "in.csv:5: the header has 2 cells, but this row has 1; put quotes around a text that "
        "holds ',' or a line break",
        "in.csv:6: the field age is missing or empty",
        "in.csv:7: the model's output is not finite; is a number too large?",
        208,
    ]


def test_texts_of_like_length_share_a_batch_and_keep_their_order(add_version):
    code = """
        Rows.preprocess = lambda _, rows: np.ones((len(rows), max(len(r["text"]) for r in rows)))
        Rows.postprocess = lambda _, out, rows: [r | {"value": out["y"].shape[1]} for r in rows]
    """
    add_version(fields={"text": "string"}, shape=("batch", "length"), code=textwrap.dedent(code))
    texts = ["aaaa", "b", "cccccc", "dd"] * 20
    table = written("in.csv", "\n".join(["text", '""', *texts]))
    bad, *found = predictions(table, batch_size=2)
    assert "error" in bad and [row["text"] for row in found] == texts
    assert sum(values(found)) < 1.05 * len("".join(texts))


def test_files_and_folders_fill_the_bytes_field(add_version, monkeypatch):
    add_version(fields=IMAGE)
    monkeypatch.setattr(inputs, "MAX_FILE_BYTES", 10)
    files = {"a/b.jpg": "IMG1", "a/c/d.png": "IMG12", "a/e.txt": "notes", "a/f.jpg": "IMG" * 9}
    for name, text in (files | dict.fromkeys(["a/.x", "a/Thumbs.db", "a/labels.csv"], "")).items():
        written(name, text)
    Path("a/g.jpg").symlink_to("gone")
    found = predictions(written("z.jpg", "IMG"), Path("a"), written("t.csv", "image\nSU1H\n"))
    assert [row.get("file") for row in found] == ["z.jpg", *files, "a/g.jpg", None]
    *good, unreadable, large, gone, from_table = values(found)
    assert (good, from_table) == ([6, 8, 10], 6)
    assert (
        unreadable == "a/e.txt: preprocess fails on the field image: ValueError: this is no image"
    )
    assert "the limit for a file" in large and "No such file" in gone


def test_a_table_without_the_fields_is_refused_before_any_work(add_version, caplog):
    add_version()
    good = written("good.csv", "age,plans\n1,gold\n")
    for header, problem in [("a,b", "version 1 takes age, plan"), ("ages,plan", "mean ages")]:
        with pytest.raises(DataError, match=problem):
            predictions(good, written("bad.csv", f"{header}\n1,2\n"))
    with pytest.raises(UsageError, match="no column id"):
        predictions(good, keep=["id"])
    assert not Path("out.jsonl").exists() and not caplog.messages
    predictions(good, written("in.jsonl", '{"age": 1, "plane": "gold"}'))
    assert [each.rpartition(" ")[2] for each in caplog.messages] == ["plans?", "plane?"]


def test_a_row_of_misspelt_names_gets_no_answer(add_version):
    add_version(fields={"age": "number?", "plan": "string?"})
    found = predictions(written("in.jsonl", '{"agee": 1}\n{}\n'))
    assert values(found) == ["in.jsonl:1: the row has none of the fields age, plan", 0]


def test_a_kept_column_and_a_prediction_may_share_a_name(add_version):
    add_version()
    good, bad = predictions(written("in.csv", "age,label\n1,yes\nx,no\n"), keep=["label"])
    assert (good["input_label"], good["label"], bad["input_label"]) == ("yes", "times 2", "no")


def test_an_input_is_never_overwritten(add_version):
    add_version()
    table = written("tables/in.csv", "age\n1\n")
    Path("link.csv").symlink_to(table)
    for given, output in [(table, table), (table, Path("link.csv")), (table.parent, table)]:
        with pytest.raises(UsageError, match="is one of the inputs"):
            predict("churn", given, output=output)
    assert table.read_text() == "age\n1\n" and values(predictions(table.parent)) == [2]


def test_a_version_of_the_last_release_takes_tensors(project, empty_database):
    homes.unpack(homes.archives()[0], project.root, empty_database)
    one, short = predictions(written("in.csv", 'x\n"[1,2,3,4,5,6]"\n[1]\n'), model="tiny")
    assert len(one["output"]) == 3 and "shape [6], not [1]" in short["error"]["message"]
    with pytest.raises(
        DataError, match=r"has no processor, so it takes only tensors: x \[batch, 6"
    ):
        predictions(written("in.csv", "a,b\n1,2\n"), model="tiny")


@pytest.mark.parametrize("output", [None, "out.csv", "out.parquet"])
def test_memory_does_not_grow_with_the_rows(add_version, monkeypatch, output):
    add_version()

    def peak(rows):
        table = written("in.csv", "age,note\n" + f"1,{'x' * 1000}\n" * rows)
        with Path(os.devnull).open("w") as nowhere:
            monkeypatch.setattr(sys, "__stdout__", nowhere)
            tracemalloc.start()
            result = predict(
                "churn", table, output=output and Path(output), keep=["note"], json=True
            )
        assert result.data["rows"] == rows
        found = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return found

    peak(1)
    assert peak(6000) < peak(600) + 1e6


def test_the_command_prints_one_object_and_imports_neither_torch_nor_prefect(add_version, start):
    add_version()
    table = written("in.csv", "age\n" + "1\n" * 40 + "x\n")
    environment = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    process = start("predict", "churn", table, "--json", env=environment, **PIPES)
    out, err = process.communicate()
    result = json.loads(out)
    assert (process.returncode, result["model"], result["version"]) == (1, "churn", 1)
    assert values(result["predictions"])[:-1] == [2] * 40 and result["error"]["kind"] == "data"
    assert result["predictions"][-1]["error"]["kind"] == "field"
    imported = set(re.findall(r"\| +(\w+)$", err, re.MULTILINE))
    assert "onnxruntime" in imported and not imported & {"torch", "prefect", "onnx"}


def test_a_terminal_gets_a_bar_and_a_pipe_gets_json_lines(add_version, start):
    add_version()
    screen, terminal = pty.openpty()
    options = PIPES | {"stderr": terminal, "stdin": subprocess.PIPE}
    process = start("predict", "churn", "/dev/stdin", env=os.environ | {"TERM": "xterm"}, **options)
    out, _ = process.communicate("age,plan\n1,\n2,gold\n")
    assert (process.returncode, values(map(json.loads, out.splitlines()))) == (0, [2, 204])
    os.set_blocking(screen, False)
    assert re.search(rb"100%.* 2 rows", os.read(screen, 1 << 16))
    os.close(screen), os.close(terminal)
