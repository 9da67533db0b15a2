"""Scores a regressor on `value` against `truth`, since two versions may scale the target apart."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torchmetrics import MeanAbsoluteError, MeanSquaredError, Metric, R2Score

from trainrelay.data.raw_rows import ByIndex
from trainrelay.errors import DataError
from trainrelay.evaluation.scores import Batch
from trainrelay.registry.scoring.predictor import Contestant, OutputReader, Outputs

_ALWAYS = ("rmse", "mae")


def is_regressor(metadata: Mapping[str, Any]) -> bool:
    given = metadata.get("processor", {}).get("prediction_fields", ())
    return "value" in given and "label" not in given


class ValueObjective:
    """Takes the place of the recipe's objective, whose metrics may be in the model's own units."""

    def __init__(self, own: Mapping[str, Any], monitor: dict[str, str], truth: ByIndex) -> None:
        """`own` and `monitor` are the recipe's metrics, and the one that it monitors."""
        known = {
            "rmse": MeanSquaredError(squared=False),
            "mae": MeanAbsoluteError(),
            "mse": MeanSquaredError(),
            "r2": R2Score(),
        }
        self._metrics = {name: m for name, m in known.items() if name in (*_ALWAYS, *own)}
        name = monitor["metric"]
        if type(own.get(name)).__module__.startswith("torchmetrics.regression"):
            self._metrics[name] = copy.deepcopy(own[name])
        self.monitor = monitor if name in self._metrics else {"metric": "rmse", "mode": "min"}
        self.truth = truth

    def metrics(self) -> dict[str, Metric]:
        return {n: copy.deepcopy(m).set_dtype(torch.float64) for n, m in self._metrics.items()}

    def score(self, metrics: Mapping[str, Metric], values: Any, truths: Any) -> None:
        for metric in metrics.values():
            metric.update(values, truths)

    def with_truths(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        for batch in batches:
            truths = _as_table([self.truth(row.number) for row in batch.shared.rows])
            if truths is None or not truths.isfinite().all():
                rows = f"{batch.shared.rows[0].number} to {batch.shared.rows[-1].number}"
                raise DataError(f"the data set's truth() should give finite numbers (rows {rows})")
            yield batch._replace(data=truths)


def value_reader(version: Contestant) -> OutputReader:
    """Reads outputs by the processor of `version`."""

    def read(outputs: Outputs, inputs: list[torch.Tensor], batch: Batch) -> torch.Tensor:
        predictions = version.predictions(outputs, batch.shared.raw)
        values = _as_table([each.get("value") for each in predictions])
        if values is None or values.shape != batch.data.shape:
            raise DataError("its predictions should have as `value` finite numbers like truth()'s")
        return values

    return read


def _as_table(rows: list[Any]) -> torch.Tensor | None:
    """One number or several for each row, as torchmetrics takes them. None for anything else."""
    try:
        table = torch.stack([torch.as_tensor(row, dtype=torch.float64).flatten() for row in rows])
    except (TypeError, ValueError, RuntimeError):
        return None
    return table.squeeze(1)
