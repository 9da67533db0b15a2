"""The processes that train one stage together, and how they come to agree."""

from collections.abc import Callable
from typing import Any, TypeVar

from trainrelay.errors import Lost, TrainrelayError

T = TypeVar("T")


class Team:
    """A team of one. In a larger one, every rank makes the same calls in the same order."""

    rank = 0
    size = 1

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        """Each rank's value."""
        return [value]

    def collect(self, value: T) -> list[T]:
        """Each rank's value on the lead, and nothing on the others."""
        return [value]

    def share(self, value: T) -> T:
        """The lead's value."""
        return value

    def most(self, *numbers: int) -> list[int]:
        """The greatest of each number over the ranks. It is cheap enough for every step."""
        return list(numbers)

    def each(self, work: Callable[[], T]) -> T:
        """This rank's result of `work`. If it fails on any rank, it fails on all."""
        try:
            result = work()
        except Exception as error:
            told = (
                error
                if isinstance(error, TrainrelayError)
                else Lost(f"rank {self.rank} failed: {error!r}")
            )
            first = next(filter(None, self.gather(told)))
            # Ranks that catch an error must all catch the same one.
            if told is error and type(first) is not type(error):
                raise first from None
            raise
        if failure := next(filter(None, self.gather(None)), None):
            raise failure
        return result

    def led(self, work: Callable[[], T]) -> T:
        """The result or the error of `work`, which only the lead does."""
        result: Any = self.each(work if self.leads else lambda: None)
        return self.share(result)  # type: ignore[no-any-return]


ALONE = Team()
