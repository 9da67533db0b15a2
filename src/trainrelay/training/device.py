"""Chooses the device, and moves tensors to a GPU and back without making training wait."""

import os
from typing import Generic, TypeVar

import torch
from torch import Tensor

from trainrelay import gpus, tree
from trainrelay.distributed.communicator import ONLY_RANK, RankInfo
from trainrelay.recipe.code.builder import Builder

T = TypeVar("T")


def choose_device(builder: Builder, rank: RankInfo = ONLY_RANK) -> torch.device:
    train = builder.recipe.train
    if train.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
        torch.backends.cudnn.benchmark = False
    index, count = int(train.device.partition(":")[2] or rank.gpu), torch.cuda.device_count()
    if train.device == "cpu" or (train.device == "auto" and not count):
        gpus.hide_if_unusable()  # An optimizer's step asks any GPU that it sees for its stream.
        return torch.device("cpu")
    if 0 < count < rank.local_world_size:
        problem = f" is {train.processes}, but torch sees {count} GPUs here, and each needs its own"
        raise builder.error(("train", "processes"), f"{problem}; or set train.device to cpu")
    if index >= count:
        problem = f" is {train.device}, but torch sees {count} GPUs here; use auto or cpu"
        raise builder.error(("train", "device"), problem)
    try:
        return gpus.start(index)
    except gpus.UnusableGpu as error:
        problem = f" is {train.device}, but {error.problem}. {error.advice}"
        on_cpu = "To run on the CPU, set train.device=cpu"
        raise builder.error(("train", "device"), f"{problem}. {on_cpu}") from None


class DevicePrefetcher:
    """Moves batches to the device.

    The host runs ahead of a GPU, so a copy on a side stream overlaps the step before it.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def __call__(self, batch: T) -> T:
        if self._stream is None:
            return batch
        main = torch.cuda.current_stream(self.device)

        def move(tensor: Tensor) -> Tensor:
            if tensor.is_cuda or tensor.is_nested or tensor.layout != torch.strided:
                return tensor.to(self.device)
            # Each of these calls keeps a subclass, such as torchvision's BoundingBoxes.
            pinned = tree.unexpanded(tensor).pin_memory()
            with torch.cuda.stream(self._stream):
                moved = pinned.to(self.device, non_blocking=True)
            moved.record_stream(main)  # Or the next batch could get its memory too early.
            return moved

        moved: T = tree.move_tensors(move, batch)
        main.wait_stream(self._stream)
        return moved


class Readback(Generic[T]):
    """Starts copying nested tensors to the CPU, so that they can be read later without a wait."""

    def __init__(self, values: T, device: torch.device) -> None:
        self._values, self._event = values, None
        if device.type == "cuda":
            self._values = tree.map_tensors(lambda each: each.to("cpu", non_blocking=True), values)
            self._event = torch.cuda.current_stream(device).record_event()

    def has_arrived(self) -> bool:
        return self._event is None or bool(self._event.query())

    def wait(self) -> T:
        if self._event is not None:
            self._event.synchronize()
        return self._values
