"""Recurrent layers on packed sequences, computed on the padded batch instead.

Here a `PackedSequence` keeps its padding. Its `data` has a row for every step of every sequence,
and its `batch_sizes` is an empty tensor under which the lengths are looked up.
"""

from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence
from torch.utils.weak import WeakIdKeyDictionary

from trainrelay.export.rewrites.base import ReplacedOperations

# Added to an LSTM's input, forget, cell and output gates on padding, where the cell then stays as
# it is. It is far beyond what a gate sees otherwise, and within the range of fp16.
_HOLD_CELL = (-1e4, 1e4, 0.0, 0.0)


class _Padding(NamedTuple):
    lengths: Tensor
    steps: Tensor
    """The number of each step, as a column."""

    def real(self) -> Tensor:
        return (self.steps < self.lengths)[..., None]

    def unflatten(self, data: Tensor) -> Tensor:
        return data.reshape(self.steps.shape[0], self.lengths.shape[0], *data.shape[1:])

    def reverse(self, batch: Tensor) -> Tensor:
        """Each sequence backwards, with its padding still at the end."""
        order = torch.where(self.steps < self.lengths, self.lengths - 1 - self.steps, self.steps)
        return batch.gather(0, order[..., None].expand_as(batch))

    def last(self, batch: Tensor) -> Tensor:
        return batch.gather(0, (self.lengths - 1)[None, :, None].expand(1, -1, batch.shape[2]))


def fits(model: nn.Module, operations: Collection[str]) -> bool:
    return "_pack_padded_sequence" in operations


@contextmanager
def applied(model: nn.Module) -> Iterator[None]:
    paddings = WeakIdKeyDictionary()

    def pack(batch: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
        batch, key = batch.transpose(0, 1) if batch_first else batch, torch.zeros(0)
        paddings[key] = _Padding(lengths, torch.arange(batch.shape[0])[:, None])
        return batch.flatten(0, 1), key

    def pad(data: Tensor, key: Tensor, batch_first: bool, value: float, total: Any) -> Any:
        padding = paddings[key]
        # Without `total_length`, torch passes the size of `key`, which is zero.
        steps = torch.arange(padding.lengths.max() if _is_zero(total) else total)
        batch = padding.unflatten(data).index_select(0, steps.minimum(padding.lengths.max() - 1))
        real = (steps[:, None] < padding.lengths)[(..., *[None] * (data.ndim - 1))]
        batch = batch.masked_fill(~real, value)
        return batch.transpose(0, 1) if batch_first else batch, padding.lengths

    def on_padded_batches(original: Any) -> Any:
        def forward(self: Any, input: Any, hx: Any = None) -> Any:
            if isinstance(input, PackedSequence):
                return _run_layers(self, input, hx, paddings[input.batch_sizes])
            return original(self, input, hx)

        return forward

    operations: Any = {"_pack_padded_sequence": pack, "_pad_packed_sequence": pad}
    with ExitStack() as stack:
        for each in (nn.LSTM, nn.GRU, nn.RNN):
            stack.enter_context(patch.object(each, "forward", on_padded_batches(each.forward)))
        stack.enter_context(ReplacedOperations(operations))
        yield


def _is_zero(size: Any) -> bool:
    return not isinstance(size, torch.SymInt) and int(size) == 0


def _run_layers(rnn: Any, packed: PackedSequence, hx: Any, padding: _Padding) -> Any:
    batch, is_lstm = padding.unflatten(packed.data), rnn.mode == "LSTM"
    directions = ["", "_reverse"] if rnn.bidirectional else [""]
    if hx is None:
        widths = [rnn.proj_size or rnn.hidden_size, rnn.hidden_size][: 1 + is_lstm]
        count = rnn.num_layers * len(directions)
        initial = [batch.new_zeros(count, batch.shape[1], width) for width in widths]
    else:
        hx = rnn.permute_hidden(hx, packed.sorted_indices)
        initial = list(hx) if is_lstm else [hx]
    # The padding may hold anything, and NaN would survive a closed gate.
    batch = batch.masked_fill(~padding.real(), 0)
    finals: list[list[Tensor]] = []
    for layer in range(rnn.num_layers):
        halves = []
        for direction in directions:
            start = [each[len(finals)][None] for each in initial]
            given = padding.reverse(batch) if direction else batch
            output, final = _run_forwards(rnn, f"l{layer}{direction}", given, start, padding)
            halves.append(padding.reverse(output) if direction else output)
            finals.append(final)
        batch = torch.cat(halves, 2)
    states = tuple(torch.cat(each) for each in zip(*finals, strict=True))
    hidden = rnn.permute_hidden(states if is_lstm else states[0], packed.unsorted_indices)
    return packed._replace(data=batch.flatten(0, 1)), hidden


def _run_forwards(
    rnn: Any, suffix: str, batch: Tensor, start: list[Tensor], padding: _Padding
) -> tuple[Tensor, list[Tensor]]:
    """One direction of one layer. Returns its outputs, and its states at each sequence's end."""
    names = ["weight_ih", "weight_hh"] + ["bias_ih", "bias_hh"] * rnn.bias
    names += ["weight_hr"] if rnn.proj_size else []
    weights = [getattr(rnn, f"{name}_{suffix}") for name in names]
    options = rnn.bias, 1, 0.0, False, False, False
    if rnn.mode != "LSTM":
        output, _ = getattr(torch, rnn.mode.lower())(batch, start[0], weights, *options)
        return output, [padding.last(output)]
    # The outputs do not show the cell, so one more input marks the padding and holds it there.
    hold = torch.tensor([[each] for each in _HOLD_CELL for _ in range(rnn.hidden_size)])
    weights[0] = torch.cat([weights[0], hold.to(batch.dtype)], 1)
    marked = torch.cat([batch, (~padding.real()).to(batch.dtype)], 2)
    output, _, cell = torch.lstm(marked, start, weights, *options)
    return output, [padding.last(output), cell]
