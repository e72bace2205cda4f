"""A table's rows, and the text of its cells."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import chain, islice
from operator import itemgetter
from typing import Any, NamedTuple

from registry.errors import InputError, some

BATCH_ROWS = 2048
ABSENT = object()
_REPEAT = "{} (repeat {})"


class AnyOf(str):
    """The name of a wanted column, for which some others would do."""

    names: tuple[str, ...]

    def __new__(cls, *names: str) -> "AnyOf":
        wanted = super().__new__(cls, names[0])
        wanted.names = names
        return wanted


class Record(NamedTuple):
    """One row as it was read: its line, its cells, and what is wrong with it."""

    line: int
    cells: dict[str, Any]
    fault: str | None = None


class Cells(NamedTuple):
    """Some rows as they were read. They are cleaned a column at a time, which is several times as fast."""

    lines: Sequence[int]
    rows: Sequence[Any]
    """Lists as long as the header. Without a header, dicts."""
    header: Sequence[str] | None = None
    faults: Mapping[int, str] = {}
    """What is wrong with some rows, by line."""

    def names(self) -> Iterable[str]:
        """The batch's columns."""
        return self.header or dict.fromkeys(chain.from_iterable(self.rows))

    def column(self, name: str) -> list[Any] | None:
        """A column's cells, or None if no row has it."""
        if self.header:
            place = {column_key(own): number for number, own in enumerate(self.header)}.get(column_key(name))
            return None if place is None else list(map(itemgetter(place), self.rows))
        if column_key(name.partition(".")[0]) not in {column_key(own.partition(".")[0]) for own in self.names()}:
            return None
        cells = [row[name] if name in row else cell_in(row, name) for row in self.rows]
        return None if all(cell is ABSENT for cell in cells) else [None if c is ABSENT else c for c in cells]

    def with_columns(self, more: Mapping[str, Any]) -> "Cells":
        """The batch with some columns that have one value, unless it has them already."""
        own = set(map(column_key, self.names()))
        if not (more := {name: value for name, value in more.items() if column_key(name) not in own}):
            return self
        if self.header:
            return self._replace(rows=[[*row, *more.values()] for row in self.rows], header=[*self.header, *more])
        return self._replace(rows=[row | more for row in self.rows])

    def records(self) -> Iterator[Record]:
        """The batch's rows, one by one."""
        for line, row in zip(self.lines, self.rows, strict=True):
            yield Record(line, dict(zip(self.header, row, strict=True)) if self.header else row, self.faults.get(line))


def batched(rows: Iterable[tuple[int, dict[str, Any]]]) -> Iterator[Cells]:
    """Numbered dicts as batches."""
    remaining = iter(rows)
    while some_rows := list(islice(remaining, BATCH_ROWS)):
        yield Cells(*zip(*some_rows, strict=True))


def cell_in(cells: Any, name: str) -> Any:
    """A row's cell, whatever the case of its name, or `ABSENT`. Dots lead into nested fields: `tweet.created_at`."""
    if isinstance(name, AnyOf):
        return next((cell for own in name.names if (cell := cell_in(cells, own)) is not ABSENT), ABSENT)
    if isinstance(cells, list):
        cells = {str(number): cell for number, cell in enumerate(cells)}
    if not isinstance(cells, dict):
        return ABSENT
    (first, _, rest) = name.partition(".")
    own = _by_key(tuple(cells))
    if column_key(name) in own:
        return cells[own[column_key(name)]]
    return cell_in(cells[own[column_key(first)]], rest) if rest and column_key(first) in own else ABSENT


@lru_cache(maxsize=256)
def _by_key(names: tuple[str, ...]) -> dict[str, str]:
    return {column_key(name): name for name in names}


def distinct_names(names: Iterable[str]) -> list[str]:
    """The names of some columns, each of which is marked if it repeats an earlier one."""
    counts = Counter[str]()
    found = []
    for name in names:
        counts[key := column_key(name)] += 1
        found.append(name if counts[key] == 1 else _REPEAT.format(name, counts[key]))
    return found


def repeated(wanted: Iterable[str], names: Iterable[str]) -> list[str]:
    """The wanted columns that a table has more than once."""
    keys = set(map(column_key, names))
    every = (own for name in wanted for own in (name.names if isinstance(name, AnyOf) else [name]))
    return [name for name in every if column_key(_REPEAT.format(name, 2)) in keys]


def check_single(origin: object, wanted: Iterable[str], names: Iterable[str]) -> None:
    """Refuse to choose between columns of one name. Those that are not read may repeat."""
    if twice := repeated(wanted, names):
        raise InputError(f"{origin} has more than one column named {some(map(repr, twice))}. Rename one.")


def column_key(name: object) -> str:
    """A column's name, regardless of case and spacing."""
    return "_".join(str(name).casefold().split())


def cell_text(value: object) -> str:
    """A cell as text. A spreadsheet's 1.0 is the 1 that was typed, and a missing value is empty."""
    if isinstance(value, str):
        return value.strip()
    if value is None or value != value:
        return ""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def no_columns(origin: object, wanted: Sequence[str], found: Iterable[object]) -> InputError:
    """The error for a table that lacks some columns."""
    names = [str(name).strip()[:40] for name in found]
    missing = [name for name in wanted if column_key(name) not in map(column_key, names)]
    return InputError(
        f"{origin} has no column {some(map(repr, missing))}. Its columns are: {some(names, 20) or 'none'}. "
        "Name the right ones with --date, --text, --label and --summary; in Python, as in columns={'text': 'body'}; "
        "or in `data.columns` of params.yaml."
    )


def tidy(text: str) -> str:
    """A text with one kind of line end, and in one Unicode form."""
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    if text.isascii():
        return text
    # Half an emoji, as left where JSON was cut by length, cannot be encoded.
    return unicodedata.normalize("NFC", re.sub("[\ud800-\udfff]", "\ufffd", text.replace("\xa0", " ")))
