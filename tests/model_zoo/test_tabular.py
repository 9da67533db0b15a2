"""The tabular recipe: what it makes of a table, and a whole run."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import default_collate

from tests.harness.project import assert_same_state
from trainrelay.artifact.model_artifact import ModelArtifact
from trainrelay.artifact.processor_runtime import Processor
from trainrelay.artifact.runner import OnnxRunner
from trainrelay.errors import DataError, RecipeError
from trainrelay.export import launch
from trainrelay.model_zoo.processors.tabular import LIMIT, Tabular
from trainrelay.model_zoo.tabular.data import TableRows, prepare
from trainrelay.model_zoo.tabular.model import TabM, objective


def customers(count=300):
    """Those on the free plan leave, and so do the young. The bill grows with the age."""
    columns = (np.random.default_rng(seed).random(count) for seed in range(3))
    age, plan, gap = columns
    age = (18 + 60 * age).round(1)
    plan = np.array(["free", "gold", "silver"])[(3 * plan).astype(int)]
    left = np.where((plan == "free") | (age < 30), "yes", "no")
    visits = np.where(gap < 0.1, np.nan, (gap * 40).round())
    return pd.DataFrame({"age": age, "plan": plan, "visits": visits, "left": left})


def saved(frame, folder, name="rows.csv", **options):
    frame.to_csv(folder / name, **{"index": False, **options})
    return folder / name


def tensors(path, prepared, split):
    data = TableRows(path, prepared, split)
    return {name: each.tolist() for name, each in default_collate(list(data)).items()}


def kinds(prepared):
    return {c["name"]: "category" if "categories" in c else "number" for c in prepared["columns"]}


def as_parquet(frame, folder):
    frame.to_parquet(folder / "rows.parquet")
    return folder / "rows.parquet"


def as_json_lines(frame, folder):
    frame.to_json(folder / "rows.jsonl", orient="records", lines=True)
    return folder / "rows.jsonl"


SAME_TABLE = {
    "parquet": as_parquet,
    "json lines": as_json_lines,
    "from R": lambda frame, folder: saved(frame, folder, na_rep="NA", quoting=2),
    "from Excel": lambda f, folder: saved(f, folder, sep=";", encoding="utf-8-sig", na_rep="#N/A"),
    "with an index": lambda frame, folder: saved(frame, folder, index=True),
    "with an index twice": lambda f, folder: saved(f.reset_index(names="Unnamed: 0"), folder),
    "padded": lambda frame, folder: saved(frame.assign(plan=frame.plan.str.title() + " "), folder),
}


@pytest.mark.parametrize("save", SAME_TABLE.values(), ids=SAME_TABLE)
def test_a_table_gives_the_same_tensors_however_it_was_saved(tmp_path, save):
    clean, other = saved(customers(), tmp_path, "clean.csv"), save(customers(), tmp_path)
    for split in ("train", "val"):
        expected = tensors(clean, prepare(clean, "left"), split)
        assert tensors(other, prepare(other, "left"), split) == expected


def test_columns_are_told_apart_and_those_that_teach_nothing_are_left_out(tmp_path):
    rows = np.arange(300)
    frame = customers().assign(
        customerId=1000 + 7 * rows,
        name=[f"person {n}" for n in rows],
        joined=[f"2024-01-{n % 28 + 1:02}" for n in rows],
        postcode=[f"0{n % 5}1" for n in rows],
        shop=rows % 4,
        paid=rows % 3 == 0,
        floor=[["1", "2", "3+"][n % 3] for n in rows],
        country="NO",
        empty=None,
        secret=rows % 7,
    )
    prepared = prepare(saved(frame, tmp_path), "LEFT", ignore="secret", categories=["shop"])
    assert kinds(prepared) == {
        **dict.fromkeys(["age", "visits"], "number"),
        **dict.fromkeys(["plan", "postcode", "shop", "paid", "floor"], "category"),
    }


@pytest.mark.parametrize(
    ("name", "cell", "kind"),
    [
        ("ticket", lambda n: f"PC {n}" if n % 25 == 0 else 3000 + n // 2, "category"),
        ("version", lambda n: f"4.{n % 3}.{n % 2}", "category"),
        ("shop_id", lambda n: 100 + n % 20, "category"),
        ("price", lambda n: "012" if n == 7 else n / 4, "number"),
        ("order_id", lambda n: None if n == 7 else 1000 + 3 * n, None),
        ("Invoice No", lambda n: 1000 + 3 * n, None),
        ("X", lambda n: 3 + n + n // 50, None),
    ],
)
def test_columns_of_real_tables_are_neither_refused_nor_misread(tmp_path, name, cell, kind):
    frame = customers().assign(**{name: list(map(cell, range(300)))})
    assert kinds(prepare(saved(frame, tmp_path), "left")).get(name) == kind


def test_amounts_stay_apart_where_most_are_zero(tmp_path):
    amounts = np.where(np.arange(300) % 5, 0, np.geomspace(10, 1000, 300))
    prepared = prepare(saved(customers()[["left"]].assign(paid=amounts), tmp_path), "left")
    processor = Tabular(prepared["columns"], prepared["target"])
    assert (np.diff(processor.scaled(np.array([[0.0], [50], [150], [500]]))[:, 0]) > 0.4).all()


def test_a_rare_huge_number_leaves_the_scale_finite(tmp_path):
    frame = customers()[["left"]].assign(level=np.where(np.arange(300) % 30, 0, 1e300))
    assert 1e298 < prepare(saved(frame, tmp_path), "left")["columns"][0]["scale"] < 1e300


def test_a_gap_among_categories_may_arrive_in_another_spelling(tmp_path):
    frame = customers()[["left"]].assign(alley=["NA", "None", "paved"] * 100)
    prepared = prepare(saved(frame, tmp_path), "left")
    processor = Tabular(prepared["columns"], prepared["target"])
    cells = ["NA", None, "?", "None", "other"]
    assert [processor.index("alley", cell) for cell in cells] == [1, 1, 1, 2, 0]


def test_scaling_and_vocabularies_know_only_the_training_rows(tmp_path):
    frame = customers().assign(person=[f"p{n}" for n in range(300)])
    before = prepare(path := saved(frame, tmp_path), "left", split_by="person")
    val = TableRows(path, before, "val")
    held = frame.person.isin([val.raw(index)["person"] for index in range(len(val))])
    frame.loc[held, ["age", "plan"]] = [1e6, "platinum"]
    after = prepare(saved(frame, tmp_path), "left", split_by="person")
    assert after["columns"] == before["columns"]
    assert after["columns"][0]["median"] == frame.age[~held].median()
    assert after["digest"] != before["digest"]


def test_rows_keep_their_side_as_the_table_grows_and_labels_are_corrected(tmp_path):
    def validation_ages(frame):
        val = TableRows(path := saved(frame, tmp_path), prepare(path, "left"), "val")
        return [val.raw(index)["age"] for index in range(len(val))]

    first = validation_ages(customers())
    assert 40 < len(first) < 80
    second = validation_ages(customers(400).assign(left=lambda frame: frame.left[::-1].values))
    assert second[: len(first)] == first


@pytest.mark.parametrize("ids", [range(300), [f"{n}-VHVEG" for n in range(300)]])
def test_rows_with_an_id_keep_their_side_when_cells_and_columns_change(tmp_path, ids):
    def validating(frame, **args):
        val = TableRows(path := saved(frame, tmp_path), prepare(path, "left", **args), "val")
        return {val.raw(index)["customerID"] for index in range(len(val))}

    frame = customers().assign(customerID=ids, spent=np.random.default_rng(9).random(300))
    first = validating(frame)
    assert 40 < len(first) < 80
    assert validating(frame.assign(age=frame.age + 1, region="north"), ignore="plan") == first
    twice = pd.concat([frame, frame.assign(customerID=[f"copy of {each}" for each in ids])])
    assert validating(twice) == first | {f"copy of {each}" for each in first}


def test_a_copy_stays_with_its_row_but_a_common_row_is_on_both_sides(tmp_path):
    def sides(frame):
        prepared = prepare(path := saved(frame, tmp_path), "left")
        sets = (TableRows(path, prepared, split) for split in ("train", "val"))
        return [{json.dumps(each.raw(index)) for index in range(len(each))} for each in sets]

    train, val = sides(pd.concat([customers(), customers()]))
    assert not train & val
    train, val = sides(customers()[["plan", "left"]])
    assert train == val


def test_a_run_reads_its_pinned_rows_whatever_is_added_but_not_if_they_change(tmp_path):
    prepared = prepare(path := saved(customers(), tmp_path), "left")
    before, text = tensors(path, prepared, "train"), path.read_text()
    path.write_text(text + '50,gold,3,no\n41,"sil')
    assert tensors(path, prepared, "train") == before
    path.write_text(text.replace("gold", "free", 1))
    with pytest.raises(DataError, match=r"the first 300 rows of .* have changed"):
        TableRows(path, prepared, "train")


@pytest.mark.parametrize(
    ("values", "task", "classes"),
    [
        ([10, 2, None], "auto", ["2", "10"]),
        ([True, False], "auto", ["false", "true"]),
        (["none", "mild"], "auto", ["mild", "none"]),
        ([0.5, 1.0], "auto", None),
        (list(range(20)), "auto", None),
        ([1, 2, 3], "regression", None),
        (list(range(20)), "classification", [str(n) for n in range(20)]),
    ],
)
def test_the_target_is_a_label_or_a_value(tmp_path, values, task, classes):
    frame = customers().assign(left=values * (300 // len(values)))
    prepared = prepare(path := saved(frame, tmp_path), "left", task)
    assert prepared["target"].get("classes") == classes
    counts = [len(TableRows(path, prepared, split)) for split in ("train", "val")]
    assert sum(counts) == frame.left.notna().sum()


@pytest.mark.parametrize(
    ("values", "classes"),
    [
        (["yes", "no", "NA", "None"], ["no", "yes"]),
        (["cat", "dog", "?", "#N/A", "NA"], ["cat", "dog"]),
        (["EU", "APAC", "NA"], ["APAC", "EU", "NA"]),
        ([f"{n:.18e}" for n in (0, 1, 12)], ["0", "1", "12"]),
    ],
)
def test_labels_are_told_from_gaps(tmp_path, values, classes):
    frame = customers().assign(left=values * (300 // len(values)))
    prepared = prepare(path := saved(frame, tmp_path), "left")
    assert prepared["target"]["classes"] == classes
    assert sum(len(TableRows(path, prepared, split)) for split in ("train", "val")) == (
        300 // len(values) * len(classes)
    )


def test_many_whole_numbers_are_classes_by_their_name_and_else_the_run_says_so(tmp_path, caplog):
    eleven = np.arange(300) % 11
    path = saved(customers().assign(vowel=eleven, vowel_class=eleven), tmp_path)
    assert len(prepare(path, "vowel_class")["target"]["classes"]) == 11
    assert "task: classification" not in caplog.text
    assert "classes" not in prepare(path, "vowel")["target"]
    assert "from 0 to 10" in caplog.text and "task: classification" in caplog.text


def test_a_class_with_too_few_rows_is_named(tmp_path, caplog):
    prepare(saved(with_cell(5, "left", "maybe"), tmp_path), "left")
    assert "no row of the class 'maybe'" in caplog.text


def test_a_label_that_was_cut_short_does_not_become_a_class(tmp_path):
    text = (path := saved(customers(), tmp_path)).read_text()
    path.write_text(text + "50,free,3,ye")
    with pytest.raises(DataError, match=r"rows.csv:302: the last row seems half written"):
        prepare(path, "left")
    path.write_text(text + "50,free,3,ye\n")
    assert "ye" in prepare(path, "left")["target"]["classes"]


def with_cell(row, column, value):
    frame = customers().astype(object)
    frame.loc[row, column] = value
    return frame


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (with_cell(5, "age", "4o"), r"rows.csv:7: 'age' has '4o', but its other cells are numbers"),
        (with_cell(5, "age", "inf"), r"rows.csv:7: 'age' has 'inf'"),
        (with_cell(5, "age", "41,5"), r"rows.csv:7: 'age' has '41,5', a number in a display"),
        (with_cell(5, "age", "$41"), r"rows.csv:7: 'age' has '\$41', a number in a display"),
        (with_cell(5, "age", "1.234,5 €"), r"'1.234,5 €', a number in a display"),
        (with_cell(5, "age", "12,34,567"), r"'12,34,567', a number in a display"),
        (with_cell(299, "plan", "Total"), r"rows.csv:301: the last row, 'Total', seems to sum"),
        (with_cell(5, "left", "Yes"), r"'left' has both 'Yes' and 'yes'"),
        (customers().assign(left="no"), r"only the label 'no'"),
        (customers().assign(left=None), r"no row has a value in 'left'"),
        (customers().rename(columns={"left": "lefts"}), r"no column 'left'; did you mean lefts"),
        (customers().assign(age=1, plan="a", visits=None), r"no column besides 'left'"),
        (customers().assign(left=lambda f: f.age * 1e40), r"rows.csv:2: .* limit of 1e\+30"),
        (customers()[:0], r"has no rows"),
    ],
)
def test_a_faulty_table_is_refused_with_its_cause(tmp_path, frame, message):
    with pytest.raises(DataError, match=message):
        prepare(saved(frame, tmp_path), "left")


def test_an_unknown_task_is_refused(tmp_path):
    with pytest.raises(RecipeError, match="did you mean regression"):
        prepare(saved(customers(), tmp_path), "left", task="regresion")


def test_gaps_outliers_and_unseen_categories_give_bounded_inputs(tmp_path):
    prepared = prepare(saved(customers(), tmp_path), "left")
    processor = Processor(Tabular(prepared["columns"], prepared["target"]))
    rows = [{"age": None, "plan": "unheard of"}, {"age": 1e308, "plan": " GOLD", "visits": "NA"}]
    inputs = processor.instance.preprocess([processor.read(row) for row in rows])
    assert inputs["numbers"].tolist() == [[0, 0, 1], [LIMIT, 0, 1]]
    assert inputs["categories"].tolist() == [[0], [2]]


@pytest.mark.parametrize("columns", [["age"], ["plan"]])
def test_a_table_of_one_kind_of_column_trains_every_parameter(tmp_path, columns):
    prepared = prepare(path := saved(customers()[[*columns, "left"]], tmp_path), "left")
    model = TabM(prepared["columns"], prepared["target"])
    batch = default_collate(list(TableRows(path, prepared, "train")))
    objective(prepared["target"]).loss(model, batch).backward()
    assert all(each.grad.any() for each in model.parameters())
    del batch["labels"]
    torch.testing.assert_close(model.eval()(**batch).exp().sum(1).mean(), torch.tensor(1.0))


def predictions(context, rows):
    (best,) = launch.chosen_checkpoints(context)
    export, report = launch.export(context, best, "onnx")
    assert export.passed, report["refusals"]
    artifact = ModelArtifact.open(context.run.files, export.folder)
    processor, names = artifact.load_processor(), [e["name"] for e in artifact.signature["inputs"]]
    runner = OnnxRunner(artifact.onnx_files()[0], names)
    return processor.predict(runner, [processor.read(row) for row in rows], artifact.signature)


@pytest.fixture
def tabular(project, monkeypatch):
    project.recipe = "tabular"
    monkeypatch.setenv("DATA", "rows.csv")
    return project


def test_the_recipe_survives_a_kill_and_names_its_answers(tabular, monkeypatch):
    monkeypatch.setenv("TARGET", "left")
    saved(customers(), tabular.root)
    short = ["train.epochs=10", "checkpoint.every={steps: 10}", "monitor.every={epochs: 5}"]
    kill = "train.hooks=[{target: trainrelay.model_zoo.faults:KillOnce, args: {step: 25}}]"
    calm, killed = tabular.train(*short, id="calm"), tabular.train(*short, kill, id="killed")
    assert_same_state(calm.run, killed.run)
    rows = [{"age": 60, "plan": "free"}, {"age": "60", "plan": "gold"}, {"age": 19, "plan": "new"}]
    assert [each["label"] for each in predictions(killed, rows)] == ["yes", "no", "yes"]


def test_the_recipe_predicts_a_value_in_the_tables_own_units(tabular, monkeypatch):
    monkeypatch.setenv("TARGET", "bill")
    saved(customers().assign(bill=lambda frame: 50_000 + 1000 * frame.age), tabular.root)
    context = tabular.train("train.epochs=10", "monitor.every={epochs: 5}")
    rows = [{"age": age, "plan": "gold", "visits": 20, "left": "no"} for age in (40, 65)]
    values = [each["value"] for each in predictions(context, rows)]
    assert values == pytest.approx([90_000, 115_000], abs=4000)
