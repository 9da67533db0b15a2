"""Recognises a full temporary folder behind the errors of other libraries."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import gettempdir

from trainrelay.disk.scratch import scratch_folder
from trainrelay.errors import TrainrelayError

_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_PROBE_BYTES = 1 << 16


@contextmanager
def working_folder(purpose: str) -> Iterator[Path]:
    """A scratch folder that says so when it runs out of room."""
    try:
        with scratch_folder(purpose) as folder:
            yield folder
    except TrainrelayError:
        raise
    except Exception as error:
        _raise_if_caused_by_full_disk(error)
        raise


def raise_if_full(error: BaseException, folder: Path) -> None:
    """Call this when an exporter has failed. It spoils the files that it left in `folder`.

    Writers in C++ report a failed write with no errno, so one more write is tried here.
    """
    _raise_if_caused_by_full_disk(error)
    try:
        for file in [each for each in folder.iterdir() if each.is_file()] or [folder / "probe"]:
            with file.open("ab") as out:
                out.write(os.urandom(_PROBE_BYTES))
    except OSError as failure:
        _raise_if_caused_by_full_disk(failure)


def _raise_if_caused_by_full_disk(error: BaseException | None) -> None:
    while error is not None:
        if isinstance(error, OSError) and error.errno in _FULL:
            raise TrainrelayError(
                f"cannot write to the temporary folder {gettempdir()}: {os.strerror(error.errno)}\n"
                "Make room there, or set TMPDIR to a folder that can hold the model"
            ) from None
        error = error.__cause__ or error.__context__
