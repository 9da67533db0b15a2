"""Makes torch use one thread, as a DataLoader worker does, since the count affects rounding."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch

from trainrelay import torch_compat

_LIBRARIES = ctypes.CDLL(torch_compat.EXTENSION_FILE)


@contextmanager
def one_thread() -> Iterator[None]:
    threads = torch.get_num_threads()
    _use(1)
    try:
        yield
    finally:
        _use(threads)


def _use(threads: int) -> None:
    # torch.set_num_threads makes these two calls, but it also empties oneDNN's cache, and
    # filling that again costs a small CNN 3% of each step.
    with suppress(AttributeError):  # a torch without MKL
        _LIBRARIES.MKL_Set_Num_Threads_Local(threads)
        _LIBRARIES.omp_set_num_threads(threads)
    if torch.get_num_threads() != threads:  # that one, or one that is given another OpenMP
        torch.set_num_threads(threads)
