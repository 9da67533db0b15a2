"""Builds the model, the objective and the data of a recipe, each under a seed of its own.

Training, export and promotion all build them here, so that they get the same ones.
"""

from contextlib import nullcontext
from functools import partial
from types import GeneratorType
from typing import Any

import torch
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, default_collate

from trainrelay import tree
from trainrelay.checkpoint import non_persistent
from trainrelay.data.datasets import build_dataset, rebuilt
from trainrelay.data.loading import SeededSamples
from trainrelay.data.training import TrainingData
from trainrelay.data.validation import ValidationData, validation_batch_size
from trainrelay.distributed.communicator import SINGLE_PROCESS, Communicator
from trainrelay.distributed.deferred import Recorder
from trainrelay.errors import DataError
from trainrelay.process import child
from trainrelay.recipe.code.builder import Builder
from trainrelay.reproducibility.seeding import reseed
from trainrelay.reproducibility.threads import one_thread
from trainrelay.runs.processor_package import with_processor


def build_seeded(builder: Builder, *path: Any, **options: Any) -> Any:
    """As `Builder.build`, under a seed that depends only on the recipe's seed and on `path`."""
    if path in (("data", "train"), ("data", "val"), ("data", "test")):
        return build_dataset(builder, path[1])
    child.heartbeat()
    if path[0] == "data":
        builder = with_processor(builder, path[1])
    reseed(builder.recipe.seed, " ".join(map(str, ("build", *path))))
    return builder.build(*path, **options)


def build_training_data(builder: Builder, comm: Communicator = SINGLE_PROCESS) -> TrainingData:
    samples = _build_samples(builder, "train", "collate", f"load stage {builder.stage.index}")
    if samples.is_stream and builder.recipe.data.sampler:
        raise builder.error(("data", "sampler"), " cannot be used with an iterable data set")
    sampler = build_seeded(builder.with_values(dataset=samples.dataset), "data", "sampler")
    if isinstance(sampler, BatchSampler | GeneratorType):
        problem = " should give single indices, anew each epoch, as a torch Sampler does"
        raise builder.error(("data", "sampler"), f"{problem}; it is a {type(sampler).__name__}")
    return TrainingData(samples, sampler, builder.recipe, comm)


def with_lengths(builder: Builder, data: TrainingData) -> Builder:
    """A builder that knows `$steps_per_epoch` and `$total_steps`, as far as they can be known."""
    train, per_epoch = builder.recipe.train, data.steps_per_epoch
    if per_epoch:
        total = per_epoch * (train.last_epoch or 0)
        builder = builder.with_values(steps_per_epoch=per_epoch, total_steps=total)
    return builder.with_values(total_steps=train.steps) if train.steps else builder


def build_validation_data(builder: Builder, key: str = "val") -> ValidationData:
    collate = "val_collate" if builder.recipe.data.val_collate else "collate"
    samples = _build_samples(builder, key, collate, "load validation")
    if samples.length == 0:
        raise DataError(f"data.{key} has no samples")
    if key != "train" and isinstance(samples.dataset, GeneratorType):
        problem = " is a generator, which can be read only once; use a class with __iter__"
        raise builder.error(("data", key), problem)
    return ValidationData(samples, validation_batch_size(builder.recipe))


def build_model(builder: Builder, recorder: Recorder | None = None) -> nn.Module:
    """With `recorder`, its large parameters have no values yet."""
    with recorder.recording() if recorder else nullcontext():
        model = build_seeded(builder, "model")
    if not isinstance(model, nn.Module):
        problem = f" should give a torch.nn.Module, not {type(model).__name__}"
        raise builder.error(("model",), problem)
    if recorder:
        recorder.finish(model)
    non_persistent.record_initial(model)
    return model


def build_objective(builder: Builder, device: torch.device) -> Any:
    """`builder` must know `$model`, if the objective takes it."""
    objective = build_seeded(builder, "objective")
    return objective.to(device) if isinstance(objective, nn.Module) else objective


def _build_samples(builder: Builder, key: str, collate_key: str, purpose: str) -> SeededSamples:
    with one_thread():
        dataset = build_seeded(builder, "data", key)
    indexed = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
    if isinstance(dataset, DataLoader) or not (indexed or hasattr(dataset, "__iter__")):
        problem = " should give a data set, with __len__ and __getitem__ or with __iter__"
        raise builder.error(("data", key), f"{problem}, not {type(dataset).__name__}")
    collate = build_seeded(builder, "data", collate_key) or partial(_default_collate, key)
    if not callable(collate):
        problem = f" should give a function of a list of samples, not {type(collate).__name__}"
        raise builder.error(("data", collate_key), problem)
    rebuild = partial(rebuilt, builder, key)
    return SeededSamples(dataset, collate, builder.recipe.seed, purpose, rebuild)


def _default_collate(key: str, samples: list[Any]) -> Any:
    try:
        return default_collate(samples)
    except (RuntimeError, TypeError, KeyError) as error:
        kinds = list(dict.fromkeys(map(tree.describe, samples)))
        found = f"one holds {kinds[0]}" + (f"; another holds {kinds[1]}" if kinds[1:] else "")
        raise DataError(
            f"the samples of data.{key} cannot be stacked into a batch ({error}): {found}. "
            "Return tensors of one shape, or give data.collate a function that makes the batch"
        ) from None
