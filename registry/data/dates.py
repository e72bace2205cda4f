"""A column of dates, whose order of day and month is settled for all of it."""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import date
from functools import lru_cache

from registry.data.date_formats import DateReading, by_format, read_date, without_time
from registry.data.tables.cells import cell_text
from registry.errors import InputError
from registry.values.period import Period


class DateColumn:
    """A column of dates, read a value at a time.

    Numbers the distinct dates as they come, and settles the order of day and month once it has seen them all.
    """

    def __init__(self, date_format: str | None = None) -> None:
        if date_format and not re.search("%[YyG]", date_format):
            raise InputError(f"The date format {date_format!r} has no year. Write it as for strptime: %d/%m/%Y.")
        self._format = date_format
        self._codes: dict[DateReading, int] = {}
        self._examples: list[str] = []
        self._read = lru_cache(maxsize=1 << 15)(self._read_text)
        self._code_of_text = lru_cache(maxsize=1 << 15)(self.code)
        self._code = lru_cache(maxsize=1 << 15, typed=True)(self._number)

    def code(self, value: object) -> int | None:
        """The number of a value's date, or None if it is no date."""
        if isinstance(value, str):
            return self._code(value[:200] if self._format else without_time(value[:200]))
        return self._code(value) if isinstance(value, Period | int) else self._number(value)

    def codes(self, values: Sequence[object]) -> list[int | None]:
        """The number of each value's date."""
        if set(map(type, values)) != {str}:
            return list(map(self.code, values))
        return list(map(self._code_of_text, values))

    def reading(self, value: object) -> DateReading:
        """What a value may mean."""
        while isinstance(value, dict) and value.keys() in ({"$date"}, {"$numberLong"}):  # As MongoDB exports it.
            (value,) = value.values()
        if hasattr(value, "start_time") and hasattr(value, "end_time"):  # A period of pandas, which may be fiscal.
            value = Period.spanning(value.start_time.date(), value.end_time.date())
        if isinstance(value, date | Period):
            with suppress(InputError, TypeError, ValueError):
                found = Period.parse(value)
                return DateReading(found, found)
            return DateReading(None, None)
        text = "" if isinstance(value, list | dict | bytes) else cell_text(value)[:200]
        if isinstance(value, float) and re.fullmatch(r"\d{4}\.1", text):
            raise InputError(
                f"The date {text} is stored as a number, so it may be January or October. Store the dates as text."
            )
        return self._read(text if self._format else without_time(text))

    def periods(self) -> list[Period]:
        """What each code stands for."""
        readings = list(zip(self._codes, self._examples, strict=True))
        day_first = next((text for reading, text in readings if not reading.month_first), None)
        month_first = next((text for reading, text in readings if not reading.day_first), None)
        unsure = next((text for reading, text in readings if reading.day_first != reading.month_first), None)
        if day_first and month_first:
            raise InputError(
                f"The dates mix two orders: {day_first!r} has the day first and {month_first!r} the month. "
                "Write them all one way."
            )
        if unsure and not (day_first or month_first):
            mark = re.findall(r"\d([./-])", unsure)[0]
            raise InputError(
                f"The dates, such as {unsure!r}, do not show whether the day or the month comes first. Give their "
                f"format, %d{mark}%m{mark}%Y or %m{mark}%d{mark}%Y, with --date-format or `data.date_format`."
            )
        return [period for reading in self._codes if (period := reading[1 if month_first else 0])]

    def _number(self, value: object) -> int | None:
        if not any(reading := self.reading(value)):
            return None
        if reading not in self._codes:
            self._codes[reading] = len(self._codes)
            self._examples.append(str(value).strip())
        return self._codes[reading]

    def _read_text(self, text: str) -> DateReading:
        if not self._format:
            return read_date(text)
        found = by_format(text, self._format) or by_format(without_time(text), self._format)
        return DateReading(found, found)
