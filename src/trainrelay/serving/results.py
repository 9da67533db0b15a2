"""Turns `predict`'s samples into the rows that it writes, a batch at a time."""

import logging
from collections.abc import Iterable, Iterator
from typing import Any

from trainrelay.artifact.processor_runtime import RawRow, RowError
from trainrelay.serving.inputs import Sample
from trainrelay.serving.predictor import Answer, Predictor

log = logging.getLogger(__name__)

_ERRORS_SHOWN = 5


class Results:
    def __init__(self, predictor: Predictor, batch_size: int | None = None) -> None:
        self.count = self.failed = 0
        self._predictor, self._batch_size = predictor, predictor.batch_size(batch_size)
        described = predictor.metadata.get("processor")
        self._taken = {"error", *(described.get("prediction_fields", ()) if described else ())}

    def batches(self, samples: Iterable[Sample]) -> Iterator[list[dict[str, Any]]]:
        """One row for each sample, in their order."""
        batch: list[Sample] = []
        for where, row, kept in samples:
            read = row if isinstance(row, RowError) else self._predictor.read(row)
            batch.append(Sample(where, read, kept))
            if len(batch) == self._batch_size:
                yield self._predict(batch)
                batch = []
        yield self._predict(batch)

    def _predict(self, batch: list[Sample]) -> list[dict[str, Any]]:
        rows: list[RawRow] = [row for _, row, _ in batch if not isinstance(row, RowError)]
        answers = iter(self._predictor.predict(rows))
        self.count += len(batch)
        return [
            self._result(each, each.row if isinstance(each.row, RowError) else next(answers))
            for each in batch
        ]

    def _result(self, sample: Sample, answer: Answer) -> dict[str, Any]:
        if isinstance(answer, RowError):
            message = f"{sample.where}: {answer}"
            self.failed += 1
            if self.failed <= _ERRORS_SHOWN:
                log.warning("%s", message)
            field = {"field": answer.field} if answer.field else {}
            answer = {"error": {"kind": answer.kind, "message": message, **field}}
        # With --keep label, both the true label and the predicted one are wanted.
        kept = {
            f"input_{name}" if name in self._taken or name in answer else name: value
            for name, value in sample.kept.items()
        }
        return kept | answer
