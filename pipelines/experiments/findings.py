"""What an experiment found, as data. The report draws it."""

import math
from collections.abc import Iterable
from typing import Any, Literal

from registry.tasks.bootstrap import decimals
from registry.values.documents import Document, Value


class Heatmap(Value):
    """A figure: a grid of values."""

    kind: Literal["heatmap"] = "heatmap"
    title: str
    rows: list[str]
    columns: list[str]
    values: list[list[float | None]]
    row_label: str = "trained on"
    column_label: str = "tested on"
    higher_is_better: bool = True
    centred: bool = False
    """Whether the colours are centred on zero."""
    key: str = ""
    """The name of the score that the values are. Only scores are coloured as better or worse."""


class Curves(Value):
    """A figure: named lines over one axis."""

    kind: Literal["curves"] = "curves"
    title: str
    x_label: str
    y_label: str
    x: list[float]
    lines: dict[str, list[float | None]]
    ticks: list[str] = []
    """A name for each x."""
    marks: dict[str, list[float]] = {}
    """For each kind of event, the places along the axis where it happened."""


class Points(Value):
    """A figure: a scatter plot."""

    kind: Literal["points"] = "points"
    title: str
    x_label: str
    y_label: str
    x: list[float]
    y: list[float]
    names: list[str] = []
    """The periods that the points are a path through, if they are one."""


class Bars(Value):
    """A figure: how far some named things rose or fell."""

    kind: Literal["bars"] = "bars"
    title: str
    x_label: str
    values: dict[str, float]


Chart = Heatmap | Curves | Points | Bars


class TextTable(Value):
    """Cells of text under a header."""

    header: list[str]
    rows: list[list[str]]


class Finding(Document):
    """One part of the report: a sentence, with its numbers, figures and tables."""

    title: str
    paper: str = ""
    """The paper's sections."""
    sentence: str
    """What the experiment shows for this data."""
    values: dict[str, Any] = {}
    figures: list[Chart] = []
    tables: list[TextTable] = []
    reseeded: "Finding | None" = None
    """The same experiment on the vectors of another seed."""


def with_gaps(rows: Iterable[Iterable[float]]) -> list[list[float | None]]:
    """Rows of numbers, with None for those that JSON cannot hold."""
    return [[float(value) if math.isfinite(value) else None for value in row] for row in rows]


def with_interval(value: float | None, interval: tuple[float, float] | None) -> str:
    """A coefficient as it is printed, with its interval if it has one."""
    return f"{number(value)} ({number(interval[0])} to {number(interval[1])})" if interval else number(value)


def number(value: float | None) -> str:
    """A coefficient as it is printed, or a dash."""
    return "-" if value is None or not math.isfinite(value) else decimals(value, 2)
