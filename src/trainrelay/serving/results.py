"""Turns `predict`'s samples into the rows that it writes, a batch at a time."""

import itertools
import logging
from collections.abc import Iterable, Iterator
from typing import Any

from trainrelay.artifact.processor_runtime import RowError
from trainrelay.artifact.schema import BATCH
from trainrelay.serving.inputs import Sample
from trainrelay.serving.predictor import Answer, VersionPredictor

log = logging.getLogger(__name__)

_ERRORS_SHOWN = 5
_SORTED_BATCHES = 16


class Results:
    def __init__(self, predictor: VersionPredictor, batch_size: int | None = None) -> None:
        self.count = self.failed = 0
        self._predictor, self._batch_size = predictor, predictor.batch_size(batch_size)
        described = predictor.metadata.get("processor")
        self._taken = {"error", *(described.get("prediction_fields", ()) if described else ())}
        self._texts = _padded_fields(predictor)
        self._window = self._batch_size * (_SORTED_BATCHES if self._texts else 1)

    def batches(self, samples: Iterable[Sample]) -> Iterator[list[dict[str, Any]]]:
        """One row for each sample, in their order."""
        remaining = iter(samples)
        while window := list(itertools.islice(remaining, self._window)):
            self.count += len(window)
            yield list(map(self._result, window, self._answers(window)))

    def _answers(self, window: list[Sample]) -> list[Answer]:
        """Texts of like length share a batch, so that the model spends little on padding."""
        read = self._predictor.read
        answers = [row if isinstance(row, RowError) else read(row) for _, row, _ in window]
        rows = {at: row for at, row in enumerate(answers) if not isinstance(row, RowError)}
        order = sorted(rows, key=lambda at: sum(len(rows[at][name] or "") for name in self._texts))
        for start in range(0, len(order), self._batch_size):
            places = order[start : start + self._batch_size]
            predicted = self._predictor.predict([rows[at] for at in places])
            for at, answer in zip(places, predicted, strict=True):
                answers[at] = answer
        return answers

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


def _padded_fields(predictor: VersionPredictor) -> list[str]:
    """The fields of text, if an input may vary in length. Files are too large to hold many of."""
    axes = {size for spec in predictor.signature["inputs"] for size in spec["shape"]}
    varies = any(isinstance(size, str) for size in axes - {BATCH})
    if not varies or any(field.type == "bytes" for field in predictor.fields.values()):
        return []
    return [name for name, field in predictor.fields.items() if field.type == "string"]
