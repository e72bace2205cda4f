"""Spreadsheets. Their reader holds a whole sheet and aborts if it cannot, so it runs apart, with a memory limit."""

import pickle
import resource
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

from registry.data.tables.cells import Cells
from registry.data.tables.header import HEADER_ROWS, has_columns, header_among, under_header
from registry.data.tables.limits import Allowance
from registry.errors import InputError, gist, some

SHEETS = (".xlsx", ".xlsm", ".xls", ".ods")
_INTERPRETER = 400 << 20


def read_sheet(path: Path, wanted: Sequence[str], keep_empty: bool) -> Iterator[Cells]:
    """The rows of the one sheet that has the wanted columns."""
    import_module("python_calamine")  # If it is not installed, the message names the extra.
    done = subprocess.run([sys.executable, "-Pm", __name__, path.resolve()], capture_output=True, check=False)
    if done.returncode:
        raise Allowance(path).exceeded()
    sheets = pickle.loads(done.stdout)
    if isinstance(sheets, str):
        raise InputError(f"{path} cannot be read as a workbook: {sheets}")
    fitting = [name for name, rows in sheets.items() if any(has_columns(row, wanted) for row in rows[:HEADER_ROWS])]
    if len(fitting) > 1:
        raise InputError(f"The sheets {some(fitting)} of {path} all hold such a table. Save one as a file of its own.")
    rows: list[Any] = sheets[fitting[0]] if fitting else next(iter(sheets.values()), [])
    start = header_among(rows[:HEADER_ROWS], wanted, path)
    return under_header(enumerate(rows[start:], start + 1), keep_empty)


def _sheets(path: Path) -> dict[str, Any] | str:
    from python_calamine import CalamineError, CalamineWorkbook

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(ValueError):  # A lower limit stands.
        resource.setrlimit(resource.RLIMIT_DATA, (_INTERPRETER + 2 * Allowance(path).left,) * 2)
    try:
        book = CalamineWorkbook.from_path(path)
        return {name: book.get_sheet_by_name(name).to_python(skip_empty_area=False) for name in book.sheet_names}
    except (CalamineError, OSError) as error:
        return gist(error)


if __name__ == "__main__":
    pickle.dump(_sheets(Path(sys.argv[1])), sys.stdout.buffer)
