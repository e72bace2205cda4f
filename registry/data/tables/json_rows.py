"""JSON Lines, and tables that are one JSON value."""

import json
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from registry.data.tables.cells import ABSENT, BATCH_ROWS, Cells, batched, cell_in
from registry.data.tables.limits import DOCUMENT_LIMIT, LINE_LIMIT
from registry.data.tables.text import lines_of, unpacked_name
from registry.errors import InputError
from registry.values.documents import MIB

_MOST_VALUES = 5_000_000


def read_json_rows(path: Path, wanted: Sequence[str], encoding: str) -> Iterator[Cells]:
    """Read JSON Lines; an array of objects, alone or in an object; or what pandas' `to_json` writes."""
    first = list(islice(filter(str.strip, lines_of(path, encoding, DOCUMENT_LIMIT)), 2))
    named = unpacked_name(path).endswith(".jsonl") and not first[0].lstrip().startswith("[")
    if named or (len(first) == 2 and isinstance(_value(first[0], path), dict)):
        return _lines(path, encoding)
    return batched(enumerate(_rows_in(_document(path, encoding), wanted, path), 1))


def _check_values(text: str, path: Path) -> None:
    """Refuse JSON of very many small values, each of which takes far more memory than its text."""
    if len(text) > _MOST_VALUES and sum(map(text.count, "{[,")) > _MOST_VALUES:
        raise InputError(
            f"{path} is one JSON value, with more than the limit of {_MOST_VALUES:,} commas and brackets for that. "
            "Save it as JSON Lines."
        )


def _value(text: str, path: Path) -> Any:
    _check_values(text, path)
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _lines(path: Path, encoding: str) -> Iterator[Cells]:
    lines: list[int] = []
    rows: list[Any] = []
    size = 0
    for number, line in enumerate(lines_of(path, encoding), 1):
        if line.isspace():
            continue
        if not isinstance(cells := _value(line, path), dict):
            raise InputError(f"Line {number} of {path} is not a JSON object. Put one whole object on each line.")
        lines.append(number)
        rows.append(cells)
        size += len(line)
        if len(rows) == BATCH_ROWS or size > LINE_LIMIT // 2:
            yield Cells(lines, rows)
            lines = []
            rows = []
            size = 0
    if rows:
        yield Cells(lines, rows)


def _document(path: Path, encoding: str) -> Any:
    lines = []
    size = 0
    for line in lines_of(path, encoding, DOCUMENT_LIMIT):
        lines.append(line)
        if (size := size + len(line)) > DOCUMENT_LIMIT:
            raise InputError(
                f"{path} is one JSON value, and larger than the limit of {DOCUMENT_LIMIT // MIB} MiB for that. "
                "Save it as JSON Lines."
            )
    text = "".join(lines)
    _check_values(text, path)
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise InputError(f"Line {error.lineno} of {path} is not valid JSON: {error.msg}.") from None
    except (ValueError, RecursionError):
        raise InputError(f"{path} has JSON that is nested too deeply, or a number that is too long.") from None


def _rows_in(value: Any, wanted: Sequence[str], path: Path) -> list[dict[str, Any]]:
    try:
        if isinstance(value, dict):
            found = [cell_in(value, name) for name in wanted]
            arrays = [part for part in value.values() if isinstance(part, list) and part and isinstance(part[0], dict)]
            if found and all(isinstance(column, dict) for column in found):
                value = [{name: column.get(key) for name, column in value.items()} for key in found[0]]
            elif found and all(isinstance(column, list) for column in found):
                value = [dict(zip(value, cells, strict=True)) for cells in zip(*value.values(), strict=True)]
            elif value.keys() >= {"columns", "data"} and not arrays:
                value = [dict(zip(map(str, value["columns"]), cells, strict=True)) for cells in value["data"]]
            elif (
                len(value) > 1
                and ABSENT in found
                and all(isinstance(row, dict) for row in value.values())
                and not arrays
            ):
                value = list(value.values())  # As `orient="index"` writes it.
            else:
                value = arrays[0] if ABSENT in found and len(arrays) == 1 else [value]
        wrong = next((number for number, row in enumerate(value, 1) if not isinstance(row, dict)), None)
    except (TypeError, ValueError, AttributeError):
        raise InputError(f"{path} holds no table. Save it as an array of objects, or as JSON Lines.") from None
    if wrong:
        raise InputError(f"Item {wrong} of {path} is not a JSON object.")
    return list(value)
