"""Clean, dated rows out of a source."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from pipelines.data.dates import DateColumn
from pipelines.data.sources import Source, parts
from registry.errors import InputError
from registry.tables.fields import Cleaner
from registry.values.period import Period

_NO_DATE = "no readable date"


class Dated(NamedTuple):
    """A usable row."""

    date: int
    """A code of the reader's date column."""
    split: str | None
    """The one that its file's name gives."""
    fields: dict[str, str]
    label_cell: object = None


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
    ) -> None:
        self.source, self.data, self.dates = source, source.data, DateColumn(source.data.date_format)
        columns = self.data.columns.model_dump()
        self.cleaner = Cleaner(columns, ["text", *needs], may_have, labels or {}, self.data.label_pattern)
        self.dropped = self.cleaner.dropped

    def rows(self, period: Period | None = None) -> Iterator[Dated]:
        """The usable rows. With `period`, a file needs no dates: it is taken to be of that period."""
        cleaner = self.cleaner
        for part in parts(self.source, [cleaner.columns[role] for role in cleaner.needs], dated=period is None):
            for row in cleaner.rows(part.records, part.name, [] if part.period or period else ["date"]):
                date = part.period or row.cells.get("date", period)
                if (code := self.dates.code(date)) is None:
                    cleaner.drop(_NO_DATE, part.name, row.line, date)
                else:
                    yield Dated(code, part.split, row.fields, row.cells.get("label"))
        undated = self.dropped.counts[_NO_DATE]
        if undated > (cleaner.seen - self.dropped.counts.total() + undated) / 2:
            raise InputError(
                f"Of {cleaner.seen} rows, there are {self.dropped.describe(_NO_DATE)}. Give the dates' format, "
                "such as %d/%m/%y, with --date-format or `data.date_format`."
            )
        cleaner.check_any_left(self.data.origin)
