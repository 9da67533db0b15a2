"""Makes torch use one thread, as a DataLoader worker does, since the count affects rounding."""

import ctypes

import torch

from trainrelay import torch_compat

_LIBRARIES = ctypes.CDLL(torch_compat.EXTENSION_FILE)


class one_thread:
    """A class, because every batch is loaded inside it, and a generator takes longer to enter."""

    def __enter__(self) -> None:
        self._threads = torch.get_num_threads()
        _use(1)

    def __exit__(self, *_: object) -> None:
        _use(self._threads)


def _use(threads: int) -> None:
    # torch.set_num_threads makes these two calls, but it also empties oneDNN's cache, and
    # filling that again costs a small CNN 3% of each step.
    try:
        _LIBRARIES.MKL_Set_Num_Threads_Local(threads)
        _LIBRARIES.omp_set_num_threads(threads)
    except AttributeError:  # a torch without MKL
        pass
    if torch.get_num_threads() != threads:  # that one, or one that is given another OpenMP
        torch.set_num_threads(threads)
