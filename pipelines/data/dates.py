"""A column of dates. Each counts as it is written: a time of day or a zone never moves it."""

import re
from contextlib import suppress
from datetime import UTC, date, datetime
from functools import lru_cache
from typing import NamedTuple

from registry.errors import InputError
from registry.tables.cells import cell_text
from registry.values.period import Period

_TIME = re.compile(
    r"(?:T|,? +(?:at )?)\d\d?:\d\d(?::\d\d(?:[.,]\d+)?)?(?: ?[ap]\.?m\.?)?"
    r"(?: ?(?:[a-z]{1,4}(?![a-z]))?(?:[+-]\d\d(?::?\d\d)?)?)",
    re.IGNORECASE,
)
_WEEKDAY = re.compile(r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? +", re.IGNORECASE)
_EITHER_ORDER = re.compile(r"(\d\d?)([./-]) ?(\d\d?)\2 ?([12]\d{3})")
_COMPACT = re.compile(r"((?:19|20)\d\d)(\d\d)(?:(\d\d)(?:T\d{4,6}Z?|\d{4}|\d{6}|\d{9})?)?|(20\d\d)(\d\d)(\d\d)\d\d")
_UNIX = re.compile(r"(\d{9,10})(?:\.\d+|(?:\d{3}){0,3})")


class Reading(NamedTuple):
    """What a value means under each order of day and month. For most spellings the two are the same."""

    day_first: Period | None
    month_first: Period | None


class DateColumn:
    """A column of dates, read a value at a time.

    Numbers the distinct dates as they come, and settles the order of day and month once it has seen them all.
    """

    def __init__(self, date_format: str | None = None) -> None:
        if date_format and not re.search("%[Yy]", date_format):
            raise InputError(f"The date format {date_format!r} has no year. Write it as for strptime: %d/%m/%Y.")
        self._format = date_format
        self._codes: dict[Reading, int] = {}
        self._examples: list[str] = []
        self._code = lru_cache(maxsize=1 << 15)(self._number)

    def code(self, value: object) -> int | None:
        """The number of a value's date, or None if it is no date."""
        if isinstance(value, date | Period):
            with suppress(InputError, TypeError, ValueError):
                return self._code(Period.parse(value))
            return None
        text = cell_text(value)[:100]
        return self._code(text if self._format or ":" not in text else _TIME.sub("", text))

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
            mark = re.sub(r"\d", "", unsure)[0]
            raise InputError(
                f"The dates, such as {unsure!r}, do not show whether the day or the month comes first. Give their "
                f"format, %d{mark}%m{mark}%Y or %m{mark}%d{mark}%Y, with --date-format or `data.date_format`."
            )
        return [period for reading in self._codes if (period := reading[1 if month_first else 0])]

    def _number(self, value: str | Period) -> int | None:
        reading = Reading(value, value) if isinstance(value, Period) else _read(value, self._format)
        if not any(reading):
            return None
        if reading not in self._codes:
            self._codes[reading] = len(self._codes)
            self._examples.append(str(value))
        return self._codes[reading]


def _read(text: str, date_format: str | None) -> Reading:
    if date_format:
        found = _by_format(text, date_format) or _by_format(_TIME.sub("", text), date_format)
        return Reading(found, found)
    text = _WEEKDAY.sub("", text)
    if match := _EITHER_ORDER.fullmatch(text):
        first, _, second, year = match.groups()
        return Reading(_period(f"{year}-{second}-{first}"), _period(f"{year}-{first}-{second}"))
    found = None
    if match := _COMPACT.fullmatch(text):
        found = _period("-".join(filter(None, match.groups())))
    elif match := _UNIX.fullmatch(text):
        found = Period.parse(datetime.fromtimestamp(int(match[1]), UTC))
    else:
        found = _period(re.sub(r"^(\d{4})\.0$", r"\1", text))
    return Reading(found, found)


def _by_format(text: str, date_format: str) -> Period | None:
    with suppress(ValueError, re.error):
        day = datetime.strptime(text, date_format)
        has_day, has_month = re.search("%[dj]", date_format), re.search("%[mbB]", date_format)
        return Period.parse(day if has_day else f"{day.year}-{day.month}" if has_month else day.year)
    return None


def _period(text: str) -> Period | None:
    with suppress(InputError):
        return Period.parse(text)
    return None
