"""What an experiment found, as data. The report draws it."""

import math
from collections.abc import Iterable
from typing import Any, Literal

from registry.values.documents import Document, Value


class Heatmap(Value):
    kind: Literal["heatmap"] = "heatmap"
    title: str
    rows: list[str]
    columns: list[str]
    values: list[list[float | None]]
    row_label: str = "trained on"
    column_label: str = "tested on"
    higher_is_better: bool = True
    centred: bool = False
    """On zero."""


class Curves(Value):
    kind: Literal["curves"] = "curves"
    title: str
    x_label: str
    y_label: str
    x: list[float]
    lines: dict[str, list[float | None]]


class Points(Value):
    kind: Literal["points"] = "points"
    title: str
    x_label: str
    y_label: str
    x: list[float]
    y: list[float]
    names: list[str] = []  # noqa: RUF012
    """If given, the points are a path through these periods."""


class Table(Value):
    header: list[str]
    rows: list[list[str]]


class Finding(Document):
    title: str
    paper: str = ""
    """The paper's sections."""
    sentence: str
    """What it shows for this data."""
    values: dict[str, Any] = {}  # noqa: RUF012
    figures: list[Heatmap | Curves | Points] = []  # noqa: RUF012
    tables: list[Table] = []  # noqa: RUF012


def with_gaps(rows: Iterable[Iterable[float]]) -> list[list[float | None]]:
    return [[float(value) if math.isfinite(value) else None for value in row] for row in rows]


def number(value: float | None) -> str:
    return "-" if value is None or not math.isfinite(value) else f"{value:.3g}"
