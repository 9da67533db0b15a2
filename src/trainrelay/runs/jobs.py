"""The parts of opening a run that need the user's code. They run in child processes."""

from typing import Any

# A run's first job starts before the fork server has imported this, which takes seconds. Most
# objectives need it, so the child would import it, and the fork server would do so again.
import torchmetrics  # noqa: F401

from trainrelay.errors import suggestion
from trainrelay.recipe.code import importer
from trainrelay.recipe.code.builder import Builder, enter_folders
from trainrelay.recipe.code.code_files import with_imports
from trainrelay.recipe.export_formats import ONNX
from trainrelay.recipe.load import LoadedRecipe
from trainrelay.recipe.reader import KeyPath
from trainrelay.recipe.schema import ExportConfig
from trainrelay.recipe.sections.promote import FILE_FIGURES, TEXT_FIGURES
from trainrelay.reproducibility.seeding import reseed
from trainrelay.runs.context import RunContext
from trainrelay.runs.extra_files import list_configured_files
from trainrelay.runs.pinned import prepared
from trainrelay.runs.processor_package import check_processor


def check_code(loaded: LoadedRecipe, snapshot: dict[str, bytes]) -> dict[str, bytes]:
    """Imports from `snapshot`, or else from disk. Returns all the files that the recipe needs."""
    enter_folders(loaded.folders)
    importer.install(snapshot, loaded.folders)
    for stage in loaded.stages:
        builder = Builder(loaded, stage)
        builder.check()
        _check_objective(builder)
        _check_metric_names(builder)
    _check_export_settings(builder)
    if builder.recipe.processor and builder.recipe.export.formats:
        check_processor(builder)
    return with_imports(snapshot, loaded.folders)


def prepare(context: RunContext) -> tuple[Any, dict[str, bytes]]:
    """Its result, and those of the run's Python files that it has generated anew."""
    context.set_up_child()
    generated = importer.follow_writes()
    builder = Builder(context.loaded, context.loaded.stages[0])
    reseed(builder.recipe.seed, "prepare")
    return prepared.as_json(builder, builder.build("data", "prepare")), generated()


def _check_objective(builder: Builder) -> None:
    made_by = builder.import_object(builder.recipe.objective.target, ("objective", "target"))
    if not isinstance(made_by, type):
        return
    embeds = hasattr(made_by, "whole_batch_loss")
    if embeds and hasattr(made_by, "loss"):
        problem = " has whole_batch_loss, so its method loss would never be called; keep one"
        raise builder.error(("objective",), problem)
    for method in ("inputs", "embed" if embeds else "loss", "metrics", "score"):
        if not hasattr(made_by, method):
            hint = suggestion(method, dir(made_by))
            raise builder.error(("objective",), f" has no method {method}{hint}")


def _check_metric_names(builder: Builder) -> None:
    """So that a misspelt requirement is not found after a day of training."""
    recipe = builder.recipe
    promote = recipe.promote if builder.stage is builder.loaded.stages[-1] else None
    required = promote.require.keys() - FILE_FIGURES if promote else ()
    if recipe.export.generation:
        for name in sorted(set(required) - set(TEXT_FIGURES)):
            problem = f": a model that generates is scored on {', '.join(TEXT_FIGURES)}"
            raise builder.error(("promote", "require", name), problem)
        required = ()
    wanted: dict[KeyPath, str] = {("promote", "require", name): name for name in required}
    if recipe.monitor.metric:
        wanted["monitor", "metric"] = recipe.monitor.metric
    if not wanted or "$" in str(recipe.objective.args):
        return
    names: list[str] = []
    for name, metric in builder.build("objective").metrics().items():
        try:
            value = metric.compute()
        except Exception:  # it has seen no data, and may give several values once it has
            return
        names += value if isinstance(value, dict) else [name]
    for path, name in wanted.items():
        if name not in names:
            raise builder.error(path, f": the objective has no {name}{suggestion(name, names)}")


def _check_export_settings(builder: Builder) -> None:
    """These checks need no model and no data, so they fail before a run exists."""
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
