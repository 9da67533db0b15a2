"""Every key of a recipe, with its type and default."""

import re
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator, model_validator

from trainrelay.recipe.export_formats import FORMATS, ONNX
from trainrelay.recipe.sections.base import Section, option
from trainrelay.recipe.sections.schedule import ScheduleConfig
from trainrelay.recipe.sections.triggers import TriggerConfig
from trainrelay.recipe.sections.warm_start import WarmStartConfig

# What `promote.require` may bound besides the objective's metrics.
FILE_FIGURES = {"latency_ms", "size_mb"}


def _no_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def _matching(pattern: str, expected: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(f"should be {expected}")
        return text

    return AfterValidator(check)


def _choice_of_checkpoint(value: Any) -> str | int:
    if value in ("best", "latest", "every") or (type(value) is int and value >= 0):
        return value  # type: ignore[no-any-return]
    raise ValueError("should be best, latest, every or a step")


_Number = BeforeValidator(_no_boolean)
_Listed = BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value])
_Text = BeforeValidator(lambda value: str(value) if type(value) is int else value)
_Folder = BeforeValidator(lambda value: {"folder": value} if isinstance(value, str) else value)
_Unique = AfterValidator(lambda values: list(dict.fromkeys(values)))
Count = Annotated[int, _Number, Field(ge=0)]
Positive = Annotated[int, _Number, Field(ge=1)]
Amount = Annotated[float, _Number, Field(gt=0)]
NonNegative = Annotated[float, _Number, Field(ge=0)]
Share = Annotated[float, _Number, Field(gt=0, lt=1)]
CheckpointChoice = Annotated[str | int, PlainValidator(_choice_of_checkpoint, str | int)]
ImportPath = Annotated[str, _matching(r"\w+(\.\w+)*:\w+(\.\w+)*", "written as module:name")]
# MLflow takes the name for a model and puts it in `models:/NAME@ALIAS`.
Name = Annotated[
    str,
    _Text,
    _matching(
        r"\w([^/\\:@%?#\x00-\x1f]{0,126}[^/\\:@%?#\s\x00-\x1f])?",
        "up to 128 characters that start with a letter or digit, without / \\ : @ % ? or #",
    ),
]
Alias = Annotated[
    str,
    _matching(
        r"(?i)(?!(latest|v\d+)$)[a-z0-9_-]{1,64}",
        "letters, digits, - and _, and neither latest nor v and a number",
    ),
]
if TYPE_CHECKING:
    Format = str
else:
    Format = Literal[tuple(FORMATS)]


class CodeConfig(Section):
    """`{target, args}`, which is called, or `{ref}`, which is only imported."""

    target: ImportPath | None = None
    ref: ImportPath | None = None
    args: dict[str, Any] = option({}, "Keyword arguments of the target.")

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if (self.target is None) == (self.ref is None):
            raise ValueError("needs either target: module:name or ref: module:name")
        if self.ref and self.args:
            raise ValueError("has args, but a ref is not called; use target")
        return self


class TargetConfig(Section):
    target: ImportPath
    args: dict[str, Any] = option({}, "Keyword arguments of the target.")


class ObjectiveConfig(TargetConfig):
    target: ImportPath = "trainrelay.model_zoo.objectives:Classification"


class OptimizerConfig(TargetConfig):
    target: ImportPath = "torch.optim:AdamW"


class SchedulerConfig(TargetConfig):
    interval: Literal["step", "epoch"] = "step"
    metric: str | None = option(None, "What a plateau scheduler watches.")


class DataConfig(Section):
    train: CodeConfig | None = None
    val: CodeConfig | None = None
    prepare: TargetConfig | None = option(None, "Runs once; its result is $data.KEY.")
    batch_size: Positive = option(32, "Samples per optimizer step.")
    val_batch_size: Positive | None = None
    workers: Count = option(0, "Loader processes.")
    collate: CodeConfig | None = None
    val_collate: CodeConfig | None = None
    sampler: CodeConfig | None = None
    drop_last: bool = False


class EmaConfig(Section):
    decay: Share = 0.999
    warmup: bool = option(True, "Start with a small decay that grows towards `decay`.")


def _short_ema(value: Any) -> Any:
    if isinstance(value, bool):
        return {} if value else None
    return {"decay": value} if isinstance(value, int | float) else value


class TrainConfig(Section):
    function: TargetConfig | None = option(None, "Replaces the built-in loop.")
    epochs: Positive | None = option(None, "10, unless steps is given.")
    steps: Positive | None = None
    optimizer: OptimizerConfig = OptimizerConfig()
    scheduler: SchedulerConfig | None = None
    device: Annotated[str, _matching(r"auto|cpu|cuda(:\d+)?", "auto, cpu, cuda or cuda:N")] = "auto"
    precision: Literal["fp32", "bf16", "fp16"] = "fp32"
    accumulate: Positive = option(1, "Micro-batches per step.")
    local_loss: bool = option(False, "Accept a loss that changes when the batch is cut.")
    clip_norm: Amount | None = None
    ema: Annotated[EmaConfig | None, BeforeValidator(_short_ema)] = None
    freeze: Annotated[list[Annotated[str, _Text]], _Listed] = []
    compile: bool | dict[str, Any] = option(False, "Or torch.compile's arguments.")
    channels_last: bool = False
    deterministic: bool = False
    hooks: Annotated[list[CodeConfig], _Listed] = []
    processes: Positive = option(1, "One for each GPU.")
    strategy: Literal["ddp", "fsdp"] = option(
        "ddp", "fsdp shards the model and the optimizer over the processes."
    )
    engine: Literal["torchrun", "ray"] = option(
        "torchrun", "What starts the processes: on this machine, or a cluster."
    )
    retries: Count = 3
    hang_timeout: Amount = option(1800, "Seconds without progress before a kill.")

    @model_validator(mode="after")
    def _one_length(self) -> Self:
        if self.epochs and self.steps:
            raise ValueError("takes epochs or steps, not both")
        return self

    @property
    def last_epoch(self) -> int | None:
        return None if self.steps else self.epochs or 10


