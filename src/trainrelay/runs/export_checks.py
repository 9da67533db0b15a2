"""Checks of `export` that need no model and no data, so that they fail before a run exists."""

import os
from pathlib import Path

from trainrelay.errors import RecipeError
from trainrelay.recipe.code.builder import Builder
from trainrelay.recipe.export_formats import ONNX
from trainrelay.recipe.load import LoadedRecipe
from trainrelay.recipe.schema import ExportConfig
from trainrelay.runs.extra_files import list_configured_files


def check_export_settings(builder: Builder) -> None:
    """This runs in a child process, since it may import ONNX Runtime."""
    settings = builder.recipe.export
    if not settings.formats:
        return
    list_configured_files(builder)
    if ONNX.name in settings.formats and settings.opset > ExportConfig().opset:
        _check_opset(builder, settings.opset)
    for key in ("input_names", "output_names"):
        names = getattr(settings, key) or []
        if twice := [name for name in names if names.count(name) > 1]:
            raise builder.error(("export", key), f" has {twice[0]} twice")


def check_output_folder(loaded: LoadedRecipe) -> None:
    """This check is separate, since `deploy` may run on a machine that cannot write there."""
    settings, key = loaded.recipe.export, ("export", "output")
    if settings.formats and settings.output:
        folder = loaded.folders[0] / Path(settings.output.folder).expanduser()
        nearest = next(each for each in (folder, *folder.parents) if os.path.lexists(each))
        if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
            problem = f"export.output: {nearest} is no folder to write to"
            raise RecipeError(f"{loaded.where(key)}: {problem}")


def _check_opset(builder: Builder, opset: int) -> None:
    import onnx

    newest = next(filter(_runtime_loads, range(onnx.defs.onnx_opset_version(), 0, -1)))
    if opset > newest:
        problem = f" is {opset}, but the installed ONNX and ONNX Runtime go up to {newest}"
        raise builder.error(("export", "opset"), problem)


def _runtime_loads(opset: int) -> bool:
    """ONNX Runtime has no call that says which opsets it knows."""
    import onnx.parser
    import onnxruntime

    graph = "probe (float[1] x) => (float[1] y) { y = Identity(x) }"
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : {opset}]> {graph}')
    try:
        onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    except Exception:  # its errors have no base class of their own
        return False
    return True
