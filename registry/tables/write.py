"""Write a table as delimited text, JSON Lines or Parquet."""

import csv
import gzip
import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from registry.errors import InputError
from registry.files import new_file


def write_table(path: Path, rows: Sequence[dict[str, Any]]) -> None:
    columns = list(dict.fromkeys(name for row in rows for name in row))
    suffix = output_format(path)
    with new_file(path) as temporary:
        if suffix == ".parquet":
            import pyarrow.parquet

            table = pyarrow.table({name: _arrow_column([row.get(name) for row in rows]) for name in columns})
            pyarrow.parquet.write_table(table, temporary)
            return
        opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
        with opener(temporary, "wt", encoding="utf-8", errors="backslashreplace", newline="") as file:
            if suffix == ".jsonl":
                file.writelines(json.dumps(row, ensure_ascii=False, default=str) + "\n" for row in rows)
            else:
                writer = csv.DictWriter(file, columns, delimiter="\t" if suffix == ".tsv" else ",")
                writer.writeheader()
                writer.writerows(rows)


def output_format(path: Path) -> str:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix not in (".csv", ".tsv", ".jsonl", ".parquet"):
        raise InputError(f"{path} cannot be written. End its name in .csv, .tsv, .jsonl or .parquet.")
    return suffix


def _arrow_column(values: list[Any]) -> Any:
    import pyarrow

    with suppress(pyarrow.ArrowException):
        return pyarrow.array(values)
    return pyarrow.array([None if value is None else str(value) for value in values])
