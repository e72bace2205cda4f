"""A row's text and answer, cleaned, and an account of the rows that were dropped."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from registry.errors import InputError, some, warn
from registry.tables.cells import Record, cell_text, column_key, label_key, no_columns, tidy


class Clean(NamedTuple):
    """A row that can be used."""

    fields: dict[str, str]
    """Its `text`, and its `label` or `summary`."""
    cells: dict[str, object]
    """The same as they were read, and its `date`."""
    line: int


@dataclass
class Dropped:
    """How many rows were dropped for each reason, with the first few."""

    counts: Counter[str] = field(default_factory=Counter)
    examples: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))

    def add(self, reason: str, example: str | None = None, count: int = 1) -> None:
        """Count some rows."""
        self.counts[reason] += count
        if example and len(self.examples[reason]) < 3:
            self.examples[reason].append(example)

    def describe(self, reason: str) -> str:
        """One reason, in words."""
        count, examples = self.counts[reason], "; ".join(self.examples[reason])
        return f"{count} {'row' if count == 1 else 'rows'} with {reason}" + (f" ({examples})" if examples else "")

    def report(self) -> None:
        """Warn of each reason."""
        for reason in +self.counts:
            warn(f"Dropped {self.describe(reason)}.")


@dataclass
class Cleaner:
    """Takes the fields of a task out of rows, and drops those that lack one."""

    columns: Mapping[str, str]
    """The column of each field."""
    needs: Sequence[str]
    may_have: Sequence[str] = ()
    labels: Mapping[str, str] = field(default_factory=dict)
    """The word for each label of the data. If there are any, rows with another label are dropped."""
    label_pattern: re.Pattern[str] | None = None
    dropped: Dropped = field(default_factory=Dropped)
    seen: int = 0

    def rows(self, records: Iterable[Record], origin: str, also: Sequence[str] = ()) -> Iterator[Clean]:
        """The usable rows of one table. `also` are fields whose columns it must have, though they are not cleaned."""
        words, columns = {label_key(raw): word for raw, word in self.labels.items()}, tuple(self.columns.items())
        layouts = set()
        for record in records:
            self.seen += 1
            layouts.add(layout := tuple(record.cells))
            cells = {role: record.cells[name] for role, name in _roles(layout, columns)}
            found = (record.fault, None) if record.fault else self._fields(cells, words)
            if isinstance(found, dict):
                yield Clean(found, cells, record.line)
            else:
                self.drop(found[0], origin, record.line, found[1])
        present = dict.fromkeys(name for layout in layouts for name in layout)
        required = [self.columns[role] for role in (*also, *self.needs)]
        if present and not set(map(column_key, present)) >= set(map(column_key, required)):
            raise no_columns(origin, required, present)

    def drop(self, reason: str, origin: str, line: int, value: object = None) -> None:
        """Count a row as dropped."""
        shown = "" if value is None else f": {value!r:.60}"
        self.dropped.add(reason, f"line {line} of {Path(origin).name}{shown}")

    def check_any_left(self, origin: str) -> None:
        """Refuse data of which every row was dropped."""
        if self.seen == self.dropped.counts.total():
            reasons = some(map(self.dropped.describe, self.dropped.counts)) or "no rows"
            raise InputError(f"{origin} has no usable row: it has {reasons}.")

    def spelling(self, cell: object) -> str | None:
        """A label as the data writes it. None if it does not fit the pattern."""
        raw = tidy(cell_text(cell))
        if self.label_pattern:
            return match[match.lastindex or 0] if (match := self.label_pattern.search(raw)) else None
        return raw

    def _fields(self, cells: Mapping[str, object], words: Mapping[str, str]) -> dict[str, str] | tuple[str, object]:
        """The fields, or why the row is dropped and the value at fault."""
        fields = {}
        for role in (*self.needs, *self.may_have):
            if isinstance(cell := cells.get(role), list | dict | bytes) or bool(getattr(cell, "ndim", None)):
                return f"a {role} that is not plain text", cell
            if value := tidy(cell_text(cell)):
                fields[role] = value
            elif role in self.needs:
                return f"no {role}", None
        if "label" in fields:
            spelled = self.spelling(cells["label"])
            if not (label := spelled and (words.get(label_key(spelled)) if words else label_key(spelled))):
                return "a label that is not the task's", fields["label"]
            fields["label"] = label
        return fields


@lru_cache(maxsize=256)
def _roles(layout: tuple[str, ...], columns: tuple[tuple[str, str], ...]) -> list[tuple[str, str]]:
    names = {column_key(name): name for name in layout}
    return [(role, names[column_key(wanted)]) for role, wanted in columns if column_key(wanted) in names]
