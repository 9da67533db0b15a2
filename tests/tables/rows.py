from trainrelay.errors import DataError
from trainrelay.tables.read import open_table


def read_table(path, expected=()):
    """Each row's cells. The first row that cannot be read raises `DataError`."""
    with open_table(path, expected) as table:
        for line, cells, problem in table.rows:
            if problem:
                raise DataError(f"{path}:{line}: {problem}")
            yield cells
