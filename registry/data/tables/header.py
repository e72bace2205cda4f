"""Rows under a header, as delimited text and spreadsheets have them. The header is the row with the wanted columns."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from registry.data.tables.cells import BATCH_ROWS, AnyOf, Cells, cell_text, column_key, distinct_names, no_columns
from registry.data.tables.limits import LINE_LIMIT

HEADER_ROWS = 50
NumberedRow: TypeAlias = tuple[int, list[Any]]


def has_columns(cells: Sequence[Any], wanted: Sequence[str]) -> bool:
    """Whether a row could be the header."""
    keys = set(map(column_key, cells))
    return not any(
        keys.isdisjoint(map(column_key, name.names if isinstance(name, AnyOf) else [name])) for name in wanted
    )


def header_among(rows: Sequence[Sequence[Any]], wanted: Sequence[str], path: Path) -> int:
    """The header's place among some rows. A title can hold a column's name too, so the widest that fits wins."""

    def width(cells: Sequence[Any]) -> int:
        return sum(0 < len(cell_text(cell)) < 60 for cell in cells)

    if fitting := [number for number, cells in enumerate(rows) if has_columns(cells, wanted)]:
        return max(fitting, key=lambda number: width(rows[number]))
    likeliest = max(rows, key=lambda row: (sum(has_columns(row, [n]) for n in wanted), width(row) > 1), default=())
    raise no_columns(path, wanted, likeliest)


def under_header(rows: Iterator[NumberedRow], keep_empty: bool) -> Iterator[Cells]:
    """The rows in batches. The first of `rows` is the header."""
    header = _names(next(rows)[1])
    width = len(header)
    batch: list[NumberedRow] = []
    faults: dict[int, str] = {}
    size = 0
    for line, cells in _without_padding(rows, width) if keep_empty else rows:
        content = _content(cells)
        if not (content or keep_empty):
            continue
        if any(map(cell_text, cells[width:])):
            faults[line] = "more fields than the header"
        batch.append((line, cells if len(cells) == width else [*cells[:width], *[""] * (width - len(cells))]))
        size += len(content) + width
        if len(batch) == BATCH_ROWS or size > LINE_LIMIT // 2:
            yield _batch(batch, header, faults)
            batch = []
            faults = {}
            size = 0
    if batch:
        yield _batch(batch, header, faults)


def _batch(rows: Sequence[NumberedRow], header: Sequence[str], faults: dict[int, str]) -> Cells:
    lines, cells = zip(*rows, strict=True)
    return Cells(lines, cells, header, faults)


def _content(cells: Sequence[Any]) -> str:
    try:
        return "".join(cells).strip()
    except TypeError:
        return "".join(map(cell_text, cells))


def _without_padding(rows: Iterator[NumberedRow], width: int) -> Iterator[NumberedRow]:
    """Drop the blank lines that are no rows, and the empty rows that spreadsheets leave at the end.

    In a table of one column, a blank line before other rows is an empty cell, and so is `""` anywhere.
    """
    empty_lines: list[int] = []
    for line, cells in rows:
        if _content(cells) or (width == 1 and cells == [""]):
            yield from ((empty_line, []) for empty_line in empty_lines)
            empty_lines.clear()
            yield line, cells
        elif width == 1 or len(cells) > 1:
            empty_lines.append(line)


def _names(cells: Sequence[Any]) -> list[str]:
    header = list(map(cell_text, cells))
    while not header[-1]:
        header.pop()
    return distinct_names(name or f"column {number}" for number, name in enumerate(header, 1))
