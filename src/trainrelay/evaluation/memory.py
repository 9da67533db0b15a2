"""Validation uses whole batches whatever `train.accumulate` is, unless they do not fit."""

import logging
from collections.abc import Callable
from typing import TypeVar

import torch

from trainrelay.data.validation import ValidationData
from trainrelay.recipe.schema import Recipe

T = TypeVar("T")

log = logging.getLogger(__name__)


def is_out_of_memory(error: BaseException) -> bool:
    # The CPU's allocator raises a plain RuntimeError.
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(
        words in str(error)
        for words in ("out of memory", "can't allocate memory", "to allocate memory")
    )


def micro_batch_size(recipe: Recipe) -> int:
    """This many samples are known to fit in memory, even with their gradients."""
    return max(1, recipe.data.batch_size // (recipe.train.accumulate * recipe.train.processes))


def validation_batch_size(recipe: Recipe) -> int:
    """The size that validation tries first."""
    train = recipe.train
    # FSDP's ranks cannot go on once one has run out of memory in the middle of a forward pass.
    is_tight = train.strategy == "fsdp" and train.processes > 1 and torch.cuda.is_initialized()
    if is_tight and not train.local_loss:
        return recipe.data.val_batch_size or micro_batch_size(recipe)
    return recipe.val_batch_size


def within_memory(data: ValidationData, recipe: Recipe, work: Callable[[], T]) -> T:
    """The result of `work`, which reads `data`. While memory runs out, its batches are halved."""
    least = recipe.data.val_batch_size or micro_batch_size(recipe)
    while True:
        try:
            return work()
        except Exception as error:
            if data.batch_size <= least or not is_out_of_memory(error):
                raise
        smaller = max(least, data.batch_size // 2)
        log.info(
            "validation batches of %d do not fit in memory; trying %d", data.batch_size, smaller
        )
        data.batch_size = smaller
