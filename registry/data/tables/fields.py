"""A row's text and answer, cleaned, and an account of the rows that were dropped."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias, cast

from registry.data.tables.cells import Cells, cell_text, check_single, no_columns, repeated, tidy
from registry.errors import InputError, NoRowsError, some, warn
from registry.values.labels import LabelMap, same_label

COLUMN_BREAK = "\x1f\n"
"""What joins a text's columns. It is white space, so it changes no hash, and a model reads it as a line end."""
Faults: TypeAlias = dict[int, tuple[str, object]]
"""Why the row at each place is dropped, and the value at fault."""


class Several(dict[str, Any]):
    """A row's cells in the several columns of one field."""


class Clean(NamedTuple):
    """Rows that can be used, as columns."""

    lines: Sequence[int]
    fields: dict[str, list[str]]
    """`text`, and `label` or `summary`. A row that lacks one which it need not have has an empty one."""
    cells: dict[str, list[Any]]
    """The fields as they were read, and `date`. Under `spelling` are the labels as plain text."""

    def rows(self) -> Iterator[dict[str, str]]:
        """The fields of each row."""
        for values in zip(*self.fields.values(), strict=True):
            yield {role: value for role, value in zip(self.fields, values, strict=True) if value}

    def without(self, places: Collection[int]) -> "Clean":
        """The rows other than those at some places."""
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

    turns: int = 0
    """How many answers of the rows that stay are not to be learnt."""
    notes: set[str] = field(default_factory=set)

    def add(self, reason: str, example: str | None = None, count: int = 1) -> None:
        """Count some rows."""
        self.counts[reason] += count
        if example and len(self.examples[reason]) < 3:
            self.examples[reason].append(example)

    def describe(self, reason: str) -> str:
        """One reason, in words."""
        count = self.counts[reason]
        examples = "; ".join(self.examples[reason])
        return f"{count} {'row' if count == 1 else 'rows'} with {reason}" + (f" ({examples})" if examples else "")

    def report(self) -> None:
        """Warn of each reason."""
        for reason in +self.counts:
            warn(f"Dropped {self.describe(reason)}.")
        if self.turns:
            warn(f"{self.turns} answers are empty, or marked as not to be learnt. They are only read.")
        for note in sorted(self.notes):
            warn(note)


@dataclass
class Cleaner:
    """Takes the fields of a task out of rows, and drops those that lack one."""

    columns: Mapping[str, str | Sequence[str]]
    """The column of each field, or its several columns."""
    needs: Sequence[str]
    may_have: Sequence[str] = ()
    labels: Mapping[str, str] = field(default_factory=dict)
    """The word for each label of the data. If there are any, rows with another label are dropped."""
    label_pattern: re.Pattern[str] | None = None
    changes: LabelMap = field(default_factory=LabelMap)
    """Labels are read by their present names, and retired ones are dropped."""
    or_plain: Collection[str] = ()
    """The fields that are read under their own names where a table lacks their columns."""
    dropped: Dropped = field(default_factory=Dropped)
    seen: int = 0
    guessed: Collection[str] = ()
    """The fields that nobody has asked for. They are passed over if their column repeats."""

    def batches(self, batches: Iterable[Cells], origin: str, also: Sequence[str] = ()) -> Iterator[Clean]:
        """The usable rows of one table. `also` are fields whose columns it must have, though they are not cleaned."""
        present: dict[str, None] = {}
        found: set[str] = set()
        for batch in batches:
            self.seen += len(batch.lines)
            cells = {role: column for role, names in self.columns.items() if (column := _cells(batch, names))}
            cells |= {role: column for role in self.or_plain if role not in cells and (column := batch.column(role))}
            present = present | dict.fromkeys(batch.names())
            read = {"date", "id", *self.needs, *self.may_have} - {*self.guessed}
            check_single(origin, self.names(role for role in self.columns if role in read), present)
            cells = {role: c for role, c in cells.items() if role not in self.guessed or not repeated([role], present)}
            found = found | cells.keys()
            faults: Faults = {
                n: (batch.faults[line], None) for n, line in enumerate(batch.lines) if line in batch.faults
            }
            fields = {
                role: self._field(role, cells.get(role) or [None] * len(batch.lines), faults)
                for role in (*self.needs, *self.may_have)
                if role in cells or role in self.needs
            }
            if "label" in fields:
                self._drop_rejected(batch, faults)
                cells["spelling"] = fields["label"]
                fields["label"] = self._words(fields["label"], faults)
            for place, (reason, value) in sorted(faults.items()):
                self.drop(reason, origin, batch.lines[place], value)
            yield Clean(batch.lines, fields, cells).without(faults)
        if present and (missing := self.names([role for role in (*also, *self.needs) if role not in found])):
            raise no_columns(origin, missing, present)

    def names(self, roles: Iterable[str]) -> list[str]:
        """The columns of some fields."""
        return [name for role in roles for name in names_of(self.columns[role])]

    def drop(self, reason: str, origin: str, line: int, value: object = None) -> None:
        """Count a row as dropped."""
        shown = "" if value is None else f": {value!r:.60}"
        self.dropped.add(reason, f"line {line} of {Path(origin).name}{shown}")

    def check_any_left(self, origin: str) -> None:
        """Refuse data of which every row was dropped."""
        if self.seen == self.dropped.counts.total():
            reasons = some(map(self.dropped.describe, self.dropped.counts)) or "no rows"
            raise (InputError if self.seen else NoRowsError)(f"{origin} has no usable row: it has {reasons}.")

    @staticmethod
    def recognises(names: Iterable[str], columns: Mapping[str, Any]) -> bool:
        """Whether a table with these names has a form that only this cleaner reads. `columns` has each field's."""
        return False

    @staticmethod
    def labels_in(answer: str) -> list[str]:
        """The labels of a cleaned row's `label`."""
        return [answer] if answer else []

    @staticmethod
    def joined(labels: Iterable[str]) -> str:
        """A cleaned row's `label`, from its labels."""
        return "".join(labels)

    @classmethod
    def renamed(cls, answer: str, name: Callable[[str], str | None]) -> str:
        """A cleaned row's `label` with each of its labels under its `name`. One without a name is left out."""
        return answer and cls.joined(filter(None, map(name, cls.labels_in(answer))))

    @classmethod
    def renamed_column(cls, answers: Any, name: Callable[[str], str | None]) -> Any:
        """A pandas Series of cleaned labels, with each under its `name`."""
        return answers.map({answer: cls.renamed(answer, name) for answer in answers.unique()}).astype(str)

    def label_texts(self, cells: list[Any]) -> Sequence[str | None]:
        """Each label's cell as text, or None if it has none. Labelling tools write a lone label as a list of one."""
        return _plain_texts(cells, _lone_label)

    def spellings(self, text: str) -> list[str]:
        """The labels in that text, as the data writes them. One that does not fit the pattern is empty."""
        if self.label_pattern:
            return [match[match.lastindex or 0] if (match := self.label_pattern.search(text)) else ""]
        return [text]

    def word(self, spelling: str) -> str:
        """A label as the task has it. It is empty if that is retired, or none of those that the task lists."""
        word = self._listed.get(same_label(spelling), "") if self.labels else " ".join(spelling.split())
        return "" if not word or self.changes.is_retired(word) else self.changes.name(word)

    def answer(self, text: str) -> str:
        """A row's `label`, from the text of its cell. It is empty if that cannot be used."""
        return self.word(self.spellings(text)[0])

    @cached_property
    def _listed(self) -> dict[str, str]:
        present = {same_label(self.changes.name(word)): word for word in self.labels.values()}
        return present | {same_label(raw): word for raw, word in self.labels.items()}

    def _field(self, role: str, cells: list[Any], faults: Faults) -> list[str]:
        values = self.label_texts(cells) if role == "label" else _plain_texts(cells, text_in)
        if role != "text" and (nulls := set(filter(is_null, set(values))) - self.labels.keys()):
            values = ["" if value in nulls else value for value in values]
        if all(values):
            return cast(list[str], values)
        for place, value in enumerate(values):
            if role in self.needs and not value:
                fault = (f"no {role}", None) if value == "" else (f"a {role} that is not plain text", cells[place])
                faults.setdefault(place, fault)
        return [value or "" for value in values]

    def _drop_rejected(self, batch: Cells, faults: Faults) -> None:
        """Prodigy exports a label that its annotator turned down beside those that were accepted."""
        is_prodigy = not {"_input_hash", "_task_hash"}.isdisjoint(batch.names())
        verdicts = batch.column("answer") if is_prodigy and "answer" not in self.names(self.columns) else None
        for place, verdict in enumerate(verdicts or ()):
            if isinstance(verdict, str) and verdict in ("reject", "ignore"):
                faults.setdefault(place, ("a label that its annotator did not accept", verdict))

    def _words(self, labels: list[str], faults: Faults) -> list[str]:
        distinct = {label: label and self.answer(label) for label in set(labels)}
        for place, label in enumerate(labels):
            if label and not distinct[label]:
                faults.setdefault(place, ("a label that is not the task's", label))
        return [distinct[label] for label in labels]


