"""Read tables a row at a time: delimited text, JSON Lines, Parquet and xlsx."""

import csv
import gzip
import json
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

from registry.errors import InputError, gist, some
from registry.tables.cells import Record, cell_text, column_key, no_columns
from registry.values.documents import MIB

LINE_LIMIT = 16 * MIB
_HEADER_ROWS = 50
_SHEETS = (".xlsx", ".xlsm", ".xls", ".ods")


def read_table(path: Path, wanted: Sequence[str], encoding: str = "utf-8-sig") -> Iterator[Record]:
    """The rows that are not empty. The header is the first row that has the `wanted` columns."""
    if not path.is_file():
        raise InputError(f"There is no file {path}.")
    if path.suffix.lower() in (".parquet", ".pq"):
        return _parquet(path)
    if path.suffix.lower() in _SHEETS:
        return _sheet(path, wanted)
    return _text(path, wanted, encoding)


def _text(path: Path, wanted: Sequence[str], encoding: str) -> Iterator[Record]:
    with _lines(path, encoding) as lines:
        head = list(islice(lines, _HEADER_ROWS))
    opening = "".join(head).lstrip()[:1]
    if not opening:
        raise InputError(f"{path} is empty.")
    if opening == "[" and path.name.lower().removesuffix(".gz").endswith((".json", ".jsonl")):
        raise InputError(f"{path} is one JSON array. Save it as JSON Lines, with one object on each line.")
    if opening == "{" or ".jsonl" in path.suffixes:
        with _lines(path, encoding) as lines:
            yield from _json_lines(path, lines)
        return
    # Each line by itself, so that a stray quote in a title cannot hide the header.
    candidates = [
        (number, delimiter, next(csv.reader([line[:100_000]], delimiter=delimiter, skipinitialspace=True)))
        for number, line in enumerate(head)
        for delimiter in ",;\t|"
    ]
    skip, delimiter, _ = candidates[_header_among([cells for _, _, cells in candidates], wanted, path)]
    csv.field_size_limit(LINE_LIMIT)
    dialect: dict[str, Any] = {"delimiter": delimiter, "skipinitialspace": True, "strict": True}
    if delimiter == "\t":
        # Spreadsheets quote the fields of such a file, but most scripts write quotes as they come.
        with _lines(path, encoding) as lines:
            try:
                all(True for _ in csv.reader(islice(lines, skip, None), **dialect))
            except csv.Error:
                dialect["quoting"] = csv.QUOTE_NONE
    with _lines(path, encoding) as lines:
        yield from _records(path, _delimited(path, islice(lines, skip, None), skip, dialect))


@contextmanager
def _lines(path: Path, encoding: str) -> Iterator[Iterator[str]]:
    def limited(file: TextIO) -> Iterator[str]:
        while line := file.readline(LINE_LIMIT):
            if len(line) == LINE_LIMIT:
                raise InputError(f"{path} has a line longer than the limit of {LINE_LIMIT // MIB} MiB.")
            yield line

    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rt", encoding=encoding, newline="") as file:
            yield limited(file)
    except (UnicodeError, LookupError):
        raise InputError(
            f"{path} is not {encoding.removesuffix('-sig')} text. Save it as UTF-8, or name its encoding "
            "with --encoding or `data.encoding`."
        ) from None
    except (EOFError, gzip.BadGzipFile, zlib.error):
        raise InputError(f"{path} is truncated or is not a gzip file.") from None


def _delimited(
    path: Path, lines: Iterable[str], skipped: int, dialect: dict[str, Any]
) -> Iterator[tuple[int, Sequence[Any]]]:
    reader, line = csv.reader(lines, **dialect), skipped + 1
    try:
        for cells in reader:
            yield line, cells
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"The row at line {line} of {path} is not valid CSV ({error}). "
            'Close its quotes, and write a quote inside a field as "".'
        ) from None


def _json_lines(path: Path, lines: Iterable[str]) -> Iterator[Record]:
    for number, line in enumerate(lines, 1):
        if line.strip():
            try:
                cells = json.loads(line)
            except (ValueError, RecursionError):
                cells = None
            if not isinstance(cells, dict):
                raise InputError(f"Line {number} of {path} is not a JSON object. Put one whole object on each line.")
            yield Record(number, cells)


def _parquet(path: Path) -> Iterator[Record]:
    import pyarrow.parquet

    try:
        batches = pyarrow.parquet.ParquetFile(path).iter_batches(4096)
        for number, cells in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
            yield Record(number, cells)
    except pyarrow.ArrowException as error:
        raise InputError(f"{path} cannot be read as Parquet: {gist(error)}") from None


def _sheet(path: Path, wanted: Sequence[str]) -> Iterator[Record]:
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        book = CalamineWorkbook.from_path(path)
        sheets = {name: book.get_sheet_by_name(name).to_python(skip_empty_area=False) for name in book.sheet_names}
    except CalamineError as error:
        raise InputError(f"{path} cannot be read as a workbook: {gist(error)}") from None
    fitting = [name for name, rows in sheets.items() if any(_has(row, wanted) for row in rows[:_HEADER_ROWS])]
    if len(fitting) > 1:
        raise InputError(f"The sheets {some(fitting)} of {path} all hold such a table. Save one as a file of its own.")
    rows = sheets[fitting[0]] if fitting else next(iter(sheets.values()))
    start = _header_among(rows[:_HEADER_ROWS], wanted, path)
    return _records(path, enumerate(rows[start:], start + 1))


def _has(cells: Sequence[Any], wanted: Sequence[str]) -> bool:
    return set(map(column_key, wanted)) <= set(map(column_key, cells))


def _header_among(rows: Sequence[Sequence[Any]], wanted: Sequence[str], path: Path) -> int:
    """A title can hold a column's name too, so the widest row that fits wins."""

    def width(cells: Sequence[Any]) -> int:
        return sum(0 < len(cell_text(cell)) < 60 for cell in cells)

    if fitting := [number for number, cells in enumerate(rows) if _has(cells, wanted)]:
        return max(fitting, key=lambda number: width(rows[number]))
    likeliest = max(rows, key=lambda cells: (sum(_has(cells, [n]) for n in wanted), width(cells) > 1), default=())
    raise no_columns(path, wanted, likeliest)


def _records(path: Path, rows: Iterator[tuple[int, Sequence[Any]]]) -> Iterator[Record]:
    header = [cell_text(cell) for cell in next(rows)[1]]
    while not header[-1]:
        header.pop()
    keys = [column_key(name) for name in header if name]
    if twice := {key for key in keys if keys.count(key) > 1}:
        raise InputError(f"{path} has more than one column named {some(map(repr, sorted(twice)))}. Rename one.")
    header = [name or f"column {number}" for number, name in enumerate(header, 1)]
    for line, cells in rows:
        if any(map(cell_text, cells)):
            fault = "more fields than the header" if any(map(cell_text, cells[len(header) :])) else None
            yield Record(line, dict(zip(header, [*cells, *[""] * (len(header) - len(cells))], strict=False)), fault)
