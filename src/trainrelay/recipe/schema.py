"""Every key of a recipe, with its type and default."""

from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator, model_validator

from trainrelay.recipe.export_formats import FORMATS, ONNX
from trainrelay.recipe.sections.base import Section, option
from trainrelay.recipe.sections.code import CodeConfig, FileOrTarget, TargetConfig
from trainrelay.recipe.sections.notify import NotifyConfig
from trainrelay.recipe.sections.optimize import Optimize
from trainrelay.recipe.sections.processor import ProcessorConfig
from trainrelay.recipe.sections.promote import PromoteConfig
from trainrelay.recipe.sections.retention import RetentionConfig
from trainrelay.recipe.sections.schedule import ScheduleConfig
from trainrelay.recipe.sections.slurm import SlurmConfig
from trainrelay.recipe.sections.triggers import TriggerConfig
from trainrelay.recipe.sections.values import (
    AS_TEXT,
    NO_BOOLEAN,
    ONE_OR_MANY,
    UNIQUE,
    Amount,
    Count,
    ImportPath,
    Name,
    NonNegative,
    Positive,
    Share,
    matching,
)
from trainrelay.recipe.sections.warm_start import WarmStartConfig


def _choice_of_checkpoint(value: Any) -> str | int:
    if value in ("best", "latest", "every") or (type(value) is int and value >= 0):
        return value  # type: ignore[no-any-return]
    raise ValueError("should be best, latest, every or a step")


_Folder = BeforeValidator(lambda value: {"folder": value} if isinstance(value, str) else value)
CheckpointChoice = Annotated[str | int, PlainValidator(_choice_of_checkpoint, str | int)]
if TYPE_CHECKING:
    Format = str
else:
    Format = Literal[tuple(FORMATS)]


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
    test: CodeConfig | None = option(None, "Decides promotions, and never picks a checkpoint.")
    prepare: TargetConfig | None = option(None, "Runs once; its result is $data.KEY.")
    batch_size: Positive = option(32, "Samples per optimizer step.")
    val_batch_size: Positive | None = None
    workers: Count = option(0, "Loader processes.")
    open_shards: Count = option(16, "How many of a stream's shards are read at once.")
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
    device: Annotated[str, matching(r"auto|cpu|cuda(:\d+)?", "auto, cpu, cuda or cuda:N")] = "auto"
    precision: Literal["fp32", "bf16", "fp16"] = "fp32"
    accumulate: Positive = option(1, "Micro-batches per step.")
    local_loss: bool = option(False, "Accept a loss that changes when the batch is cut.")
    clip_norm: Amount | None = None
    ema: Annotated[EmaConfig | None, BeforeValidator(_short_ema)] = None
    freeze: Annotated[list[Annotated[str, AS_TEXT]], ONE_OR_MANY] = []
    compile: bool | dict[str, Any] = option(False, "Or torch.compile's arguments.")
    channels_last: bool = False
    deterministic: bool = False
    hooks: Annotated[list[CodeConfig], ONE_OR_MANY] = []
    processes: Positive = option(1, "One for each GPU.")
    strategy: Literal["ddp", "fsdp"] = option(
        "ddp", "fsdp shards the model and the optimizer over the processes."
    )
    engine: Literal["torchrun", "ray", "slurm"] = option(
        "torchrun", "What starts the processes: on this machine, or a cluster."
    )
    slurm: SlurmConfig = option(SlurmConfig(), "What each job asks for, with engine: slurm.")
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


class ExportConfig(Section):
    checkpoints: Annotated[list[CheckpointChoice], Field(min_length=1), ONE_OR_MANY, UNIQUE] = [
        "best"
    ]
    formats: Annotated[list[Format], ONE_OR_MANY, UNIQUE] = option([ONNX.name], "Empty: no export.")
    prepare: TargetConfig | None = option(None, "Gets the model, and returns what to export.")
    generation: bool = option(False, "Export a causal language model with its cache, to generate.")
    opset: Annotated[int, NO_BOOLEAN, Field(ge=11)] = 18
    fp16: bool = False
    optimize: Optimize = option(None, "Ship the fastest or smallest file that keeps the metric.")
    provider: Literal["auto", "cuda", "cpu"] = "auto"
    batch_size: Literal[1] | None = option(None, "1, for a model that serves no more.")
    dynamic: dict[str, dict[int, Annotated[str, matching(r"[A-Za-z_]\w*", "a name")]]] = option(
        {}, "Per input, the names of axes that may vary: {image: {2: height}}."
    )
    input_names: Annotated[list[str], ONE_OR_MANY] | None = None
    output_names: Annotated[list[str], ONE_OR_MANY] | None = None
    tolerance: Share | None = option(None, "Error relative to an output's scale.")
    max_rows: Positive | None = option(None, "Check only this many rows.")
    allow_frozen: bool = option(False, "Ship a trace with an untested branch.")
    classes: list[Any] | None = None
    preprocessing: Any = None
    files: Annotated[list[FileOrTarget], ONE_OR_MANY] = []
    output: Annotated[OutputConfig | None, _Folder] = None


class Recipe(Section):
    """One stage of a run: the whole recipe, with the stage's keys merged in."""

    name: Name
    seed: Annotated[int, NO_BOOLEAN] = 0
    model: CodeConfig
    data: DataConfig
    objective: ObjectiveConfig = ObjectiveConfig()
    train: TrainConfig = TrainConfig()
    warm_start: WarmStartConfig | None = None
    monitor: MonitorConfig = MonitorConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    compete: bool = option(True, "False: this stage replaces the one before, even if it is worse.")
    processor: ProcessorConfig | None = None
    export: ExportConfig = ExportConfig()
    promote: PromoteConfig | None = None
    schedule: ScheduleConfig | None = None
    trigger: TriggerConfig = TriggerConfig()
    notify: NotifyConfig = NotifyConfig()
    retention: RetentionConfig = RetentionConfig()

    @property
    def trains(self) -> bool:
        """False for a recipe that only ships the weights of its `warm_start`."""
        given = self.train.model_fields_set
        running = {"device", "retries", "hang_timeout"}
        if "slurm" in given or self.train.engine == "slurm":  # These place the export too.
            running |= {"engine", "slurm"}
        only_running = bool(given) and given <= running
        return not self.warm_start or ("train" in self.model_fields_set and not only_running)

    @property
    def val_batch_size(self) -> int:
        """A metric may compare a batch's rows, so processes share out only a huge batch."""
        whole = self.data.batch_size
        return self.data.val_batch_size or min(whole, max(whole // self.train.processes, 256))
