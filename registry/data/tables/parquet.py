"""Parquet files, and Arrow tables."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.compute
import pyarrow.parquet

from registry.data.tables.cells import BATCH_ROWS, Cells, distinct_names
from registry.data.tables.limits import LINE_LIMIT, Allowance
from registry.errors import InputError, gist


def read_parquet(path: Path) -> Iterator[Cells]:
    """Read a Parquet file's rows. Repeated values stay packed until their size is known."""
    try:
        described = pyarrow.parquet.read_metadata(path)
        allowance = Allowance(path)
        start = 1
        groups = map(described.row_group, range(described.num_row_groups))
        chunks = [group.column(number) for group in groups for number in range(group.num_columns)]
        Allowance(path).spend(sum(chunk.total_uncompressed_size + chunk.num_values for chunk in chunks))
        packed = {c.path_in_schema for c in chunks} - {c.path_in_schema for c in chunks if not c.has_dictionary_page}
        file = pyarrow.parquet.ParquetFile(path, read_dictionary=[name for name in packed if ".key_value." not in name])
        # A nested column cannot be read across two groups, each of which has its own dictionary.
        for whole in (b for group in range(described.num_row_groups) for b in file.iter_batches(BATCH_ROWS, [group])):
            size = sum(map(_size, whole.columns))
            allowance.spend(size)
            step = max(1, len(whole) * LINE_LIMIT // max(size, 1))
            for part in (whole.slice(first, step) for first in range(0, len(whole), step)):
                rows = arrow_rows(part, file.schema_arrow)
                yield Cells(range(start, start + len(rows)), rows)
                start += len(rows)
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{path} cannot be read as Parquet: {gist(error)}") from None


def arrow_rows(batch: Any, schema: Any) -> list[dict[str, Any]]:
    """A batch's rows. Labels that Hugging Face stores as numbers get the names that it notes beside them."""
    columns = dict(zip(distinct_names(batch.schema.names), map(_cells, batch.schema, batch.columns), strict=True))
    with suppress(KeyError, TypeError, ValueError, AttributeError):
        for name, feature in json.loads(schema.metadata[b"huggingface"])["info"]["features"].items():
            if isinstance(feature, dict) and (
                names := dict(enumerate(feature.get("feature", feature).get("names", ())))
            ):
                columns[name] = [
                    list(map(names.get, c)) if isinstance(c, list) else names.get(c) for c in columns[name]
                ]
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _size(array: Any) -> int:
    if isinstance(array, pyarrow.DictionaryArray) and str(array.type.value_type).endswith(("string", "binary")):
        return int(
            pyarrow.compute.sum(pyarrow.compute.binary_length(array.dictionary).take(array.indices)).as_py() or 0
        )
    if isinstance(array, pyarrow.StructArray):
        return sum(map(_size, array.flatten()))
    is_list = isinstance(array, pyarrow.ListArray) and not isinstance(array, pyarrow.MapArray)
    return _size(array.flatten()) if is_list else int(array.nbytes)


def _cells(field: Any, column: Any) -> list[Any]:
    """pandas stores a period as a count of its units since 1970."""
    notes = field.metadata or {}
    if notes.get(b"ARROW:extension:name") == b"pandas.period" or hasattr(field.type, "freq"):
        import pandas

        unit = getattr(field.type, "freq", None) or json.loads(notes[b"ARROW:extension:metadata"])["freq"]
        counts = getattr(column, "storage", column).to_pylist()
        return [None if count is None else pandas.Period(ordinal=count, freq=unit) for count in counts]
    try:
        return list(column.to_pylist())
    except (ValueError, OverflowError):
        return list(map(_cell, column))


def _cell(scalar: Any) -> Any:
    """A value that Python cannot hold, such as a date in the year 50,000, is left for its row to be named."""
    try:
        return scalar.as_py()
    except (ValueError, OverflowError):
        return f"unreadable {scalar.type}".encode()
