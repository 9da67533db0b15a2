"""Builds what a recipe names, each part under a seed of its own."""

import os
from functools import partial
from types import GeneratorType
from typing import Any

import torch
from torch import nn
from torch.utils.data import BatchSampler, default_collate

from trainrelay import tree
from trainrelay.checkpoint import non_persistent
from trainrelay.data.batches import TrainingData
from trainrelay.data.datasets import build_dataset, rebuilt
from trainrelay.data.loading import Samples
from trainrelay.distributed.communicator import SINGLE_PROCESS, Communicator
from trainrelay.distributed.dtensor import is_distributed
from trainrelay.distributed.process_group import ONLY_RANK, RankInfo
from trainrelay.errors import DataError, suggestion
from trainrelay.evaluation.evaluate import ValidationData
from trainrelay.evaluation.memory import validation_batch_size
from trainrelay.process import child
from trainrelay.recipe.code.builder import Builder
from trainrelay.reproducibility.seeding import reseed
from trainrelay.reproducibility.threads import one_thread


def seeded(builder: Builder, *path: Any, **options: Any) -> Any:
    if path in (("data", "train"), ("data", "val")):
        return build_dataset(builder, path[1])
    child.beat()
    reseed(builder.recipe.seed, " ".join(map(str, ("build", *path))))
    return builder.build(*path, **options)


def choose_device(builder: Builder, rank: RankInfo = ONLY_RANK) -> torch.device:
    train = builder.recipe.train
    if train.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
        torch.backends.cudnn.benchmark = False
    if train.device == "cpu" or (train.device == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    index, count = int(train.device.partition(":")[2] or rank.gpu), torch.cuda.device_count()
    if 0 < count < rank.local_world_size:
        problem = f" is {train.processes}, but torch sees {count} GPUs here, and each needs its own"
        raise builder.error(("train", "processes"), f"{problem}; or set train.device to cpu")
    if index >= count:
        problem = f" is {train.device}, but torch sees {count} GPUs here; use auto or cpu"
        raise builder.error(("train", "device"), problem)
    torch.cuda.set_device(index)
    torch.cuda.init()
    return torch.device("cuda", index)


def training_data(builder: Builder, comm: Communicator = SINGLE_PROCESS) -> TrainingData:
    """Also makes the stage's length known to the placeholders."""
    samples = _samples(builder, "train", "collate", f"load stage {builder.stage.index}")
    builder.values["dataset"] = samples.dataset
    if samples.is_stream and builder.recipe.data.sampler:
        raise builder.error(("data", "sampler"), " cannot be used with an iterable data set")
    sampler = seeded(builder, "data", "sampler")
    if isinstance(sampler, BatchSampler | GeneratorType):
        problem = " should give single indices, anew each epoch, as a torch Sampler does"
        raise builder.error(("data", "sampler"), f"{problem}; it is a {type(sampler).__name__}")
    data = TrainingData(samples, sampler, builder.recipe, comm)
    train = builder.recipe.train
    if data.steps_per_epoch:
        builder.values["steps_per_epoch"] = data.steps_per_epoch
        builder.values["total_steps"] = data.steps_per_epoch * (train.last_epoch or 0)
    if train.steps:
        builder.values["total_steps"] = train.steps
    return data


def validation_data(builder: Builder, key: str = "val") -> ValidationData:
    collate = "val_collate" if builder.recipe.data.val_collate else "collate"
    samples = _samples(builder, key, collate, "load validation")
    if samples.length == 0:
        raise DataError(f"data.{key} has no samples")
    if key == "val" and isinstance(samples.dataset, GeneratorType):
        problem = " is a generator, which can be read only once; use a class with __iter__"
        raise builder.error(("data", key), problem)
    return ValidationData(samples, validation_batch_size(builder.recipe))


def build_model(builder: Builder) -> nn.Module:
    model = seeded(builder, "model")
    if not isinstance(model, nn.Module):
        raise builder.error(
            ("model",), f" should give a torch.nn.Module, not {type(model).__name__}"
        )
    non_persistent.record_initial(model)
    builder.values["model"] = model
    return model


def build_objective(builder: Builder, device: torch.device) -> Any:
    objective = builder.values["objective"] = seeded(builder, "objective")
    return objective.to(device) if isinstance(objective, nn.Module) else objective


def freeze(builder: Builder, model: nn.Module) -> None:
    """A frozen module also stays in eval mode, so that its batch statistics do not move."""
    modules = dict(model.named_modules(remove_duplicate=False))
    known = modules | dict(model.named_parameters(remove_duplicate=False))
    for index, name in enumerate(builder.recipe.train.freeze):
        if name not in known:
            hint = suggestion(name, known) or suggestion(name, dict(model.named_children()))
            raise builder.error(("train", "freeze", index), f": the model has no {name}{hint}")
        known[name].requires_grad_(False)
        if name in modules:
            modules[name].eval()


def build_optimizer(builder: Builder, model: nn.Module) -> torch.optim.Optimizer:
    trainable = [each for each in model.parameters() if each.requires_grad]
    if not trainable and builder.recipe.train.freeze:
        raise builder.error(("train", "freeze"), " leaves the model no parameter to train")
    if not trainable:
        raise builder.error(("model",), " has no parameter to train: none requires a gradient")
    optimizer = seeded(builder, "train", "optimizer", first=trainable)
    if not isinstance(optimizer, torch.optim.Optimizer):
        problem = f" should give a torch.optim.Optimizer, not {type(optimizer).__name__}"
        raise builder.error(("train", "optimizer"), problem)
    optimizer.register_load_state_dict_post_hook(_lay_out_as_parameters)
    builder.values["optimizer"] = optimizer
    return optimizer


def _lay_out_as_parameters(optimizer: torch.optim.Optimizer) -> None:
    """Stored state is contiguous. A fused optimizer would misread it beside channels_last."""
    parameter: Any
    for parameter, state in optimizer.state.items():
        for name, value in state.items():
            fits = isinstance(value, torch.Tensor) and value.shape == parameter.shape
            if fits and is_distributed(parameter) and not is_distributed(value):
                # Of a parameter that a hook gave to the optimizer only as it was restored.
                state[name] = torch.distributed.tensor.distribute_tensor(
                    value, parameter.device_mesh, parameter.placements, src_data_rank=None
                )
            elif fits and value.stride() != parameter.stride():
                state[name] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)


