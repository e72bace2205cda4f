"""The text and the date of each row that is to be answered. No row may be dropped, so a bad one is an error."""

from datetime import date
from typing import NamedTuple

from pipelines.data.dates import DateColumn
from pipelines.data.settings import Data
from registry.errors import InputError
from registry.tables.cells import ABSENT, Record, cell_in, cell_text, no_columns, tidy
from registry.values.period import Period


class Question(NamedTuple):
    """One row to answer."""

    text: str
    date: int
    """A code of the reader's date column."""
    warnings: list[str]


class Questions:
    """Reads rows as questions. `unit` is what messages call a row's number."""

    def __init__(self, data: Data, origin: str, unit: str) -> None:
        self.columns, self.origin, self.unit = data.columns, origin, unit
        self.dates, self.today = DateColumn(data.date_format), Period.parse(date.today())

    def read(self, record: Record) -> Question:
        """A row without a date is answered for today."""
        cells = record.cells
        text, given = (cell_in(cells, name) for name in (self.columns.text, self.columns.date))
        where = f"{self.origin}, {self.unit} {record.line},"
        if record.fault or isinstance(text, list | dict | bytes):
            raise InputError(f"{where} has {record.fault or 'a text that is not plain text'}.")
        if text is ABSENT:
            raise no_columns(where, [self.columns.text], record.cells)
        undated = given is ABSENT or not cell_text(given)
        if (code := self.dates.code(self.today if undated else given)) is None:
            raise InputError(
                f"{where} has the date {given!r:.60}, which cannot be read. Write it as 2015-03-14, 2015-03 or 2015."
            )
        question = Question(tidy(cell_text(text)), code, [])
        if not question.text:
            question.warnings.append("The prediction for an empty text means nothing.")
        if undated and len(cells) > 1:  # Another column may hold the date under another name.
            question.warnings.append(f"There is no `{self.columns.date}`, so the model for today has answered.")
        return question
