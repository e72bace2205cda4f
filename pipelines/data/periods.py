"""The periods of one length that cover some dates."""

import re
from collections.abc import Sequence
from datetime import date, timedelta

from registry.errors import InputError
from registry.values.period import Period

MAX_PERIODS = 20_000


def period_of(by: str, day: date, first_year: int = 0) -> Period:
    """The period of some length that holds a day. Ranges of years, such as `3y`, count from `first_year`."""
    length = by.strip().lower()
    if match := re.fullmatch(r"([1-9]\d?)y", length):
        start = day.year - (day.year - first_year) % int(match[1])
        return Period.parse(f"{start}-{start + int(match[1]) - 1}")
    names = {
        "year": f"{day.year}",
        "quarter": f"{day.year}-Q{(day.month + 2) // 3}",
        "month": f"{day.year}-{day.month}",
        "week": Period.week_of(day).name,
        "day": day.isoformat(),
    }
    if length not in names:
        raise InputError(
            f"Data cannot be split by {by!r:.40}. Choose year, quarter, month, week, day, or years as in 3y."
        )
    return Period.parse(names[length])


def anchor_of(date_or_week: Period) -> Period:
    """What a row's date is placed by. A week counts as its Thursday, as ISO has it."""
    return Period.parse(date_or_week.start + timedelta(3)) if date_or_week.is_week else date_or_week


def periods_by(by: str, dates: Sequence[Period]) -> list[Period]:
    """The periods of one length from the first date to the last, empty ones too."""
    first = anchor_of(min(dates)).start
    last = anchor_of(max(dates)).start
    periods = [period_of(by, first, first.year)]
    while periods[-1].end <= last:
        periods.append(period_of(by, periods[-1].end, first.year))
        if len(periods) > MAX_PERIODS:
            raise InputError(f"The dates run from {first} to {last}: over {MAX_PERIODS} periods. Choose longer ones.")
    return periods


def length_of(period: Period) -> str:
    """The length that `period_of` takes for periods like this one."""
    if period.is_week:
        return "week"
    months = int(period.length)
    return {12: "year", 3: "quarter", 1: "month", 0: "day"}.get(months, f"{months // 12}y")