def _samples(builder: Builder, key: str, collate_key: str, purpose: str) -> Samples:
    with one_thread():
        dataset = seeded(builder, "data", key)
    indexed = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
    if isinstance(dataset, torch.utils.data.DataLoader) or not (
        indexed or hasattr(dataset, "__iter__")
    ):
        raise builder.error(
            ("data", key),
            " should give a data set, with __len__ and __getitem__ or with __iter__, "
            f"not {type(dataset).__name__}",
        )
    collate = seeded(builder, "data", collate_key) or partial(_stacked, key)
    if not callable(collate):
        problem = f" should give a function of a list of samples, not {type(collate).__name__}"
        raise builder.error(("data", collate_key), problem)
    return Samples(dataset, collate, builder.recipe.seed, purpose, partial(rebuilt, builder, key))


def _stacked(key: str, samples: list[Any]) -> Any:
    try:
        return default_collate(samples)
    except (RuntimeError, TypeError, KeyError) as error:
        kinds = list(dict.fromkeys(map(tree.described, samples)))
        found = f"one holds {kinds[0]}" + (f"; another holds {kinds[1]}" if kinds[1:] else "")
        raise DataError(
            f"the samples of data.{key} cannot be stacked into a batch ({error}): {found}. "
            "Return tensors of one shape, or give data.collate a function that makes the batch"
        ) from None
