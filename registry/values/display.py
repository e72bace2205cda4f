"""Results as people read them: a table in a terminal or a notebook."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from itertools import groupby
from typing import Any

from registry.errors import printable

LEAST_TO_COMPARE = 20
"""The fewest rows on which a 95% interval holds, as `make bench ONLY=coverage` shows."""
TOO_FEW = "too few rows to tell"
METRICS = {"macro_f1": "macro F1", "rouge_l": "ROUGE-L"}


def table(header: Sequence[object], rows: Iterable[Sequence[object]], form: str = "plain") -> str:
    """Rows under a header, as aligned text or as `html`. None is shown as a dash."""
    from tabulate import tabulate

    cells = [["-" if cell is None else printable(cell) for cell in row] for row in rows]
    return tabulate(cells, list(map(printable, header)), form, disable_numparse=True)


class Result(ABC):
    """A result that prints as a table and a verdict, and converts to a dict or a DataFrame."""

    @abstractmethod
    def to_dict(self) -> dict[str, Any]:
        """Everything, as plain JSON values."""

    @abstractmethod
    def records(self) -> list[dict[str, Any]]:
        """The rows of the table, with numbers as numbers."""

    def notes(self) -> list[str]:
        """The sentences under the table."""
        return []

    def shown(self) -> list[dict[str, Any]]:
        """The rows of the table, as they are printed."""
        return [{n: f"{c:.1f}" if isinstance(c, float) else c for n, c in row.items()} for row in self.records()]

    def to_frame(self) -> Any:
        """The table, as a pandas DataFrame."""
        import pandas

        return pandas.DataFrame(self.records())

    def __repr__(self) -> str:
        return printable("\n".join([*self._tables("plain"), *self.notes()]))

    def _repr_html_(self) -> str:
        return "".join([*self._tables("html"), *(f"<p>{escape(note)}</p>" for note in self.notes())])

    def _tables(self, form: str) -> list[str]:
        rows = self.shown()
        return [table(list(rows[0]), (list(row.values()) for row in rows), form)] if rows else []


def minute(time: str) -> str:
    """An ISO time, as it is printed."""
    return time[:16].replace("T", " ")


def ranges(numbers: Iterable[int]) -> str:
    """Rising numbers, as in "1, 4-9"."""
    runs = ([number for _, number in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]))
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def beside_baselines(score: float, baselines: Mapping[str, float], lead: tuple[float, float] | None) -> str:
    """What linear models scored on the same rows. `lead` is the interval of the best one's score less the model's."""
    *others, last = (f"{name} scores {own:.1f}" for name, own in baselines.items())
    scores = " and ".join(filter(None, [", ".join(others), last]))
    sentence = f"On the rows where the model scores {score:.1f}, {scores}."
    best = max(baselines, key=baselines.__getitem__)
    if not lead or baselines[best] - score < 0.05:
        return sentence
    low, high = lead
    margin = f"{baselines[best] - score:.1f} ({low:.1f} to {high:.1f})"
    if low <= 0:
        return f"{sentence} So {best} leads by {margin}, which may be noise."
    return f"{sentence} So {best} wins, by {margin}. If you need only the score, use that."
