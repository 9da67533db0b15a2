"""Scores two versions on the same batches, and keeps what is needed to compare them."""

import math
import warnings
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch

from trainrelay import tree
from trainrelay.errors import Interrupted, Outage, headline
from trainrelay.evaluation.comparison import jackknife
from trainrelay.evaluation.comparison.blocked_metric import BlockedMetric, StateSize
from trainrelay.evaluation.comparison.columns import Column, Layout, join, row_shapes, size_in_bytes
from trainrelay.evaluation.comparison.jackknife import BLOCKS, BlockDealer, SliceKey
from trainrelay.evaluation.comparison.labels import FieldReader, LabelReader, Labels
from trainrelay.evaluation.comparison.newly_wrong import NewlyWrong
from trainrelay.evaluation.comparison.result import DEFAULT_CONFIDENCE, CannotCompare, Comparison
from trainrelay.evaluation.scores import Batch, Predictor, Scores, score_predictors
from trainrelay.recipe.sections.promote import PromoteConfig

# Cutting each batch into its blocks would call the objective once for every row or two. So batches
# wait until this much has come together.
WINDOW_BYTES, WINDOW_ROWS = 16 << 20, 8192
MOST_SLICES = 1000
"""For each field of `promote.slices.by`."""
MOST_STATE_BYTES = 1 << 30
# These bound an interval that no key of the recipe has asked for.
_UNASKED_STATE_BYTES, _UNASKED_VALUES = 64 << 20, 250_000


class _Waiting(NamedTuple):
    columns: list[list[Column]]
    """Those of the batch, of the challenger's outputs and of the champion's."""
    fields: dict[str, list[str | None]]


