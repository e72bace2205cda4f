"""Read a table from a file: delimited text, JSON, Parquet or a spreadsheet."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from registry.data.tables.cells import Cells, Record, check_single
from registry.data.tables.delimited import read_delimited
from registry.data.tables.json_rows import read_json_rows
from registry.data.tables.limits import DOCUMENT_LIMIT, Allowance
from registry.data.tables.sheets import SHEETS, read_sheet
from registry.data.tables.text import lines_of, unpacked_name
from registry.errors import InputError, NoRowsError

_PARQUET = (".parquet", ".pq")
_SIGNATURES = {
    b"PAR1\x15": "Parquet",
    rb"ORC[^ -~]": "ORC",
    b"Obj\x01": "Avro",
    b"ARROW1": "Arrow",
    b"SQLite format": "SQLite",
}


def looks_like_a_table(path: Path) -> bool:
    """Whether a file has the name of a table, or the first bytes of one."""
    endings = (".csv", ".tsv", ".json", ".jsonl", ".ndjson", *_PARQUET, *SHEETS)
    return unpacked_name(path).endswith(endings) or bool(path.is_file() and _binary_format(path))


def read_batches(
    path: Path, wanted: Sequence[str], encoding: str = "utf-8-sig", verbatim: bool = False
) -> Iterator[Cells]:
    """The rows that are not empty. The header is the first row that has the `wanted` columns."""
    if not path.is_file():
        raise InputError(f"There is no file {path}.")
    try:
        if (form := _binary_format(path)) not in ("Parquet", None):
            raise InputError(f"{path} is in the format {form}, which is not read. Export it as Parquet, CSV or JSON.")
        if form or path.suffix.lower() in _PARQUET:
            from registry.data.tables.parquet import read_parquet

            yield from read_parquet(path)
        elif path.suffix.lower() in SHEETS:
            yield from read_sheet(path, wanted, verbatim)
        elif _is_json(path, encoding):
            yield from read_json_rows(path, wanted, encoding)
        else:
            yield from read_delimited(path, wanted, encoding, verbatim)
    except MemoryError:
        raise Allowance(path).exceeded() from None


def read_table(path: Path, wanted: Sequence[str], encoding: str = "utf-8-sig") -> Iterator[Record]:
    """The rows one by one, the empty ones too, with every cell as it was written."""
    for batch in read_batches(path, wanted, encoding, verbatim=True):
        check_single(path, wanted, batch.names())
        yield from batch.records()


def _binary_format(path: Path) -> str | None:
    with path.open("rb") as file:
        start = file.read(16)
    return next((name for signature, name in _SIGNATURES.items() if re.match(signature, start)), None)


def _is_json(path: Path, encoding: str) -> bool:
    if not (opening := next(filter(str.strip, lines_of(path, encoding, DOCUMENT_LIMIT)), None)):
        raise NoRowsError(f"{path} is empty.")
    return unpacked_name(path).endswith((".json", ".jsonl")) or bool(re.match(r"\s*(\{|\[\s*(\{|$))", opening))
