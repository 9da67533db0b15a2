"""The gradient of a loss that compares all the samples of a step, however the step is cut.

Each micro-batch is embedded without a graph, and the loss is taken over the embeddings of all
micro-batches and ranks. Each is then embedded again, with the same random numbers, and its part of
the loss's gradient is sent back through the model. The last one keeps its graph and runs only once.
This is GradCache (Gao and others, 2021).
"""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from itertools import zip_longest
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from trainrelay import torch_compat, tree
from trainrelay.errors import RecipeError
from trainrelay.reproducibility.generators import generators_in, snapshot_generators

if TYPE_CHECKING:
    from trainrelay.training.train_step import TrainStep

_CPU = torch.device("cpu")
# Kernels that record a graph may round otherwise. Another dropout mask moves an embedding far more.
_ROUNDING = {"fp32": 5e-3, "bf16": 5e-2, "fp16": 5e-2}


class GradientCache:
    """For an objective with `embed(model, batch)` and `whole_batch_loss(embeddings)`."""

    def __init__(self, step: "TrainStep") -> None:
        self.step = step
        self._has_replayed = False

    def backward(self, sizes: Sequence[int]) -> dict[str, Tensor]:
        """Returns the step's losses, the same on every rank. A size of 0 marks a spare batch."""
        *earlier, last = self.step.state.batches
        to_start = self._snapshot() if earlier else None
        embedded = [self._embed_without_graph(*each) for each in enumerate(earlier)]
        losses: dict[str, Tensor] = {}

        def finish(live: Any) -> Tensor:
            # Only now is it known which of the embeddings depend on what trains.
            trains = [each.requires_grad for each in tree.tensors(live)]
            embedded[:] = [_as_leaves(each, trains) for each in (*embedded, live)]
            own = [each for each, size in zip(embedded, sizes, strict=True) if size]
            losses.update(self.step.whole_batch_losses(_join(self._gather(own, trains))))
            self.step.scaler.scale(losses["loss"]).backward()
            return self._surrogate(live, embedded[-1])

        self._pass(len(earlier), last, finish, is_last=not earlier)
        if to_start:
            # Batch statistics and the user's generators move on once for each micro-batch.
            to_end = self._snapshot()
            to_start()
            for number, batch in enumerate(earlier):
                replay = partial(self._replay, embedded[number])
                self._pass(number, batch, replay, is_last=number + 1 == len(earlier))
            to_end()
            self._has_replayed = True
        return {name: loss.detach() for name, loss in losses.items()}

    @torch.no_grad()
    def _embed_without_graph(self, number: int, batch: Any) -> Any:
        step, found = self.step, []
        # The objective may change its batch in place, and the batch is needed again.
        # Unlike `torch.clone`, the method keeps the type of a tv_tensor.
        batch = tree.map_tensors(Tensor.clone, batch)
        step.seed_forward(number)

        def embed() -> None:
            # A view would keep all tokens' states in memory, or outlive a weight that FSDP frees.
            found.append(tree.map_tensors(torch.clone, step.embed(batch)))

        step.strategy.with_full_weights(step.state.model, embed)
        return found[0]

    def _pass(
        self, number: int, batch: Any, loss_of: Callable[[Any], Tensor], is_last: bool
    ) -> None:
        step, strategy = self.step, self.step.strategy
        step.seed_forward(number)
        with strategy.micro_batch(is_last):
            strategy.forward(lambda: {"loss": loss_of(step.embed(batch))})["loss"].backward()

    def _gather(self, own: list[Any], trains: Sequence[bool]) -> list[Any]:
        """All ranks' micro-batches, in the step's order."""
        comm, device = self.step.strategy.comm, self.step.state.device
        if comm.world_size == 1:
            return own
        sent = tree.map_tensors(lambda each: each.detach().to(_CPU), own)
        received = tree.to_device(comm.all_gather(sent), device)
        # A rank that has only a spare must get a loss with a gradient too.
        ranks = [[_as_leaves(each, trains) for each in batches] for batches in received]
        ranks[comm.rank] = own
        return [each for turn in zip_longest(*ranks) for each in turn if each is not None]

    def _replay(self, cached: Any, live: Any) -> Tensor:
        if not self._has_replayed:  # Comparing waits for the GPU, so only one step does it.
            _check_repeats(cached, live, _ROUNDING[self.step.config.precision])
        return self._surrogate(live, cached)

    def _surrogate(self, live: Any, cached: Any) -> Tensor:
        """A number whose gradient at `live` is the loss's. The strategy averages over the ranks."""
        terms = [
            (own * (0 if leaf.grad is None else leaf.grad)).sum()
            for own, leaf in zip(tree.tensors(live), tree.tensors(cached), strict=True)
            if own.requires_grad
        ]
        if not terms:
            raise RecipeError(
                "the objective's embed gives nothing with a gradient: it was detached, or it "
                "depends on no parameter that trains"
            )
        return torch.stack(terms).sum() * self.step.state.processes

    def _snapshot(self) -> Callable[[], None]:
        """Returns a function that puts the buffers and the generators back as they are now."""
        rewind = snapshot_generators(self._generators)
        kept = [
            (buffers, name, each, each.detach().clone())
            for buffers in map(torch_compat.own_buffers, self._modules)
            for name, each in buffers.items()
            # What is expanded cannot be written to, and a lazy buffer has no values yet.
            if each is not None and not torch.nn.parameter.is_lazy(each) and 0 not in each.stride()
        ]

        def restore() -> None:
            rewind()
            for buffers, name, buffer, value in kept:
                # One that has changed its size is a cache, whose length may be noted beside it.
                if getattr(buffers[name], "shape", None) == value.shape:
                    buffers[name] = buffer
                    buffer.data.copy_(value)

        return restore

    @cached_property
    def _modules(self) -> list[torch.nn.Module]:
        holders = self.step.state.model, self.step.objective
        return [m for each in holders if isinstance(each, torch.nn.Module) for m in each.modules()]

    @cached_property
    def _generators(self) -> list[Any]:
        holders = {"model": self.step.state.model, "objective": self.step.objective}
        return list(generators_in(holders).values())


def _as_leaves(embedded: Any, trains: Sequence[bool]) -> Any:
    tensors = zip(tree.tensors(embedded), trains, strict=True)
    return tree.with_tensors(embedded, (t.detach().clone().requires_grad_(on) for t, on in tensors))


def _join(parts: Sequence[Any]) -> Any:
    """Rows are put together. A scalar, such as a learnt temperature, is averaged."""
    joined = []
    for same in zip(*map(tree.tensors, parts), strict=True):
        if len({each.shape[1:] for each in same}) > 1:
            shapes = " and ".join(dict.fromkeys(str(list(each.shape)) for each in same))
            raise RecipeError(
                f"the objective's embed gave the shapes {shapes} for the micro-batches of one "
                "step. They may differ only in the number of rows, so pad them to one size"
            )
        joined.append(torch.cat(same) if same[0].ndim else torch.stack(same).mean())
    return tree.with_tensors(parts[0], joined)


def _check_repeats(cached: Any, live: Any, rounding: float) -> None:
    for first, again in zip(tree.tensors(cached), tree.tensors(live), strict=True):
        if first.requires_grad and (first - again).norm() > rounding * first.norm():
            raise RecipeError(
                "train.accumulate runs the objective's embed twice on a micro-batch, and it gave "
                "other values the second time, so the gradient would be wrong. Draw random numbers "
                "from the global generators, or from one that the model or the objective holds, "
                "and keep state that embed changes in buffers"
            )