class PairedPass:
    """A batch's `shared` has `rows`, and `raw`, which is a list of raw rows or None."""

    def __init__(
        self,
        objective: Any,
        monitor: Mapping[str, str],
        settings: PromoteConfig,
        seed: int,
        classes: Sequence[Any] | None,
    ) -> None:
        self.objective, self.monitor, self.settings = objective, monitor, settings
        self.problem: str | None = None
        """Why there will be no interval. The versions are scored all the same."""
        self._by = settings.slices.by if settings.slices else []
        names = [*self._by, *filter(None, [settings.group_by])]
        self._labels = LabelReader(objective, classes)
        self._fields, self._wrong = FieldReader(names, self._labels), NewlyWrong(self._labels)
        self._dealer, self._rows = BlockDealer(seed), 0
        self._values: dict[str, set[str | None]] = {name: set() for name in self._by}
        self._size: StateSize | None = None
        self._layouts: list[Layout] | None = None
        """None until a batch has had several rows, and empty if batches must stay whole."""
        self._window: dict[Hashable, list[_Waiting]] = defaultdict(list)
        self._window_bytes = self._window_rows = 0
        with self._noting_problem():
            self._metric = BlockedMetric(objective, monitor["metric"])

    def score(self, predictors: Sequence[Predictor], batches: Iterable[Batch]) -> list[Scores]:
        """As `score_predictors`, for the challenger and the champion in this order."""
        self._scores = score_predictors(predictors, batches, self.objective, after_batch=self._add)
        return self._scores

    def result(self) -> Comparison:
        found = Comparison(self._rows, self.settings.confidence or DEFAULT_CONFIDENCE)
        if not self.problem:
            with self._noting_problem():
                self._fields.check_all_seen()
                self._empty_window()
                self._check_total()
                whole, slices = self._metric.whole(), self._metric.slices()
                found = jackknife.compare(whole, slices, self.monitor["mode"], self.settings)
        problem = self.problem or found.problem
        return replace(found, problem=problem, newly_wrong=self._wrong.rows())

    def _add(self, batch: Batch, outputs: list[Any]) -> None:
        rows, labels = len(batch.shared.rows), None
        self._rows += rows
        if len(outputs) < 2:  # A version has dropped out.
            return
        with suppress(Exception):  # These rows are only an illustration.
            if (labels := self._labels.read(batch.data, rows)) is not None:
                self._wrong.add(batch.shared, labels, outputs)
        if not self.problem:
            with self._noting_problem():
                self._keep([batch.data, *outputs], rows, self._read_fields(batch, labels))

    def _read_fields(self, batch: Batch, labels: Labels | None) -> dict[str, list[str | None]]:
        fields = self._fields.read(batch.shared, labels)
        for name, values in self._values.items():
            values.update(fields[name])
            if len(values) > MOST_SLICES:
                raise CannotCompare(f"{name} has more than {MOST_SLICES:,} values to slice by")
        return fields

    def _keep(self, parts: list[Any], rows: int, fields: dict[str, list[str | None]]) -> None:
        """`parts` are the batch and the two outputs."""
        if self._size is None:
            self._size = self._metric.measure(parts[1], parts[0], rows)
        self._check_cost(self._size)
        if self._layouts is None and rows > 1:
            self._layouts = self._find_layouts(parts, rows)
        if not self._layouts:
            self._score_whole(parts, rows, fields)
            return
        columns = [layout.columns(part) for layout, part in zip(self._layouts, parts, strict=True)]
        flat = list(chain(*columns))
        self._window[row_shapes(flat)].append(_Waiting(columns, fields))
        self._window_rows += rows
        self._window_bytes += sum(map(size_in_bytes, flat))
        if self._window_rows >= WINDOW_ROWS or self._window_bytes >= WINDOW_BYTES:
            self._empty_window()

    def _find_layouts(self, parts: list[Any], rows: int) -> list[Layout]:
        """There are none unless a batch that is cut in two scores as it does whole."""
        layouts = [Layout(part, rows) for part in parts]
        cuts = torch.arange(rows).tensor_split([1])
        with suppress(Exception), warnings.catch_warnings(action="ignore"):
            data, outputs = (
                [layout.pick(layout.columns(part), cut) for cut in cuts]
                for layout, part in zip(layouts[:2], parts, strict=False)
            )
            pieces = list(zip(outputs, data, strict=True))
            if self._metric.scores_alike([(parts[1], parts[0])], pieces):
                return layouts
        return []

    def _score_whole(self, parts: list[Any], rows: int, fields: dict[str, list[Any]]) -> None:
        """The batch as a whole goes into one block."""
        if fields and rows > 1:
            raise CannotCompare(
                f"the objective's {self.monitor['metric']} changes when a batch is cut, so its "
                "rows cannot be told apart. Update the metric with a value for each row, and not "
                "with the batch's mean, or set data.val_batch_size: 1"
            )
        for key, block, _ in self._deal(1, fields):
            scored = [tree.map_tensors(torch.clone, (each, parts[0])) for each in parts[1:]]
            self._metric.add(key, block, rows, scored)

    def _empty_window(self) -> None:
        with warnings.catch_warnings(action="ignore"):
            for batches in self._window.values():
                self._score_together(batches)
        self._window.clear()
        self._window_bytes = self._window_rows = 0

    def _score_together(self, batches: Sequence[_Waiting]) -> None:
        by_part = zip(*(each.columns for each in batches), strict=True)
        columns = [list(map(join, zip(*part, strict=True))) for part in by_part]
        fields = {n: [v for each in batches for v in each.fields[n]] for n in self._fields.names}
        (data, of_data), *outputs = zip(self._layouts or (), columns, strict=True)
        for key, block, rows in self._deal(len(of_data[0]), fields):
            scored = [(layout.pick(own, rows), data.pick(of_data, rows)) for layout, own in outputs]
            self._metric.add(key, block, len(rows), scored)

    def _deal(
        self, count: int, fields: Mapping[str, Sequence[str | None]]
    ) -> Iterator[tuple[SliceKey | None, int, torch.Tensor]]:
        """The next rows by block, first all of them and then those of each slice."""
        group_by = self.settings.group_by
        blocks = self._dealer.deal(count, fields[group_by] if group_by else None)
        for block in np.unique(blocks).tolist():
            rows = np.flatnonzero(blocks == block)
            yield None, block, torch.from_numpy(rows)
            members: dict[SliceKey, list[int]] = defaultdict(list)
            for name in self._by:
                for row in rows.tolist():
                    members[name, fields[name][row]].append(row)
            for key, own in members.items():
                yield key, block, torch.tensor(own)

    def _check_cost(self, size: StateSize) -> None:
        """By sizes and not by the clock, so that a retry decides alike."""
        name, settings = self.monitor["metric"], self.settings
        slices = sum(map(len, self._values.values()))
        states = BLOCKS + min(BLOCKS * slices, self._rows * len(self._by))
        state_bytes = 2 * states * size.fixed_bytes
        if state_bytes > MOST_STATE_BYTES:
            kept = "each block of each slice" if slices else "each block of rows"
            raise CannotCompare(f"the state of {name} for {kept} would take more than 1 GiB")
        is_costly = (
            size.keeps_objects
            or size.values_per_row * self._rows > _UNASKED_VALUES
            or state_bytes > _UNASKED_STATE_BYTES
        )
        if is_costly and not settings.resamples:
            raise CannotCompare(f"{name} is costly to resample, and promote.confidence is not set")

    def _check_total(self) -> None:
        """Whatever the objective does, the blocks must add up to the figures that decide."""
        name, whole = self.monitor["metric"], self._metric.whole()
        for total, scores in zip(whole.figures(list(whole.sizes)), self._scores, strict=True):
            if not math.isclose(total, scores.compute()[name], rel_tol=1e-3, abs_tol=1e-6):
                raise CannotCompare(f"{name} has another value when it is added up over blocks")

    @contextmanager
    def _noting_problem(self) -> Iterator[None]:
        try:
            yield
        except (Outage, Interrupted, MemoryError):
            raise
        except Exception as error:
            self.problem = str(error) if isinstance(error, CannotCompare) else headline(error)[:400]
            self._window.clear()
