"""The names of an artifact's files, and the keys of its two JSON files.

Both are stored formats. docs/export.md describes them.
"""

from typing import Any, NotRequired, TypedDict

from trainrelay.recipe.export_formats import FORMATS

METADATA, REPORT, WEIGHTS = "metadata.json", "report.json", "weights.safetensors"

RESERVED = {
    *(name for spec in FORMATS.values() for name in (*spec.files, spec.metadata_file)),
    *(METADATA, WEIGHTS, REPORT, "report.md"),
    *("MLmodel", "requirements.txt", "conda.yaml", "python_env.yaml"),
}
"""The names that an export or a version may use itself. Any other file is the recipe's."""

LOADER_FOLDER = "processor_loader"
"""In a version with a processor or for CUDA, it holds the code that MLflow imports."""

BATCH = "batch"
"""The name of the batch axis in a signature."""

Metrics = dict[str, float | None]
"""None stands for a value that is not finite, which JSON cannot hold."""


class TensorInfo(TypedDict):
    name: str
    dtype: str
    shape: list[int | str]
    """An axis that may have any size has a name in place of a number."""


class TensorSignature(TypedDict):
    inputs: list[TensorInfo]
    outputs: list[TensorInfo]


class ProcessorInfo(TypedDict):
    """A processor's interface, which can be read without running its code."""

    fields: dict[str, str]
    prediction_fields: list[str]
    """The keys that every prediction had in the gate."""
    requirements: list[str]
    sha256: str
    """That of its processor.json, which holds its arguments and the digests of its files."""
    source_sha256: str
    classes: NotRequired[list[Any]]
    """Its argument `classes`, where the export has none of its own."""


class GenerationInfo(TypedDict):
    context: int
    """The most tokens of a prompt and its continuation."""


class Optimized(TypedDict):
    """How the file that ships compares with the full-precision one."""

    method: str
    speedup: float
    size_ratio: float
    metric_drop: float


class CandidateReport(TypedDict):
    """A figure is None if the candidate did not get that far."""

    method: str
    full_precision_layers: list[str]
    bytes: int | None
    latency_ms: float | None
    speedup: float | None
    metrics: Metrics
    metric_drop: float | None
    metric_drop_alone: float | None
    """On one row at a time. It is measured only if the candidate is `batch_dependent`."""
    changed_answers: float | None
    batch_dependent: bool
    ships: bool
    reason: str


class TrialReport(TypedDict):
    method: str
    layers: int
    """How many stayed in full precision."""
    metric_drop: float | None
    passed: bool


class OptimizationReport(TypedDict):
    goal: str
    max_drop: float
    metric: str
    hardware: str
    threads: int
    candidates: list[CandidateReport]
    """The first is the full-precision file. Exactly one ships."""
    drop_interval: list[float] | None
    """The paired 95% interval of the drop, if another file ships and there are enough rows."""
    trials: list[TrialReport]
    max_trials: int
    seconds: float


class ModelMetadata(TypedDict):
    """metadata.json: what a caller of the model needs to know."""

    metadata_version: int
    name: str
    format: str
    file: str
    exporter: str
    opset: NotRequired[int]
    fp16: NotRequired[bool]
    optimized: NotRequired[Optimized]
    batch_dependent: NotRequired[bool]
    """Whether a row's result depends a little on the others in its batch."""
    generation: NotRequired[GenerationInfo]
    """It is there if the file takes and returns a key-value cache."""
    returns: NotRequired[str]
    signature: TensorSignature
    checked_sizes: dict[str, list[int]]
    run_id: str
    step: int
    checkpoint_sha256: str
    metrics: Metrics
    versions: dict[str, str]
    classes: Any
    preprocessing: Any
    processor: NotRequired[ProcessorInfo]
    recipe: dict[str, Any]
    files: dict[str, str]


PROCESSOR = "processor"
"""A refusal's `exporter`, where the file was right and the processor was not."""


class Refusal(TypedDict):
    exporter: str | None
    problem: str
    diverges_at: str | None
    advice: str


class GateReport(TypedDict):
    """report.json: what the gate found. It is written last, so it marks a folder as whole."""

    format: str
    step: int
    tolerance: float
    provider: str
    passed: bool
    exporter: str | None
    file: str | None
    bytes: int | None
    files: dict[str, str]
    """The SHA-256 digest of every other file, by its name."""
    errors: Metrics
    metrics: dict[str, Metrics]
    latency_ms: dict[str, float] | None
    rows: int
    capped: bool
    batch_sizes: list[int]
    shapes: int
    checked_sizes: dict[str, list[int]]
    notes: list[str]
    refusals: list[Refusal]
    matches_training: NotRequired[bool | None]
    rebuilt_metrics: NotRequired[Metrics | None]
    optimization: NotRequired[OptimizationReport]
    optimized: NotRequired[Optimized]
    """With it, `errors`, `metrics` and `latency_ms` are not those of the file that ships."""
    stored_in: NotRequired[str]
    """The folder of the run that holds `files`, if they do not lie beside this report."""
    processor: NotRequired[ProcessorInfo]
    """It is there if the export has a processor, which has passed on the same rows."""
