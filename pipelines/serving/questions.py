"""The text and the date of each row that is to be answered. No row may be dropped, so a bad one is an error."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import date
from typing import Any, NamedTuple

from registry.data.dates import DateColumn
from registry.data.settings import Data
from registry.data.tables.cells import ABSENT, AnyOf, Record, cell_in, cell_text, column_key
from registry.data.tables.conversations import question_in, wanted_columns
from registry.data.tables.fields import Several, names_of, text_in
from registry.errors import InputError, some
from registry.planning.query import TODAY
from registry.values.period import Period

_DATE_NAME = re.compile(r"(.*_)?(date|time|timestamp|datetime|period|day|month|year|created|published)(_?at)?")
_DATE_VALUE = re.compile(r"\d{4}-\d\d(-\d\d\S*)?( \S+)*|\d\d?[./]\d\d?[./]\d{4}( \S+)*")


class Question(NamedTuple):
    """One row to answer."""

    text: str
    date: int
    """A code of the reader's date column."""
    warnings: list[str]


class Questions:
    """Reads rows as a series' own table was read. `text` and `date` also stand for a lone column of another name.

    `unit` is what messages call a row's number.
    """

    def __init__(self, data: Data, origin: str, unit: str, converses: bool) -> None:
        self._columns = data.columns
        self._origin = origin
        self._unit = unit
        self._converses = converses
        self._today = Period.parse(date.today())
        self.dates = DateColumn(data.date_format)
        self.date_column = AnyOf(data.columns.date, "date")
        self.text_columns = wanted_columns(data.columns.text) if converses else names_of(data.columns.text)
        if not converses and len(self.text_columns) == 1:
            self.text_columns = [AnyOf(*self.text_columns, "text")]

    def read(self, record: Record) -> Question:
        """A row's question. One without a date is for today."""
        where = f"{self._origin}, {self._unit} {record.line},"
        if record.fault:
            raise InputError(f"{where} has {record.fault}.")
        text = self._text(record.cells, where)
        warnings = [] if text else ["The prediction for an empty text means nothing."]
        return Question(text, self._date(record.cells, where), warnings)

    def _text(self, cells: dict[str, Any], where: str) -> str:
        parts = Several((name, cell_in(cells, name)) for name in self.text_columns)
        if missing := [name for name, part in parts.items() if part is ABSENT]:
            raise InputError(
                f"{where} has no column {some(map(repr, missing))}. The model reads {some(self.text_columns)}, and the "
                f"row has: {some((str(name)[:40] for name in cells), 20) or 'none'}."
            )
        try:
            text = question_in(cells, self._columns.text) if self._converses else text_in(parts)
        except InputError as error:
            raise InputError(f"{where} has {error}.") from None
        if text is None:
            raise InputError(f"{where} has a text that is not plain text.")
        return text

    def _date(self, cells: dict[str, Any], where: str) -> int:
        given = cell_in(cells, self.date_column)
        if given is ABSENT:
            others = {name: cell for name, cell in cells.items() if not self._is_text(name)}
            if stray := next(_like_dates(others), None):
                raise InputError(
                    f"{where} has no `{self.date_column}`, but {stray!r:.60} looks like one. "
                    f"Call that `{self.date_column}`, or give the date `today`."
                )
        is_today = given is ABSENT or cell_text(given).lower() in ("", TODAY)
        code = self.dates.code(self._today if is_today else given)
        if code is None and isinstance(given, str):  # ISO dates are read whatever format the series' table had.
            with suppress(InputError):
                code = self.dates.code(Period.parse(given)) if re.fullmatch(r"\d{4}(-\d\d){0,2}", given) else None
        if code is None:
            raise InputError(
                f"{where} has the date {given!r:.60}, which cannot be read. Write it as 2015-03-14, 2015-03 or 2015."
            )
        return code

    def _is_text(self, name: str) -> bool:
        return any(cell_in({name: ""}, column) is not ABSENT for column in self.text_columns)


def _like_dates(cells: Mapping[str, Any]) -> Iterator[str]:
    """The names of the cells, also nested ones, that look like a date by their name or their value."""
    for name, cell in cells.items():
        has_date_value = isinstance(cell, str) and len(cell) < 40 and _DATE_VALUE.fullmatch(cell.strip())
        if isinstance(cell, Mapping):
            yield from (f"{name}.{inner}" for inner in _like_dates(cell))
        elif has_date_value or isinstance(cell, date) or _DATE_NAME.fullmatch(column_key(name)):
            yield name
