"""Write a table, a batch at a time, as delimited text, JSON Lines or Parquet."""

import csv
import gzip
import json
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from io import BytesIO
from pathlib import Path
from typing import Any

from registry.errors import InputError
from registry.store.files import new_file

Rows = Sequence[Mapping[str, Any]]
_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"\s*[+-]?(\d+[.,]?\d*|\.\d+)([eE][+-]?\d+)?%?\s*")


class TableWriter:
    """A table on its way to a file. It is shown all the rows first, so that writing them cannot fail half-way."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.suffix = Path(path.name.lower().removesuffix(".gz")).suffix
        if self.suffix not in (".csv", ".tsv", ".jsonl", ".parquet"):
            raise InputError(f"{path} cannot be written. End its name in .csv, .tsv, .jsonl or .parquet.")
        self.columns: dict[str, Any] = {}
        """The columns, each with its type for Parquet."""

    def expect(self, rows: Rows) -> None:
        """Take note of some rows' columns. In Parquet, one whose values have no common type becomes text."""
        for name in dict.fromkeys(name for row in rows for name in row):
            known = self.columns.get(name)
            self.columns[name] = (
                _type_for([row.get(name) for row in rows], known) if self.suffix == ".parquet" else None
            )

    @contextmanager
    def open(self) -> Iterator[Callable[[Rows], object]]:
        """A context with the function that writes a batch. The file appears when all is written."""
        with new_file(self.path) as temporary:
            if self.suffix == ".parquet":
                import pyarrow.parquet

                schema = pyarrow.schema({_as_text(name): kind for name, kind in self.columns.items()})
                with pyarrow.parquet.ParquetWriter(temporary, schema) as parquet:
                    yield lambda rows: parquet.write_table(pyarrow.table(self._arrays(rows), schema=schema))
                return
            opener: Any = gzip.open if self.path.suffix.lower() == ".gz" else open
            with opener(temporary, "wt", encoding="utf-8", errors="backslashreplace", newline="") as file:
                if self.suffix == ".jsonl":
                    yield lambda rows: file.writelines(_as_json(row) + "\n" for row in rows)
                    return
                writer = csv.writer(file, delimiter="\t" if self.suffix == ".tsv" else ",")
                writer.writerow(map(_inert, self.columns))
                yield lambda rows: writer.writerows([_inert(row.get(name)) for name in self.columns] for row in rows)

    def _arrays(self, rows: Rows) -> list[Any]:
        import pyarrow

        return [
            pyarrow.array([_as_text(row.get(name)) if kind == "string" else row.get(name) for row in rows], kind)
            for name, kind in self.columns.items()
        ]


def write_table(path: Path, rows: Rows) -> None:
    """Write rows that are all at hand."""
    writer = TableWriter(path)
    writer.expect(rows)
    with writer.open() as write:
        write(rows)


def _type_for(values: list[Any], known: Any) -> Any:
    import pyarrow.parquet

    with suppress(pyarrow.ArrowException, OverflowError, UnicodeError):
        table = pyarrow.table({"column": values})
        pyarrow.parquet.write_table(table, BytesIO())
        # Only nulls give way: a whole number that became a float could lose digits.
        schemas = [table.schema, pyarrow.schema({"column": known or pyarrow.null()})]
        return pyarrow.unify_schemas(schemas).field(0).type
    return pyarrow.string()


def _as_text(value: object) -> str | None:
    if value is None:
        return None
    text = _as_json(value) if isinstance(value, dict | list) else str(value)
    return text.encode(errors="backslashreplace").decode()


def _as_json(value: object) -> str:
    def finite(part: object) -> object:
        if isinstance(part, Mapping):
            return {key: finite(item) for key, item in part.items()}
        if isinstance(part, list):
            return list(map(finite, part))
        return None if isinstance(part, float) and not math.isfinite(part) else part

    return json.dumps(finite(value), ensure_ascii=False, default=str)


def _inert(value: object) -> str | None:
    """A spreadsheet would run a cell that starts like a formula, unless an apostrophe marks it as text."""
    text = None if value != value else _as_text(value)
    return f"'{text}" if text and _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text
