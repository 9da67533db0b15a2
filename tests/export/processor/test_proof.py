import re

import pytest
import torch

from tests.export.processor import trained

FIVE_HUNDRED = "data.val.args.count=500", "data.val_batch_size=100"


def refusal(shipped):
    assert not shipped.passed and "processor" not in shipped.report
    return shipped.refusal("processor")["problem"]


def test_an_honest_table_processor_ships_and_answers_as_the_model_does(prove, answer):
    shipped = prove("Table", *FIVE_HUNDRED)
    info = shipped.metadata["processor"]
    assert info["fields"] == {"age": "number?", "visits": "integer", "plan": "string?"}
    assert info["prediction_fields"] == ["label", "score"]
    assert {"processor/served.py", "processor/processor.json"} < shipped.report["files"].keys()
    assert "500 rows" in shipped.text and "through its processor" in shipped.text

    [found] = answer(shipped, [{"visits": "7", "plan": "007", "other": 1}])
    chances = shipped.model(torch.tensor([0.0, 1, 1])).softmax(0).detach()
    label = trained.Customers.classes[chances.argmax()]
    assert found == {"label": label, "score": pytest.approx(chances.max().item(), abs=1e-6)}


@pytest.mark.parametrize(
    ("name", "overrides", "args"),
    [
        ("Pictures", [], {}),
        ("Words", [], {}),
        ("Words", [], {"pad_to": 16}),
        ("Words", [], {"pad_id": 9}),
        ("Table", [], {"threshold": 0.2}),
        ("Table", ["data.val.target=trained:some_customers"], {"mean": "$dataset.fitted.mean"}),
        ("Table", ["data.val.target=trained:CustomerStream"], {}),
    ],
)
def test_other_honest_processors_pass_with_the_defaults(prove, name, overrides, args):
    shipped = prove(name, *overrides, **args)
    assert shipped.metadata["processor"]["prediction_fields"] == ["label", "score"]


def test_a_segmenter_gives_a_mask_for_each_row(prove, answer):
    objective = (
        "objective={target: 'trainrelay.model_zoo.objectives:Segmentation', args: {classes: 3}}"
    )
    shipped = prove("Masks", "data.val.args.masks=true", objective)
    [found] = answer(shipped, [trained.Photos().raw(13)])
    assert found["mask"] == shipped.model(trained.Photos()[13][0]).argmax(0).tolist()


def test_a_detector_gets_one_image_a_call_and_gives_any_number_of_things(prove, answer):
    overrides = "data.val.args.size=0", "export.batch_size=1", "objective.target=trained:Detection"
    shipped, photos = prove("Boxes", *overrides, size=0), trained.Photos(size=0)
    found = [each["points"] for each in answer(shipped, map(photos.raw, range(4)))]
    assert found == [shipped.model(photos[i][0])["points"].tolist() for i in range(4)]
    assert len(set(map(len, found))) > 1
    ignoring_exif = refusal(prove("Boxes", *overrides, size=0, exif=False))
    assert "row 13, the input 'image' has the shape [3, 12, 14]" in ignoring_exif


NUMBER = r"-?[\d.e-]+"
OTHER_PIXEL = rf"the input 'input' has {NUMBER} at \[\d, \d, \d\] where the data set has {NUMBER}"


@pytest.mark.parametrize(
    ("name", "overrides", "args", "says"),
    [
        ("Pictures", [], {"resample": "BICUBIC"}, f"in row 0, {OTHER_PIXEL}"),
        ("Pictures", [], {"bgr": True}, f"in row 0, {OTHER_PIXEL}"),
        ("Pictures", [], {"exif": False}, f"in row 13, {OTHER_PIXEL}"),
        ("Pictures", [], {"size": 9}, r"in row 0, the input 'input' has the shape \[1, 3, 9, 9\]"),
        (
            "Words",
            [],
            {"longest": 10},
            r"row 17, the input 'ids' has the shape \[1, 10\] .* \[1, 12\]",
        ),
        (
            "Words",
            [],
            {"longest": 14},
            r"row 17, the input 'ids' has the shape \[1, 14\] .* \[1, 12\]",
        ),
        (
            "Table",
            FIVE_HUNDRED,
            {"fill": 39},
            r"row 203, the input 'input' has -0.08130\d* at \[0\] .* 0$",
        ),
        (
            "Table",
            [],
            {"by_batch": True},
            "row 0 depends on the others in its batch: the input 'input'",
        ),
        (
            "Table",
            ["data.collate.ref=trained:centre"],
            {"by_batch": True},
            "row 0 depends on the others in its batch: the input 'input'",
        ),
        ("Table", [], {"softmax_axis": 0}, "row 0 depends on the others .*postprocess reads"),
        ("Words", ["model.args.masks=false", "data.val_batch_size=1"], {}, "depends on the others"),
        (
            "Words",
            ["model.target=trained:FirstWord"],
            {"longest": 7},
            "the input 'ids' has the shape",
        ),
        ("Words", [], {"attends": False}, r"row 0, the input 'mask' has 0 at \[0\] where .* has 1"),
        ("Words", ["model.args.masks=false"], {}, "row 0 depends on the others .*output 'output'"),
        (
            "Table",
            [],
            {"classes": ["wasp", "bee", "ant"]},
            r"row \d+ gets the label '(wasp|ant)' when .* class [02], which is '(ant|wasp)'",
        ),
        ("Table", [], {"classes": ["x", "y", "z"]}, "row 0 gets the label '.', which is not among"),
        (
            "Table",
            [],
            {"classes": []},
            r"postprocess fails on rows 0 to 7: served.py:\d+: IndexError",
        ),
    ],
)
def test_a_wrong_processor_is_refused_with_the_row_and_the_input(
    prove, name, overrides, args, says
):
    problem = refusal(prove(name, *overrides, **args))
    assert re.search(says, problem), problem


@pytest.mark.parametrize(
    ("args", "says"),
    [
        ({"module": "torch"}, "it imports torch, which is not there"),
        ({"module": "trainrelay"}, "it imports trainrelay, which is not there"),
        ({"module": "tests.export.data"}, "it imports tests, which is not there"),
        ({"module": "beside"}, "it imports beside, which is not there"),
        ({"variable": "TRAINRELAY_HOME"}, "KeyError: 'TRAINRELAY_HOME'"),
        ({"exit": True}, "its process ended with the exit code 7"),
    ],
)
def test_it_runs_without_what_a_server_lacks(prove, tmp_path, monkeypatch, args, says):
    (tmp_path / "beside.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    assert says in refusal(prove("Needy", **args))


def test_a_wrong_name_for_an_output_is_answered_with_the_right_one(prove):
    advice = prove("ReadsLogits").refusal("processor")["advice"]
    assert advice.endswith("The model's outputs are named output")


def test_it_cannot_read_the_recipes_folder(prove, tmp_path):
    (tmp_path / "fitted.json").write_text("{}")
    problem = refusal(prove("FromFile", file=str(tmp_path / "fitted.json")))
    assert "fitted.json does not ship with the processor" in problem
