"""Gathers the rows of concurrent requests into batches, and runs them on one thread.

Nothing waits for company: a batch is whatever has arrived while the model was busy.
"""

import asyncio
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

from trainrelay.artifact.processor_runtime import RawRow, RowError
from trainrelay.errors import headline
from trainrelay.serving.predictor import VERSION_FAULT, Answer, VersionPredictor

T = TypeVar("T")


class _Queued(NamedTuple):
    predictor: VersionPredictor
    rows: list[RawRow]
    answers: asyncio.Future[list[Answer]]


class Batcher:
    def __init__(self, batch_size: int | None = None) -> None:
        self.batch_size = batch_size
        self._thread = ThreadPoolExecutor(1, "model")
        self._waiting: deque[_Queued] = deque()
        self._draining: asyncio.Task[None] | None = None

    async def call(self, function: Callable[[], T]) -> T:
        """Run `function` between two batches."""
        return await asyncio.get_running_loop().run_in_executor(self._thread, function)

    async def predict(self, predictor: VersionPredictor, rows: list[RawRow]) -> list[Answer]:
        """`rows` are at most one batch."""
        answers: asyncio.Future[list[Answer]] = asyncio.get_running_loop().create_future()
        self._waiting.append(_Queued(predictor, rows, answers))
        if self._draining is None or self._draining.done():
            self._draining = asyncio.create_task(self._drain())
        return await answers

    async def _drain(self) -> None:
        while self._waiting:
            await self._answer(self._take_batch())

    def _take_batch(self) -> list[_Queued]:
        """Around a promotion, the requests that wait may be for different versions."""
        batch = [first := self._waiting.popleft()]
        room = first.predictor.batch_size(self.batch_size) - len(first.rows)
        while self._waiting and self._waiting[0].predictor is first.predictor:
            if (room := room - len(self._waiting[0].rows)) < 0:
                break
            batch.append(self._waiting.popleft())
        return batch

    async def _answer(self, batch: list[_Queued]) -> None:
        rows = [row for each in batch for row in each.rows]
        answers = iter(await self.call(lambda: _predict(batch[0].predictor, rows)))
        for each in batch:
            own = [next(answers) for _ in each.rows]
            if not each.answers.cancelled():
                each.answers.set_result(own)


def _predict(predictor: VersionPredictor, rows: list[RawRow]) -> list[Answer]:
    """Unless it returns, the batch's requests wait for ever. A panic in Rust is no `Exception`."""
    try:
        return predictor.predict(rows)
    except BaseException as error:
        if len(rows) > 1:
            return [answer for row in rows for answer in _predict(predictor, [row])]
        return [RowError(VERSION_FAULT, None, f"the processor failed: {headline(error)}")]
