"""The memory that snapshots are copied into. It is kept from one save to the next."""

from collections import defaultdict
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from trainrelay import torch_compat
from trainrelay.checkpoint.save.pinned_memory import pinned_like

Tensors = Mapping[str, Tensor]


class StagingBuffers:
    """With `overlap`, a GPU's tensors are copied on the GPU, and from there on a side stream.

    A side stream that read the tensors themselves would race with whatever the next step writes:
    batch statistics, a hook, or a forward pass that changes its weights. The spare copy is made in
    the order of the training's own stream, so nothing can tear it.
    """

    def __init__(self, overlap: bool = False) -> None:
        self.overlap = overlap
        self.host: dict[str, Tensor] = {}
        self._spare: dict[str, Tensor] = {}
        self._copied: dict[torch.device, torch.cuda.Event] = {}

    def fill(self, sources: Tensors) -> None:
        """Once this returns, the sources may change. Call `finish_copy` before reading `host`."""
        on_gpu = {name: each for name, each in sources.items() if each.is_cuda}
        self.host = _reuse(self.host, sources, _on_host)
        self._spare = _reuse(self._spare, on_gpu if self.overlap else {}, _beside)
        _copy({name: each for name, each in sources.items() if name not in on_gpu}, self.host)
        _copy(on_gpu, self._spare or self.host, non_blocking=True)
        self._copied = {
            device: torch.cuda.current_stream(device).record_event()
            for device in {each.device for each in on_gpu.values()}
        }
        if not self.overlap:
            for event in self._copied.values():
                event.synchronize()

    def finish_copy(self) -> None:
        """Bring the spare copy to the host. It changes the calling thread's current device."""
        for device, event in self._copied.items() if self.overlap else ():
            # A new thread is on GPU 0, and going back there from a stream would open a context.
            torch.cuda.set_device(device)
            side = torch.cuda.Stream(device)
            side.wait_event(event)
            with torch.cuda.stream(side):
                here = {name: each for name, each in self._spare.items() if each.device == device}
                _copy(here, self.host, non_blocking=True)
            side.synchronize()


def _on_host(sources: Tensors) -> Tensors:
    pinned = pinned_like({name: each for name, each in sources.items() if each.is_cuda})
    return pinned | {
        name: torch.empty(each.shape, dtype=each.dtype, device="cpu")
        for name, each in sources.items()
        if name not in pinned
    }


def _beside(sources: Tensors) -> Tensors:
    return {name: torch.empty_like(each) for name, each in sources.items()}


def _reuse(old: Tensors, sources: Tensors, make: Callable[[Tensors], Tensors]) -> dict[str, Tensor]:
    new = make({key: each for key, each in sources.items() if not _fits(old.get(key), each)})
    return {key: new[key] if key in new else old[key] for key in sources}


def _fits(buffer: Tensor | None, source: Tensor) -> bool:
    if buffer is None or (buffer.shape, buffer.dtype) != (source.shape, source.dtype):
        return False
    return buffer.is_cpu or buffer.device == source.device


@torch.no_grad()
def _copy(sources: Tensors, buffers: Tensors, non_blocking: bool = False) -> None:
    # On a GPU, a list of one type is copied by a few kernels, but a mixed one by one per tensor.
    lists = defaultdict(list)
    for name, source in sources.items():
        lists[source.dtype].append(name)
    for names in lists.values():
        targets = [buffers[name] for name in names]
        torch_compat.foreach_copy_(targets, [sources[name] for name in names], non_blocking)
