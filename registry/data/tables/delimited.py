"""CSV and TSV, through Python's strict reader. No dialect is guessed from a sample: the header settles it."""

import csv
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from registry.data.tables.cells import Cells
from registry.data.tables.header import HEADER_ROWS, header_among, under_header
from registry.data.tables.limits import LINE_LIMIT
from registry.data.tables.text import lines_of
from registry.errors import InputError


def read_delimited(path: Path, wanted: Sequence[str], encoding: str, verbatim: bool) -> Iterator[Cells]:
    """Read CSV or TSV. With `verbatim`, empty rows stay, and so do leading spaces unless the header has them too."""
    head = [line[:100_000] for line in islice(lines_of(path, encoding), HEADER_ROWS)]
    csv.field_size_limit(LINE_LIMIT)
    # Each line by itself, so that a stray quote in a title cannot hide the header.
    places = [(number, delimiter) for number in range(len(head)) for delimiter in ",;\t|"]
    rows = [next(csv.reader([head[number]], delimiter=mark, skipinitialspace=True)) for number, mark in places]
    skip, mark = places[header_among(rows, wanted, path)]
    dialect: dict[str, Any] = {"delimiter": mark, "skipinitialspace": not verbatim or f"{mark} " in head[skip]}
    if mark == "\t" and not _is_quoted(islice(lines_of(path, encoding), skip, None), dialect):
        dialect["quoting"] = csv.QUOTE_NONE
    return under_header(_rows(path, islice(lines_of(path, encoding), skip, None), skip, dialect), verbatim)


def _is_quoted(lines: Iterator[str], dialect: dict[str, Any]) -> bool:
    """Spreadsheets quote the fields of a TSV, and most scripts write quotes as they come.

    Bare quotes show in one that never closes, or in a pair that would swallow whole rows.
    """
    tabs = list[int]()

    def counted() -> Iterator[str]:
        for line in lines:
            if line.strip():
                tabs.append(line.count("\t"))
            yield line

    reader = csv.reader(counted(), strict=True, **dialect)
    try:
        width = len(next(reader)) - 1
        tabs.clear()
        for _ in reader:
            if width and len(tabs) > 1 and set(tabs) == {width}:
                return False
            tabs.clear()
    except csv.Error:
        return False
    return True


def _rows(path: Path, lines: Iterable[str], skipped: int, dialect: dict[str, Any]) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(lines, strict=True, **dialect)
    line = skipped + 1
    try:
        for cells in reader:
            yield line, cells
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"The row at line {line} of {path} is not valid CSV ({error}). "
            'Close its quotes, and write a quote inside a field as "".'
        ) from None