class PeriodConfig(Section):
    steps: Positive | None = None
    epochs: Positive | None = None


class MonitorConfig(Section):
    metric: str | None = None
    mode: Literal["min", "max"] | None = None
    patience: Positive | None = option(None, "Validations without a new best.")
    every: PeriodConfig = PeriodConfig(epochs=1)


class CadenceConfig(PeriodConfig):
    seconds: Amount | None = None
    overhead: Share | None = option(None, "The share of time that saving may take.")


class KeepConfig(Section):
    last: Positive = 2
    best: Count = 1
    every: Positive | None = option(None, "Keep each multiple of this step for good.")


class CheckpointConfig(Section):
    every: CadenceConfig = CadenceConfig(overhead=0.02)
    keep: KeepConfig = KeepConfig()
    drop_optimizer: bool = option(False, "Once the run has finished.")
    overlap: bool = option(False, "Spend GPU memory so that a save overlaps the next steps.")
    weights_only: bool = option(
        True, "False: a trainer's files may hold any object, and so run code."
    )
    outage: NonNegative = option(600, "Seconds to wait for a store that does not answer.")


def _known_fields(template: str) -> str:
    try:
        template.format(name="", run="", step=0, format="")
    except (KeyError, IndexError, ValueError, AttributeError, TypeError):
        raise ValueError("may use only {name}, {run}, {step} and {format}") from None
    return template


class OutputConfig(Section):
    folder: str
    name: Annotated[str, AfterValidator(_known_fields)] = "{name}-step{step}-{run}"


def _file_or_target(value: Any) -> str | TargetConfig:
    return value if isinstance(value, str) else TargetConfig.model_validate(value)


class ExportConfig(Section):
    checkpoints: Annotated[list[CheckpointChoice], Field(min_length=1), _Listed, _Unique] = ["best"]
    formats: Annotated[list[Format], _Listed, _Unique] = option([ONNX.name], "Empty: no export.")
    prepare: TargetConfig | None = option(None, "Gets the model, and returns what to export.")
    opset: Annotated[int, _Number, Field(ge=11)] = 18
    fp16: bool = False
    provider: Literal["auto", "cuda", "cpu"] = "auto"
    batch_size: Literal[1] | None = option(None, "1, for a model that serves no more.")
    dynamic: dict[str, dict[int, Annotated[str, _matching(r"[A-Za-z_]\w*", "a name")]]] = option(
        {}, "Per input, the names of axes that may vary: {image: {2: height}}."
    )
    input_names: Annotated[list[str], _Listed] | None = None
    output_names: Annotated[list[str], _Listed] | None = None
    tolerance: Share | None = option(None, "Error relative to an output's scale.")
    max_rows: Positive | None = option(None, "Check only this many rows.")
    allow_frozen: bool = option(False, "Ship a trace with an untested branch.")
    classes: list[Any] | None = None
    preprocessing: Any = None
    files: Annotated[
        list[Annotated[str | TargetConfig, BeforeValidator(_file_or_target)]], _Listed
    ] = []
    output: Annotated[OutputConfig | None, _Folder] = None


class BoundsConfig(Section):
    min: Annotated[float, _Number] | None = None
    max: Annotated[float, _Number] | None = None


class PromoteConfig(Section):
    model: Name | None = option(None, "The registered model; by default `name`.")
    alias: Alias = "champion"
    require: dict[str, BoundsConfig] = option({}, "Metrics, latency_ms and size_mb.")
    min_gain: NonNegative = 0
    approval: bool = option(False, "Wait for a yes in Prefect's UI.")


class Recipe(Section):
    """One stage of a run: the whole recipe, with the stage's keys merged in."""

    name: Name
    seed: Annotated[int, _Number] = 0
    model: CodeConfig
    data: DataConfig
    objective: ObjectiveConfig = ObjectiveConfig()
    train: TrainConfig = TrainConfig()
    warm_start: WarmStartConfig | None = None
    monitor: MonitorConfig = MonitorConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    compete: bool = option(True, "False: this stage replaces the one before, even if it is worse.")
    export: ExportConfig = ExportConfig()
    promote: PromoteConfig | None = None
    schedule: ScheduleConfig | None = None
    trigger: TriggerConfig = TriggerConfig()

    @property
    def trains(self) -> bool:
        """False for a recipe that only ships the weights of its `warm_start`."""
        given = self.train.model_fields_set
        only_running = bool(given) and given <= {"device", "retries", "hang_timeout"}
        return not self.warm_start or ("train" in self.model_fields_set and not only_running)

    @property
    def val_batch_size(self) -> int:
        """A metric may compare a batch's rows, so processes share out only a huge batch."""
        whole = self.data.batch_size
        return self.data.val_batch_size or min(whole, max(whole // self.train.processes, 256))
