"""What would stop the export is found before a run exists."""

import pytest

from trainrelay.errors import RecipeError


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
