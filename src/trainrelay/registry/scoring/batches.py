"""The batches that decide a promotion, each with its tensors and its raw rows."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any

from torch import Tensor

from trainrelay import tree
from trainrelay.artifact.processor_runtime import RawRow
from trainrelay.data.raw_rows import find_raw_rows, take
from trainrelay.evaluation.scores import Batch
from trainrelay.export.reference_model import ReferenceModel, Row
from trainrelay.reproducibility.seeding import reseed

RawReader = Callable[[Sequence[Row]], list[RawRow] | None]


@dataclass
class SharedBatch:
    """What all versions get of one batch."""

    rows: list[Row]
    tensors: list[Tensor]
    """The model's inputs, as the data set makes them."""
    read_raw: RawReader
    structure: Any = None
    """Outputs of the challenger's model, which show what the objective expects."""

    @cached_property
    def raw(self) -> list[RawRow] | None:
        """None if the data set has no raw rows."""
        return self.read_raw(self.rows)


class PromotionBatches:
    """One pass over the data of `reference`."""

    def __init__(
        self,
        reference: ReferenceModel,
        with_raw: bool,
        keep: Callable[[SharedBatch], bool] | None = None,
    ) -> None:
        """`with_raw` reads raw rows at once, so that their faults are not taken for a version's.

        `keep` is asked about each row alone.
        """
        self.reference, self.with_raw, self.keep = reference, with_raw, keep
        self.first_row: SharedBatch

    def __iter__(self) -> Iterator[Batch]:
        reference, read_raw = self.reference, self._raw_reader()
        for number, rows in enumerate(self.groups()):
            data = reference.batch(rows)
            reseed(reference.builder.recipe.seed, "validate", number)
            inputs = reference.inputs(data)
            if number == 0:
                structure = reference.outputs(inputs)
                self.first_row = self._alone(rows[0], self._raw_reader())
            shared = self._shared(rows, inputs, read_raw)
            shared.structure = structure
            yield Batch(number, data, shared)

    def groups(self) -> Iterator[list[Row]]:
        keep, read_raw = self.keep, self._raw_reader()
        for rows in self.reference.groups():
            if kept := [row for row in rows if not keep or keep(self._alone(row, read_raw))]:
                yield kept

    def _alone(self, row: Row, read_raw: RawReader) -> SharedBatch:
        return self._shared([row], self.reference.inputs_of([row]), read_raw)

    def _shared(self, rows: list[Row], inputs: Any, read_raw: RawReader) -> SharedBatch:
        shared = SharedBatch(rows, tree.tensors(inputs), read_raw)
        if self.with_raw:
            shared.raw = read_raw(rows)
        return shared

    def _raw_reader(self) -> RawReader:
        """It must be asked for rows in their order, since a stream is read only once."""
        samples = self.reference.data.samples
        if (raw := find_raw_rows(samples)) is None:
            return lambda _: None
        if not samples.is_stream:
            return lambda rows: [raw[row.number] for row in rows]
        stream: Iterator[RawRow] | None = None
        position = 0

        def read_on(rows: Sequence[Row]) -> list[RawRow]:
            nonlocal stream, position
            stream, found = stream or iter(raw), []
            for row in rows:
                found += take(islice(stream, row.number - position, None), 1)
                position = row.number + 1
            return found

        return read_on
