"""The one way to take a sample of rows: each text once, in the order of a hash, so that the input's order is moot."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import TypeVar

from xxhash import xxh3_64_intdigest

from registry.data.reader import Reader
from registry.values.period import Period

AnyRow = TypeVar("AnyRow", bound=Mapping[str, str])
HELD_OUT_TENTHS = {"validation": 1, "test": 2}
"""The last digit of the hashes of the texts that go to each held-out split."""
ANY_TIME = Period.parse("1000-2999")
"""The date of a row from a table that has no dates."""


def text_hash(text: str) -> int:
    """What identifies a text. Texts that differ only in their spacing are one."""
    if "  " in text or not text.isprintable():  # The space is the only white space that is printable.
        text = " ".join(text.split())
    return xxh3_64_intdigest(text.strip().encode())


def is_held_out(text: str) -> bool:
    """Whether a text goes to the validation or the test split, unless its file's name says otherwise."""
    return text_hash(text) % 10 in HELD_OUT_TENTHS.values()


def sampled(rows: Iterable[AnyRow], most: int | None = None) -> list[AnyRow]:
    """Up to `most` rows, at random. Of the copies of a text, the last counts, unless their summaries differ."""
    distinct = {(text_hash(row["text"]), row.get("summary", "")): row for row in rows}
    return [distinct[code] for code in sorted(distinct)[:most]]


def rows_by_date(reader: Reader, undated: Period = ANY_TIME) -> dict[Period, list[dict[str, str]]]:
    """All of a reader's rows, in order of date. What it dropped is warned of."""
    by_code = defaultdict(list)
    found = defaultdict[Period, list[dict[str, str]]](list)
    for row in reader.rows(undated):
        by_code[row.date].append(row.fields)
    reader.dropped.report()
    for code, date in enumerate(reader.dates.periods()):
        found[date] += by_code[code]
    return dict(sorted(found.items()))


def all_rows(reader: Reader) -> list[dict[str, str]]:
    """All of a reader's rows, whatever their dates say."""
    reader.cleaner.columns = {role: name for role, name in reader.cleaner.columns.items() if role != "date"}
    return [row for rows in rows_by_date(reader).values() for row in rows]
