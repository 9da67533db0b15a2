"""The rules that involve more than one key of a recipe."""

from collections.abc import Iterator

from trainrelay.recipe.export_formats import ONNX
from trainrelay.recipe.reader import KeyPath, leaves
from trainrelay.recipe.schema import Recipe
from trainrelay.recipe.sections.code import CodeConfig
from trainrelay.recipe.sections.processor import ProcessorConfig, takes_processor


def find_conflicts(recipe: Recipe) -> Iterator[tuple[KeyPath, str]]:
    """The keys that are valid alone, but not together with the others."""
    data, export = recipe.data, recipe.export
    if "train" not in recipe.model_fields_set and not recipe.warm_start:
        yield ("train",), "is missing; a recipe needs train, warm_start or both"
    loops = recipe.trains and not recipe.train.function
    if data.train is None and (loops or data.val is None):
        yield ("data", "train" if loops else "val"), "is missing"
    if recipe.train.processes > 1:
        yield from _conflicts_with_processes(recipe)
    if recipe.train.engine == "slurm":
        yield from _conflicts_with_slurm(recipe)
    if recipe.train.function:
        yield from _conflicts_with_function(recipe)
    if recipe.processor:
        yield from _conflicts_with_processor(recipe, recipe.processor)
    for key in ("state", "optional"):
        if getattr(recipe.warm_start, key, False) and not recipe.trains:
            yield ("warm_start", key), "needs train"
    if recipe.train.accumulate > data.batch_size:
        yield ("train", "accumulate"), f"is more than the {data.batch_size} samples of a step"
    if data.val is None and recipe.monitor.model_fields_set:
        yield ("monitor",), "needs data.val"
    if data.test and data.val is None:
        yield ("data", "test"), "needs data.val; call a single held-out set data.val"
    if recipe.promote and ONNX.name not in export.formats:
        yield ("promote",), "needs onnx among export.formats; add it, or set promote to null"
    if export.fp16 and ONNX.name not in export.formats:
        yield ("export", "fp16"), "applies to onnx, which is not among export.formats"
    if export.optimize and export.fp16:
        yield ("export", "optimize"), "cannot go with export.fp16; on CUDA it tries fp16 itself"
    if export.optimize and export.formats and ONNX.name not in export.formats:
        yield ("export", "optimize"), "applies to onnx, which is not among export.formats"
    if export.optimize and data.val is None:
        yield ("export", "optimize"), "needs data.val, to measure what a candidate loses"
    if export.generation and set(export.formats) - {ONNX.name}:
        yield ("export", "formats"), "can only be onnx with export.generation"
    for key in ("batch_size", "dynamic", "input_names", "output_names"):
        if export.generation and getattr(export, key):
            yield ("export", key), "cannot go with export.generation, whose signature is fixed"
    several = len(export.checkpoints) > 1 or "every" in export.checkpoints
    if export.output and several and "{step" not in export.output.name:
        yield ("export", "output", "name"), "needs {step}, since several checkpoints are exported"


def _conflicts_with_processes(recipe: Recipe) -> Iterator[tuple[KeyPath, str]]:
    train, size = recipe.train, recipe.data.batch_size
    if train.function:
        yield ("train", "processes"), "should be 1 with train.function, which has its own loop"
    if train.accumulate <= size < train.processes * train.accumulate:
        times = "times train.accumulate " if train.accumulate > 1 else ""
        problem = f"{times}is more than the {size} samples of a step, which the processes share"
        yield ("train", "processes"), problem
    if ":" in train.device:
        problem = "names one GPU for several processes; use cuda, and set CUDA_VISIBLE_DEVICES"
        yield ("train", "device"), problem
    if train.strategy == "fsdp" and recipe.warm_start and recipe.warm_start.state:
        problem = "needs train.strategy: ddp until the first checkpoint; fsdp can resume from there"
        yield ("warm_start", "state"), problem


def _conflicts_with_slurm(recipe: Recipe) -> Iterator[tuple[KeyPath, str]]:
    train, gpus = recipe.train, recipe.train.slurm.gpus_per_node
    nodes = train.slurm.nodes_for(train.processes)
    if train.processes % nodes:
        problem = f"should be a multiple of the job's {nodes} nodes, so that each runs as many"
        yield ("train", "processes"), problem
    elif train.device != "cpu" and 0 < gpus < train.processes // nodes:
        problem = f"is more than the {nodes * gpus} GPUs that train.slurm asks for"
        yield ("train", "processes"), f"{problem}, and each process needs its own"


def _conflicts_with_processor(
    recipe: Recipe, processor: ProcessorConfig
) -> Iterator[tuple[KeyPath, str]]:
    users = [
        key for key, code in recipe.data if isinstance(code, CodeConfig) and takes_processor(code)
    ]
    for path, value in leaves(processor.model_dump(), ("processor",)) if users else ():
        if str(value).partition(".")[0] in ("$dataset", "$collate"):
            yield path, f"cannot be {value}, since data.{users[0]} takes $processor; use $data.KEY"


def _conflicts_with_function(recipe: Recipe) -> Iterator[tuple[KeyPath, str]]:
    still_apply = {"function", "device", "deterministic", "retries", "hang_timeout"}
    still_apply |= {"processes", "engine", "slurm"}
    unused: list[KeyPath] = [("train", key) for key in recipe.train.model_fields_set - still_apply]
    unused += [("data", key) for key in recipe.data.model_fields_set & {"sampler", "drop_last"}]
    unused += [("monitor", key) for key in recipe.monitor.model_fields_set & {"patience", "every"}]
    if recipe.warm_start and recipe.warm_start.state:
        unused.append(("warm_start", "state"))
    for path in sorted(unused):
        yield path, "is for the built-in loop, which train.function replaces; remove it"
    if not set(recipe.export.checkpoints) <= {"best", "latest"}:
        yield ("export", "checkpoints"), "should be best: only train.function's result is exported"
