"""A row's text and answer, cleaned, and an account of the rows that were dropped."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias, cast

from registry.errors import InputError, some, warn
from registry.tables.cells import Batch, cell_text, label_key, no_columns, same_label, tidy

Faults: TypeAlias = dict[int, tuple[str, object]]
"""Why the row at each place is dropped, and the value at fault."""


class Clean(NamedTuple):
    """Rows that can be used, as columns."""

    lines: Sequence[int]
    fields: dict[str, list[str]]
    """`text`, and `label` or `summary`. A row that lacks one which it need not have has an empty one."""
    cells: dict[str, list[Any]]
    """The same as they were read, and `date`."""

    def rows(self) -> Iterator[dict[str, str]]:
        """The fields of each row."""
        for values in zip(*self.fields.values(), strict=True):
            yield {role: value for role, value in zip(self.fields, values, strict=True) if value}

    def without(self, places: Collection[int]) -> "Clean":
        """Less some rows."""
        if not places:
            return self
        kept = [place not in places for place in range(len(self.lines))]
        fields, cells = (
            {role: list(compress(c, kept)) for role, c in part.items()} for part in (self.fields, self.cells)
        )
        return Clean(list(compress(self.lines, kept)), fields, cells)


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

    def batches(self, batches: Iterable[Batch], origin: str, also: Sequence[str] = ()) -> Iterator[Clean]:
        """The usable rows of one table. `also` are fields whose columns it must have, though they are not cleaned."""
        present, found = dict[str, None](), set[str]()
        for batch in batches:
            self.seen += len(batch.lines)
            cells = {role: column for role, name in self.columns.items() if (column := batch.column(name)) is not None}
            present, found = present | dict.fromkeys(batch.names()), found | cells.keys()
            faults: Faults = {
                n: (batch.faults[line], None) for n, line in enumerate(batch.lines) if line in batch.faults
            }
            fields = {
                role: self._field(role, cells.get(role) or [None] * len(batch.lines), faults)
                for role in (*self.needs, *self.may_have)
                if role in cells or role in self.needs
            }
            if "label" in fields:
                fields["label"] = self._words(fields["label"], faults)
            for place, (reason, value) in sorted(faults.items()):
                self.drop(reason, origin, batch.lines[place], value)
            yield Clean(batch.lines, fields, cells).without(faults)
        if present and (missing := [self.columns[role] for role in (*also, *self.needs) if role not in found]):
            raise no_columns(origin, missing, present)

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

    def _field(self, role: str, cells: list[Any], faults: Faults) -> list[str]:
        values = _plain_texts(cells)
        if all(values):
            return cast(list[str], values)
        for place, value in enumerate(values):
            if role in self.needs and not value:
                fault = (f"no {role}", None) if value == "" else (f"a {role} that is not plain text", cells[place])
                faults.setdefault(place, fault)
        return [value or "" for value in values]

    def _words(self, labels: list[str], faults: Faults) -> list[str]:
        """Each label as the task has it."""
        words, distinct = {same_label(raw): word for raw, word in self.labels.items()}, {"": ""}
        for label in set(labels) - {""}:
            spelled = self.spelling(label) or ""
            distinct[label] = words.get(same_label(spelled), "") if words else label_key(spelled)
        for place, label in enumerate(labels):
            if label and not distinct[label]:
                faults.setdefault(place, ("a label that is not the task's", label))
        return [distinct[label] for label in labels]


def _plain_texts(cells: list[Any]) -> Sequence[str | None]:
    with suppress(TypeError):
        if (joined := "".join(cells)).isascii() and "\r" not in joined:  # The usual batch, with nothing to tidy.
            return list(map(str.strip, cells))
    return list(map(_plain_text, cells))


def _plain_text(cell: object) -> str | None:
    if isinstance(cell, list | dict | bytes) or getattr(cell, "ndim", None):
        return None
    return tidy(cell_text(cell))
