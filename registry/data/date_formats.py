"""Dates as programs and languages print them. Each counts as it is written: a time of day or a zone never moves it."""

import re
import unicodedata
from collections import defaultdict
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta
from functools import cache
from typing import NamedTuple

from registry.errors import InputError
from registry.values.period import Period

_TIME = re.compile(
    r"(?:T|:(?<=\d{4}:)(?=\d\d:\d\d:\d\d)|,?\s+(?:(?:at|um|à|a las|às)\s)?)\d\d?:\d\d(?::\d\d(?:[.,:]\d+)?)?"
    r"(?:\s?[ap]\.?m\.?)?(?: ?(?:[a-z]{1,5}(?![a-z]))?(?:[+-]\d\d?(?::?\d\d)?)?)"
    r"(?: [a-z]{1,5}\b| [+-]\d\d+\b)?(?: ?[(\[][^)\]]*[)\]])?(?: m=\S+)?",
    re.IGNORECASE,
)
_WEEKDAY = re.compile(r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? +", re.IGNORECASE)
_EITHER_ORDER = re.compile(r"(\d\d?)([./-]) ?(\d\d?)\2 ?([12]\d{3})")
_IN_ORDER = re.compile(
    r"((?:19|20)\d\d)(\d\d)(?:(\d\d)(?:[T_ -]\d{4,6}Z?|\d{4}|\d{6}|\d{9})?)?|(20\d\d)(\d\d)(\d\d)\d\d"
    r"|(\d{4})(?:[m:年년]|\. ) ?(\d\d?)(?:[月월]|(?:[:月월]|\. ) ?(\d\d?)[日일.]?)?|(\d{4})[年년]"
    r"|(?:datetime\.)?date(?:time)?\((\d{4}), (\d\d?), (\d\d?)\b.*\)"
)
_UNIX = re.compile(r"(?:/Date\()?(\d{9,10})(?:\.\d+|(?:\d{3}){0,3})(?:[+-]\d{4})?(?:\)/)?")
_SERIALS = range(25_569, 55_000)
_DAY_ZERO = date(1899, 12, 30)
"""A spreadsheet's days, from 1970 to 2050. Below that, R, Stata and SAS count theirs from other days."""
_LANGUAGES = "en de fr es pt it nl sv da nb fi pl cs ru uk tr ro hu el id".split()  # noqa: SIM905
_FILLERS = {"de", "del", "of", "the", "den", "le", "er", "o", "st", "nd", "rd", "th", "г", "r", "р"}  # noqa: RUF001


class DateReading(NamedTuple):
    """What a value means under each order of day and month. For most spellings the two are the same."""

    day_first: Period | None
    month_first: Period | None


def without_time(text: str) -> str:
    """A date without its time of day and its zone."""
    return _TIME.sub("", text) if ":" in text else text


def read_date(text: str) -> DateReading:
    """A date that has no time of day."""
    text = _WEEKDAY.sub("", re.sub(r"^(\d+)\.0$|^\[(.*)\]$", r"\1\2", " ".join(text.split())))
    if re.fullmatch(r"\d\.\d{7,}[eE]\+?\d\d?", text):  # As Java prints a double. Fewer digits would have lost the day.
        text = str(int(float(text)))
    if match := _EITHER_ORDER.fullmatch(text):
        first, _, second, year = match.groups()
        return DateReading(_period(f"{year}-{second}-{first}"), _period(f"{year}-{first}-{second}"))
    if match := re.fullmatch(r"(\d{4}-\d\d-\d\d)/(\d{4}-\d\d-\d\d)", text):  # As pandas prints a week.
        start, last = map(_period, match.groups())
        found = (
            Period.spanning(start.start, last.start)
            if start and last and (last.start - start.start).days == 6
            else None
        )
    elif match := _IN_ORDER.fullmatch(text):
        found = _period("-".join(filter(None, match.groups())))
    elif match := _UNIX.fullmatch(text):
        found = Period.parse(datetime.fromtimestamp(int(match[1]), UTC))
    elif (match := re.fullmatch(r"(\d{5})([.,]\d+)?", text)) and int(match[1]) in _SERIALS:
        found = Period.parse(_DAY_ZERO + timedelta(int(match[1])))
    else:
        found = _period(text) or _with_month_name(text)
    return DateReading(found, found)


def by_format(text: str, date_format: str) -> Period | None:
    """A date in a format of `strptime`."""
    with suppress(ValueError, re.error):
        if re.search("%[UWV]", date_format) and not re.search("%[djuwaA]", date_format):
            iso = date_format.replace("%Y", "%G") if "%V" in date_format else date_format
            return Period.week_of(datetime.strptime(f"{text} 1", f"{iso} %u"))
        day = datetime.strptime(text, date_format)
        has_day = re.search("%[djUWV]", date_format)
        has_month = re.search("%[mbB]", date_format)
        return Period.parse(day if has_day else f"{day.year}-{day.month}" if has_month else day.year)
    return None


def _with_month_name(text: str) -> Period | None:
    """A year, a month's name and perhaps a day, in any order and with nothing else but a weekday."""
    numbers = sorted(re.findall(r"[0-9]+", text), key=len, reverse=True)
    words = _words(text)
    if not words or len(numbers) not in (1, 2) or len(numbers[0]) != 4:
        return None
    months, weekdays = _calendar()
    named = [word for word in words if word in months]
    others = [word for word in words if word not in months and word not in _FILLERS] + named[:-1]
    if not named or not weekdays.issuperset(others):
        return None
    return _period("-".join([numbers[0], str(months[named[-1]]), *numbers[1:]]))


def _words(text: str) -> list[str]:
    bare = "".join(
        letter for letter in unicodedata.normalize("NFKD", text.casefold()) if not unicodedata.combining(letter)
    )
    return re.findall(r"[^\W\d_]+", bare)


@cache
def _calendar() -> tuple[dict[str, int], set[str]]:
    """The names of months and of weekdays. One that stands for different months in two languages is left out."""
    from babel import Locale

    numbers = defaultdict[str, set[int]](set)
    weekdays: set[str] = set()
    for locale in map(Locale, _LANGUAGES):
        for context, width in ((c, w) for c in ("format", "stand-alone") for w in ("wide", "abbreviated")):
            weekdays.update(word for name in locale.days[context][width].values() for word in _words(name))
            for number, name in locale.months[context][width].items():
                numbers[_words(name)[-1]].add(number)
    return {"mrz": 3} | {name: min(found) for name, found in numbers.items() if len(found) == 1}, weekdays


def _period(text: str) -> Period | None:
    with suppress(InputError):
        return Period.parse(text)
    return None