def is_null(text: str | None) -> bool:
    """Whether a cell holds what a database writes for no value."""
    return text in ("NULL", "null", "\\N")


def id_in(cell: object) -> str:
    """A row's id, or an empty string. What stands for no value is none, or all such rows would count as one."""
    text = cell_text(cell)
    if re.fullmatch(r"\d(\.\d+)?[eE]\+\d+", text):
        raise InputError(f"The id {text} has lost digits, as in a spreadsheet. Export the ids as text.")
    if is_null(text) or text.lower() in ("nan", "na", "n/a", "#n/a", "<na>", "none", "-"):
        return ""
    return text.removesuffix(".0") if text.removesuffix(".0").isdigit() else text


def names_of(column: str | Sequence[str]) -> list[str]:
    """A field's one column or its several, as a list."""
    return [column] if isinstance(column, str) else list(column)


def _cells(batch: Cells, names: str | Sequence[str]) -> list[Any] | None:
    if isinstance(names, str):
        return batch.column(names)
    columns = [batch.column(name) or [] for name in names]
    return [Several(zip(names, row, strict=True)) for row in zip(*columns, strict=True)] if all(columns) else None


def _plain_texts(cells: list[Any], convert: Callable[[object], str | None]) -> Sequence[str | None]:
    """Nearly every cell has nothing to tidy, and is spared the call."""
    return [
        cell.strip() if type(cell) is str and cell.isascii() and "\r" not in cell else convert(cell) for cell in cells
    ]


def _lone_label(cell: object) -> str | None:
    items = items_in(cell)
    return None if isinstance(cell, Several) else text_in(items[0] if items and len(items) == 1 else cell)


def text_in(cell: object) -> str | None:
    """A cell's text, or None if it holds something else. The texts of several columns become lines."""
    if isinstance(cell, Several):
        parts = list(map(text_in, cell.values()))
        return None if None in parts else COLUMN_BREAK.join(filter(None, parts))
    if isinstance(cell, list | tuple | set | dict | bytes) or getattr(cell, "ndim", None):
        return None
    return tidy(cell_text(cell))


def items_in(cell: Any) -> list[Any] | None:
    """The items of a cell that holds a list or an array."""
    return list(cell) if isinstance(cell, list | tuple | set) or getattr(cell, "ndim", None) == 1 else None
