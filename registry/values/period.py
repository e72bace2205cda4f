"""Periods: a year, a quarter, a month, an ISO week, a day or a range of years."""

import calendar
import re
from dataclasses import dataclass
from datetime import date, timedelta
from fractions import Fraction
from functools import cached_property, lru_cache
from operator import index
from typing import Annotated, SupportsIndex, TypeAlias

from pydantic import AfterValidator

from registry.errors import InputError

_MONTH_NAMES = "january february march april may june july august september october november december"
MONTHS = {
    spelling: number for number, name in enumerate(_MONTH_NAMES.split(), 1) for spelling in (name, name[:3], name[:4])
}

_YEAR = r"(?P<year>[12]\d{3})"
_SPELLINGS = [
    re.compile(pattern, re.ASCII)
    for pattern in (
        _YEAR,
        _YEAR + r" ?(?:-|to|\.\.) ?(?P<last>[12]\d{3})",
        _YEAR + r"[-/_ ]?q(?P<quarter>\d)",
        _YEAR + r"[-/_ ]?w(?P<week>\d\d?)(?:-(?P<day>[1-7]))?",
        r"q(?P<quarter>\d)[-/_ ]?" + _YEAR,
        _YEAR + r"[-/_.](?P<month>\d\d?)(?:[-/_.](?P<day>\d\d?))?",
        r"(?P<month>\d\d?)[-/.]" + _YEAR,
        _YEAR + r"[- ](?P<name>[a-z]+)",
        r"(?P<name>[a-z]+)\.?(?: (?P<day>\d\d?)(?:st|nd|rd|th)?)?,?[- ]" + _YEAR,
        r"(?P<day>\d\d?)(?:st|nd|rd|th|\.)?[- ](?P<name>[a-z]+)\.?,?[- ]" + _YEAR,
    )
]


@dataclass(frozen=True, order=True)
class Period:
    """The days from `start` up to, but not including, `end`."""

    start: date
    end: date
    name: str

    @staticmethod
    def parse(value: "PeriodLike") -> "Period":
        """Read a period from text such as "2015-Q1" or "March 2015", from a year, or from a date."""
        if isinstance(value, str):
            return _parse(value)
        if isinstance(value, Period):
            return value
        if isinstance(value, date):
            return _parse(f"{value.year}-{value.month}-{value.day}")
        if isinstance(value, SupportsIndex):
            return _parse(str(index(value)))
        raise _not_a_period(value)

    @cached_property
    def length(self) -> Fraction:
        """The period's length in months."""
        return _months(self.end) - _months(self.start)

    @cached_property
    def position(self) -> Fraction:
        """The midpoint, counted in months so that whole years give round weights."""
        return _months(self.start) + self.length / 2

    @property
    def is_week(self) -> bool:
        """Whether the period is a week. One that straddles two longer periods belongs to that of its Thursday."""
        return (self.end - self.start).days == 7

    @staticmethod
    def week_of(day: date) -> "Period":
        """The ISO week, from Monday to Sunday, that holds a day."""
        return _parse("{}-w{}".format(*day.isocalendar()))

    @staticmethod
    def spanning(first: date, last: date) -> "Period":
        """The period from one day to another; or if none is just that, such as a fiscal year, the day in its middle."""
        names = (f"{first.year}", f"{first.year}-q{(first.month + 2) // 3}", f"{first.year}-{first.month}")
        exact = (
            p for p in (*map(_parse, names), Period.week_of(first)) if (p.start, p.end) == (first, last + timedelta(1))
        )
        return next(exact, Period.parse(first + (last - first) // 2))

    def contains(self, other: "Period") -> bool:
        """Whether all of the other lies within it."""
        return self.start <= other.start and other.end <= self.end

    def distance(self, other: "Period") -> Fraction:
        """The months between the two midpoints."""
        return abs(self.position - other.position)

    def __str__(self) -> str:
        return self.name


PeriodLike: TypeAlias = Period | str | int | date
PeriodName = Annotated[str, AfterValidator(lambda text: Period.parse(text).name)]


def duration(months: Fraction) -> str:
    """A distance in the unit that a person would use."""
    if months >= 12:
        amount = round(float(months) / 12, 1)
        unit = "year"
    elif months >= 1:
        amount = round(float(months), 1)
        unit = "month"
    else:
        amount = round(months * 30)
        unit = "day"
    return f"{amount:g} {unit}{'' if amount == 1 else 's'}"


def _months(day: date) -> Fraction:
    return day.year * 12 + day.month - 1 + Fraction(day.day - 1, calendar.monthrange(day.year, day.month)[1])


@lru_cache(maxsize=16384)
def _parse(text: str) -> Period:
    tidy = re.sub("[\u2010-\u2015\u2212]", "-", " ".join(text.lower().split()))
    for spelling in _SPELLINGS:
        if match := spelling.fullmatch(tidy):
            parts = {part: value for part, value in match.groupdict().items() if value}
            try:
                if "name" in parts:
                    parts["month"] = str(MONTHS[parts.pop("name")])
                return _period(**{part: int(value) for part, value in parts.items()})
            except (KeyError, ValueError):
                break
    raise _not_a_period(text)


def _period(
    year: int,
    last: int | None = None,
    quarter: int | None = None,
    month: int | None = None,
    day: int | None = None,
    week: int | None = None,
) -> Period:
    def months(first: int, count: int, name: str) -> Period:
        years, after = divmod(first - 1 + count, 12)
        return Period(date(year, first, 1), date(year + years, after + 1, 1), name)

    if week is not None:
        start = date.fromisocalendar(year, week, day or 1)
        return Period(start, start + timedelta(1 if day else 7), start.isoformat() if day else f"{year}-W{week:02}")
    if month is not None and day is not None:
        start = date(year, month, day)
        return Period(start, start + timedelta(days=1), start.isoformat())
    if month is not None:
        return months(month, 1, f"{year}-{month:02}")
    if quarter is not None:
        return months(3 * quarter - 2, 3, f"{year}-Q{quarter}")
    if last is None or last == year:
        return months(1, 12, str(year))
    if last < year:
        raise ValueError("the range runs backwards")
    return months(1, 12 * (last - year + 1), f"{year}-{last}")


def _not_a_period(value: object) -> InputError:
    return InputError(
        f"{value!r:.80} is not a period. Write a year (2015), a quarter (2015-Q1), a month (2015-03), "
        "a week (2015-W11), a day (2015-03-14) or a range of years (2006-2008)."
    )
