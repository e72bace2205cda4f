"""A table's long cells on disk, so that its rows take little memory while they are sorted and split."""

import marshal
import os
from array import array
from collections.abc import Iterator, Mapping, Sequence
from typing import IO, Any

import numpy as np
from pandas import DataFrame

_LONG = ("text", "summary", "time")
_ROWS_AT_ONCE = 20_000


class Shelf:
    """Keeps cells in a file. A row that has left its cells here has their `place`."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._ends = array("q", [0])

    def put(self, columns: Mapping[str, Sequence[Any]]) -> "np.ndarray":
        """Take some rows' long cells, and give their places."""
        first = len(self._ends) - 1
        for cells in zip(*(columns[name] for name in _LONG), strict=True):
            self._ends.append(self._ends[-1] + self._file.write(marshal.dumps(cells)))
        return np.arange(first, len(self._ends) - 1, dtype=np.uint32)

    def cells(self, rows: DataFrame) -> DataFrame:
        """Some rows with their cells."""
        self._file.flush()
        ends = self._ends
        stored = (os.pread(self._file.fileno(), ends[n + 1] - ends[n], ends[n]) for n in rows["place"].tolist())
        return rows.assign(**DataFrame(map(marshal.loads, stored), rows.index, list(_LONG), dtype=object))


def in_parts(rows: DataFrame, shelf: Shelf | None) -> Iterator[DataFrame]:
    """Some rows with all their cells, a few at a time."""
    for start in range(0, len(rows) or 1, _ROWS_AT_ONCE):
        part = rows[start : start + _ROWS_AT_ONCE]
        yield shelf.cells(part) if shelf else part
