"""The root cause of a store's error, which MLflow and SQLAlchemy bury under their own words."""

import errno
import re
from collections.abc import Iterator
from pathlib import Path

from trainrelay.disk import dirs

# How SQLAlchemy quotes the database's own error, which is all that a server passes on.
_FROM_DATABASE = re.compile(r"\((?:sqlite3|psycopg2?|pymysql|MySQLdb|pyodbc)\.[\w.]+\) (.+)")
_FROM_SYSTEM = re.compile(r"\[Errno -?\d+\] ([^:'\"\n]+)")
# MLflow gives the status of a server's error last, after three copies of the address.
_STATUS = re.compile(r"too many (\d{3}) error responses")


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
    full = "No space left on device: " if database and dirs.is_full(database.parent) else ""
    for each in reversed(chain):
        if quoted := _FROM_DATABASE.search(str(each)) or _FROM_SYSTEM.search(str(each)):
            return full + quoted[1].strip()[:400]
    # A failed download gives its reason only after the address and a banner.
    text = str(error).rpartition(" #####\n")[2].strip() or type(error).__name__
    return full + text.splitlines()[0][:400]


def _chain(error: BaseException | None, end: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and error is not end and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__
