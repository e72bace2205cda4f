"""Rows under a header, as delimited text and spreadsheets have them. The header is the row with the wanted columns."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from registry.errors import InputError, some
from registry.tables.cells import BATCH_ROWS, AnyOf, Batch, cell_text, column_key, no_columns
from registry.tables.limits import LINE_LIMIT

HEADER_ROWS = 50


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


def under_header(path: Path, rows: Iterator[tuple[int, list[Any]]]) -> Iterator[Batch]:
    """The rows that are not empty. The first of `rows`, each with its line, is the header."""
    header = _names(path, next(rows)[1])
    width, lines, kept, faults, size = len(header), list[int](), list[Any](), dict[int, str](), 0
    for line, cells in rows:
        try:
            content = "".join(cells)
        except TypeError:
            content = "".join(map(cell_text, cells))
        if not content or content.isspace():
            continue
        if len(cells) != width:
            if any(map(cell_text, cells[width:])):
                faults[line] = "more fields than the header"
            cells = [*cells[:width], *[""] * (width - len(cells))]
        lines.append(line)
        kept.append(cells)
        size += len(content)
        if len(kept) == BATCH_ROWS or size > LINE_LIMIT // 2:
            yield Batch(lines, kept, header, faults)
            lines, kept, faults, size = [], [], {}, 0
    if kept:
        yield Batch(lines, kept, header, faults)


def _names(path: Path, cells: Sequence[Any]) -> list[str]:
    header = list(map(cell_text, cells))
    while not header[-1]:
        header.pop()
    keys = [column_key(name) for name in header if name]
    if twice := {key for key in keys if keys.count(key) > 1}:
        raise InputError(f"{path} has more than one column named {some(map(repr, sorted(twice)))}. Rename one.")
    return [name or f"column {number}" for number, name in enumerate(header, 1)]
