"""Clean rows out of a source, and an account of those that were dropped."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from pipelines.data.dates import DateColumn
from pipelines.data.sources import parts
from pipelines.data.tables import cell_text, column_key, no_columns
from pipelines.params import Data
from registry.errors import InputError, some, warn
from registry.period import Period

_NO_DATE = "no readable date"


class _Unusable(Exception):
    """The reason why a row is dropped, and the value at fault if there is one."""


class Dated(NamedTuple):
    date: int
    """A code of the reader's date column."""
    split: str | None
    fields: dict[str, str]


@dataclass
class Dropped:
    counts: Counter[str] = field(default_factory=Counter)
    examples: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))

    def add(self, reason: str, example: str | None = None, count: int = 1) -> None:
        self.counts[reason] += count
        if example and len(self.examples[reason]) < 3:
            self.examples[reason].append(example)

    def describe(self, reason: str) -> str:
        count, examples = self.counts[reason], "; ".join(self.examples[reason])
        return f"{count} {'row' if count == 1 else 'rows'} with {reason}" + (f" ({examples})" if examples else "")

    def report(self) -> None:
        for reason in +self.counts:
            warn(f"Dropped {self.describe(reason)}.")


class Reader:
    """`needs` are the fields beside the text that a row must have. Those in `may_have` are kept where present."""

    def __init__(
        self,
        data: Data,
        needs: Sequence[str] = (),
        may_have: Sequence[str] = (),
        labels: Mapping[str, str] | None = None,
        root: Path = Path(),
    ) -> None:
        self.data, self.root, self.needs, self.may_have = data, root, ["text", *needs], may_have
        self.labels = {label_key(raw): word for raw, word in (labels or {}).items()}
        self.dates, self.dropped, self.seen = DateColumn(data.date_format), Dropped(), 0

    def rows(self, period: Period | None = None) -> Iterator[Dated]:
        """With `period`, a file needs no dates: it is taken to be of that period."""
        names = self.data.columns.model_dump()
        wanted = [names[role] for role in self.needs]
        for part in parts(self.data, wanted, self.root, dated=period is None):
            required = wanted if part.period or period else [names["date"], *wanted]
            name = Path(part.name).name
            present: dict[str, str] = {}
            for record in part.records:
                self.seen += 1
                keys = _keys(tuple(record.cells))
                present |= keys
                cells = {role: record.cells[keys[k]] for role, n in names.items() if (k := column_key(n)) in keys}
                try:
                    code, fields = self._clean(record.fault, part.period or cells.get("date", period), cells)
                    yield Dated(code, part.split, fields)
                except _Unusable as unusable:
                    reason, *value = unusable.args
                    shown = f": {value[0]!r:.60}" if value else ""
                    self.dropped.add(reason, f"line {record.line} of {name}{shown}")
            if present and not present.keys() >= set(map(column_key, required)):
                raise no_columns(part.name, required, present.values())
        if self.dropped.counts[_NO_DATE] > self.seen / 2:
            raise InputError(
                f"Of {self.seen} rows, there are {self.dropped.describe(_NO_DATE)}. Give the dates' format, "
                "such as %d/%m/%y, with --date-format or `data.date_format`."
            )
        if self.seen == self.dropped.counts.total():
            reasons = some(map(self.dropped.describe, self.dropped.counts)) or "no rows"
            raise InputError(f"{self.data.origin} has no usable row: it has {reasons}.")

    def _clean(self, fault: str | None, date: object, cells: Mapping[str, object]) -> tuple[int, dict[str, str]]:
        if fault:
            raise _Unusable(fault)
        if (code := self.dates.code(date)) is None:
            raise _Unusable(_NO_DATE, date)
        fields = {}
        for role in (*self.needs, *self.may_have):
            if isinstance(cells.get(role), list | dict | bytes):
                raise _Unusable(f"a {role} that is not plain text", cells[role])
            if value := tidy(cell_text(cells.get(role))):
                fields[role] = value
            elif role in self.needs:
                raise _Unusable(f"no {role}")
        if "label" in fields:
            if (label := self._label(fields["label"])) is None:
                raise _Unusable("a label that is not the task's", fields["label"])
            fields["label"] = label
        return code, fields

    def _label(self, raw: str) -> str | None:
        if self.data.label_pattern:
            if not (match := self.data.label_pattern.search(raw)):
                return None
            raw = match[match.lastindex or 0]
        return self.labels.get(label_key(raw)) if self.labels else label_key(raw)


@lru_cache(maxsize=4096)
def label_key(label: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", label).lower().split())


@lru_cache(maxsize=256)
def _keys(columns: tuple[str, ...]) -> dict[str, str]:
    return {column_key(name): name for name in columns}


def tidy(text: str) -> str:
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    if text.isascii():
        return text
    # Half an emoji, as left where JSON was cut by length, cannot be encoded.
    return unicodedata.normalize("NFC", re.sub("[\ud800-\udfff]", "\ufffd", text.replace("\xa0", " ")))
