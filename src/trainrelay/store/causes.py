"""The root cause of a store's error, which MLflow and SQLAlchemy bury under their own words."""

import errno
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

# How SQLAlchemy quotes the database's own error, which is all that a server passes on.
_FROM_DATABASE = re.compile(r"\((?:sqlite3|psycopg2?|pymysql|MySQLdb|pyodbc)\.[\w.]+\) (.+)")
_FROM_SYSTEM = re.compile(r"\[Errno -?\d+\] ([^:'\"\n]+)")
# MLflow gives the status of a server's error last, after three copies of the address.
_STATUS = re.compile(r"too many (\d{3}) error responses")
_NEARLY_NOTHING_BYTES = 1 << 16


def root_cause(error: BaseException, earlier: BaseException | None, database: Path | None) -> str:
    """One line. `earlier` was being handled before the store was called, so it is no cause.

    `database` is the store's file, if it has one on this machine.
    """
    chain = list(_chain(error, earlier))
    for each in chain:
        if isinstance(each, OSError) and each.strerror:
            own_disk = database is None and each.errno in (errno.ENOSPC, errno.EDQUOT)
            return each.strerror + (" (on this machine)" if own_disk else "")
        if status := _STATUS.search(str(each)):
            return f"it answered with status {status[1]}"
    for each in reversed(chain):
        if quoted := _FROM_DATABASE.search(str(each)) or _FROM_SYSTEM.search(str(each)):
            return _of_full_disk(database) + quoted[1].strip()[:400]
    # A failed download gives its reason only after the address and a banner.
    text = str(error).rpartition(" #####\n")[2].strip() or type(error).__name__
    return _of_full_disk(database) + text.splitlines()[0][:400]


def _chain(error: BaseException | None, end: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and error is not end and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def _of_full_disk(database: Path | None) -> str:
    """SQLite reports a full disk in several ways, such as a file that it cannot open."""
    with suppress(OSError):
        if database and shutil.disk_usage(database.parent).free < _NEARLY_NOTHING_BYTES:
            return "No space left on device: "
    return ""
