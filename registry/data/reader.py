"""Clean, dated rows out of a source."""

from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

from registry.data.dates import DateColumn
from registry.data.sources import Portion, Source, parts
from registry.data.tables.fields import Clean, Cleaner
from registry.errors import InputError
from registry.values.period import Period

_NO_DATE = "no readable date"


class Dated(NamedTuple):
    """A usable row."""

    date: int
    """A code of the reader's date column."""
    fields: dict[str, str]


class DatedBatch(NamedTuple):
    """Usable rows, with the code of each one's date, and the split that their file's name gives."""

    rows: Clean
    dates: list[int]
    split: str | None


class Reader:
    """Reads a source's rows, and keeps count of those that it drops.

    `needs` are the fields beside the text that a row must have. Those in `may_have` are kept where present.
    """

    def __init__(
        self,
        source: Source,
        needs: Sequence[str] = (),
        may_have: Sequence[str] = (),
        labels: Mapping[str, str] | None = None,
        cleaner: type[Cleaner] = Cleaner,
    ) -> None:
        self.source = source
        self.data = source.data
        self.dates = DateColumn(source.data.date_format)
        columns = self.data.columns.model_dump(exclude_none=True)
        self.cleaner = cleaner(
            columns, ["text", *needs], may_have, labels or {}, self.data.label_pattern, source.changes, source.or_plain
        )
        self.dropped = self.cleaner.dropped

    def rows(self, period: Period | None = None) -> Iterator[Dated]:
        """The usable rows. With `period`, a file needs no dates: it is taken to be of that period."""
        for batch in self.batches(period):
            yield from map(Dated, batch.dates, batch.rows.rows())

    def batches(self, period: Period | None = None, finest: Fraction | None = None) -> Iterator[DatedBatch]:
        """The rows in batches. `finest` is the length, in months, of the shortest period that they are wanted for."""
        cleaner = self.cleaner
        for part in parts(self.source, cleaner.names(cleaner.needs), dated=period is None):
            for rows in cleaner.batches(part.batches, part.name, [] if part.period or period else ["date"]):
                dates = self._dates(rows, part, period, finest)
                codes = self.dates.codes(dates)
                unread = {place for place, code in enumerate(codes) if code is None}
                for place in sorted(unread):
                    cleaner.drop(_NO_DATE, part.name, rows.lines[place], dates[place])
                yield DatedBatch(rows.without(unread), [code for code in codes if code is not None], part.split)
        undated = self.dropped.counts[_NO_DATE]
        if undated > (cleaner.seen - self.dropped.counts.total() + undated) / 2:
            raise InputError(
                f"Of {cleaner.seen} rows, there are {self.dropped.describe(_NO_DATE)}. Give the dates' format, "
                "such as %d/%m/%y, with --date-format or `data.date_format`."
            )
        cleaner.check_any_left(self.data.origin)

    def _dates(self, rows: Clean, part: Portion, period: Period | None, finest: Fraction | None) -> list[Any]:
        """A file's name gives its rows' period, unless their own dates say otherwise or have to be finer."""
        cells = rows.cells.get("date")
        named = part.period
        if cells is None or (named and self.data.pattern and (finest is None or named.length <= finest)):
            return [named or period] * len(rows.lines)
        if named is None:
            return cells
        too_long = finest is not None and named.length > finest

        def date_of(cell: object) -> object:
            readings = [reading for reading in self.dates.reading(cell) if reading]
            inside = any(named.contains(reading) or reading.contains(named) for reading in readings)
            return cell if readings and (too_long or not inside) else named

        return list(map(date_of, cells))
