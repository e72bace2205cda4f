"""Tables that a program already holds: a DataFrame, an Arrow table, a Hugging Face dataset, or a list of dicts."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from registry.data.tables.cells import BATCH_ROWS, Cells, batched, distinct_names
from registry.data.tables.read import read_batches
from registry.errors import InputError
from registry.store.files import StrPath

Table: TypeAlias = StrPath | Iterable[Mapping[str, Any]] | Any
"""A path, a pandas or Polars DataFrame, an Arrow table, a `datasets.Dataset` or a list of dicts."""
IN_MEMORY = "The table"
"""What messages call one that has no name."""


def is_path(table: Table) -> bool:
    """Whether a table is given by its path."""
    return isinstance(table, str | os.PathLike)


def batches_of(table: Table, wanted: Sequence[str] = (), encoding: str = "utf-8-sig") -> Iterator[Cells]:
    """The rows of a file or of a table in memory, numbered from 1."""
    if is_path(table):
        return read_batches(Path(os.fspath(table)).expanduser(), wanted, encoding)  # type: ignore[arg-type]
    return batched((number, _cells(number, row)) for number, row in enumerate(_rows(table), 1))


def _cells(number: int, row: object) -> dict[str, Any]:
    if not isinstance(row, Mapping):
        raise InputError(f"Row {number} is {row!r:.60}, not a dict of columns such as `date`, `text` and `label`.")
    return {str(name): value for name, value in row.items()}


def _rows(table: Any) -> Iterable[Any]:
    if hasattr(table, "itertuples"):
        frame = table.reset_index() if any(n is not None and n not in table for n in table.index.names) else table
        plain = frame.astype(object).where(frame.notna(), None)
        names = distinct_names(map(str, frame.columns))
        return (dict(zip(names, row, strict=True)) for row in plain.itertuples(index=False, name=None))
    if features := getattr(table, "features", None):
        classes = {column: feature.names for column, feature in features.items() if hasattr(feature, "int2str")}
        return (
            cells | {c: None if cells[c] in (None, -1) else names[cells[c]] for c, names in classes.items()}
            for cells in table.with_format(None)
        )
    table = table.collect() if hasattr(table, "collect") else table  # A lazy frame of Polars.
    if hasattr(table, "__arrow_c_stream__"):
        import pyarrow

        from registry.data.tables.parquet import arrow_rows

        whole = pyarrow.table(table)
        return (row for batch in whole.to_batches(BATCH_ROWS) for row in arrow_rows(batch, whole.schema))
    if isinstance(table, Mapping) or not isinstance(table, Iterable):
        raise InputError(
            f"A {type(table).__name__} is not a table. Give a path, a DataFrame, one split of a "
            f"dataset or a list of dicts."
        )
    return table
