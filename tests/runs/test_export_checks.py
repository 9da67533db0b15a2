"""What would stop the export is found before training."""

import pytest

from trainrelay.checkpoint.protocol.history import read_history
from trainrelay.errors import CodeError, RecipeError
from trainrelay.export.launch import try_export_settings
from trainrelay.recipe.load import load
from trainrelay.runs import lifecycle


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("export.opset=99", r"export\.opset is 99, but the installed ONNX and ONNX Runtime go up"),
        ("export.files=[gone.txt]", r"there is no file gone\.txt"),
        ("export.files=[model.onnx]", r"the name model\.onnx is taken"),
        ("export.files=[assets]", r"assets/link is no file"),
        ("export.files=[id_rsa]", r"id_rsa holds a private key"),
        ("export.output_names=[a,a]", r"export\.output_names has a twice"),
        ("export.output=id_rsa/out", r"id_rsa is no folder to write to"),
    ],
)
def test_an_export_that_cannot_work_is_refused_before_training(project, override, message):
    project.write("model.onnx", "")
    project.write("id_rsa", f"-----BEGIN PRIVATE KEY-----\n{'A' * 64}\n")
    project.write("assets/labels.txt", "a").with_name("link").symlink_to("nowhere")
    with pytest.raises(RecipeError, match=message):
        project.open(override)
    assert not project.store.search()


def test_an_opset_that_the_runtime_knows_is_accepted(project):
    assert project.open("export.opset=20").recipe.export.opset == 20


def test_a_recipe_is_deployed_from_a_machine_that_lacks_its_output_folder(project):
    assert lifecycle.check_code(load(project.recipe, ["export.output=tiny.py/out"])).snapshot


MINE = """
    import shutil
    from pathlib import Path
    import tiny

    def take_the_name(folder): (folder / "model.onnx").touch()
    def copy(folder, collate=None): shutil.copy("vocabulary.txt", folder)
    def trained_only(folder, model): raise ValueError
    def labels(): return {"classes": ["a", "b", "c"]}
    def rows():
        Path("vocabulary.txt").touch()
        return tiny.Points()
    class Hook: pass
"""
COPY = "export.files=[{target: 'mine:copy', args: {collate: $collate}}]"


@pytest.fixture
def tried(project, monkeypatch):
    project.write("mine.py", MINE)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")

    def tried(*overrides):
        context = project.open("data.prepare.target=mine:labels", "train.retries=0", *overrides)
        lifecycle.prepare_data(context)
        try_export_settings(context)
        return context

    return tried


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("export.fp16=true", r"export\.fp16: there is no GPU here"),
        ("export.provider=cuda", r"export\.provider: CUDA was asked for"),
        ("export.input_names=[a,b]", r"input_names should be 1 different"),
        ("export.dynamic={y: {1: n}}", r"the model has no input y"),
        ("export.checkpoints=22", r"has 22, but the last step is 21"),
        ("export.preprocessing={labels: $data.clases}", r"has no clases"),
        ("export.files=[{target: 'mine:take_the_name'}]", r"the name model\.onnx is taken"),
        (COPY, r"FileNotFoundError.*vocabulary\.txt"),
    ],
)
def test_what_needs_this_machine_or_the_data_is_tried_before_training(tried, override, message):
    with pytest.raises((RecipeError, CodeError), match=message):
        tried(override)


@pytest.mark.parametrize(
    "overrides",
    [
        ["export={fp16: true, provider: cpu, input_names: a, checkpoints: 21}"],
        ["export.files=[{target: 'mine:trained_only', args: {model: $model}}]"],
        [COPY, "data.train.target=mine:rows"],
        [COPY, "train.hooks=[{target: 'mine:Hook'}]"],
    ],
)
def test_what_may_work_after_training_is_not_refused(tried, overrides):
    assert not read_history(tried(*overrides).run).live
