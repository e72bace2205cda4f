"""The text and the date of each row that is to be answered. No row may be dropped, so a bad one is an error."""

from datetime import date
from typing import Any, NamedTuple

from registry.errors import InputError
from registry.rows.dates import DateColumn
from registry.rows.settings import Data
from registry.tables.cells import ABSENT, Record, cell_in, cell_text, no_columns
from registry.tables.conversations import question_in, wanted_columns
from registry.tables.fields import Several, names_of, text_in
from registry.values.period import Period


class Question(NamedTuple):
    """One row to answer."""

    text: str
    date: int
    """A code of the reader's date column."""
    warnings: list[str]


class Questions:
    """Reads rows as questions. `unit` is what messages call a row's number."""

    def __init__(self, data: Data, origin: str, unit: str, converses: bool) -> None:
        self.columns, self.origin, self.unit = data.columns, origin, unit
        self.converses = converses
        self.texts = wanted_columns(data.columns.text) if converses else names_of(data.columns.text)
        self.dates, self.today = DateColumn(data.date_format), Period.parse(date.today())

    def read(self, record: Record) -> Question:
        """A row without a date is answered for today."""
        cells = record.cells
        given = cell_in(cells, self.columns.date)
        where = f"{self.origin}, {self.unit} {record.line},"
        if record.fault:
            raise InputError(f"{where} has {record.fault}.")
        text = self._text(cells, where)
        undated = given is ABSENT or not cell_text(given)
        if (code := self.dates.code(self.today if undated else given)) is None:
            raise InputError(
                f"{where} has the date {given!r:.60}, which cannot be read. Write it as 2015-03-14, 2015-03 or 2015."
            )
        question = Question(text, code, [])
        if not question.text:
            question.warnings.append("The prediction for an empty text means nothing.")
        if undated and len(cells) > 1:  # Another column may hold the date under another name.
            question.warnings.append(f"There is no `{self.columns.date}`, so the model for today has answered.")
        return question

    def _text(self, cells: dict[str, Any], where: str) -> str:
        parts = Several((name, cell_in(cells, name)) for name in self.texts)
        if any(part is ABSENT for part in parts.values()):
            raise no_columns(where, self.texts, cells)
        try:
            text = question_in(cells, self.columns.text) if self.converses else text_in(parts)
        except InputError as error:
            raise InputError(f"{where} has {error}.") from None
        if text is None:
            raise InputError(f"{where} has a text that is not plain text.")
        return text
