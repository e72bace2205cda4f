"""A train-period by test-period table of scores, and the paper's analyses of it (3.1, 3.2, 4.2, A.1, A.2)."""

import csv
import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pipelines.project.layout import Project
from registry.errors import InputError
from registry.store.files import new_file
from registry.tasks import kind
from registry.tasks.score import flags_of
from registry.values.display import LEAST_TO_COMPARE
from registry.values.period import Period
from registry.weights.tensor import Array

KEYS = ("train_period", "eval_period")
_LEAST_GROUPS = 4
_MOST_GROUPS = 10


class Cell(NamedTuple):
    """One vector on one period's test split. What is not known is NaN."""

    score: float = math.nan
    low: float = math.nan
    high: float = math.nan
    cosine: float = math.nan
    """The cosine between the vector and the tested period's own vector."""
    commonest_label: float = math.nan
    """The score of always giving it."""
    distinct_answers: float = math.nan
    rows: float = math.nan

    @property
    def is_too_small(self) -> bool:
        """Whether the score is known to be from too few rows to tell anything."""
        return self.rows < LEAST_TO_COMPARE

    @property
    def flags(self) -> tuple[str, ...]:
        """What the score shows to be wrong with a classifier."""
        if math.isnan(self.commonest_label):
            return ()
        return flags_of(self.score, self.commonest_label, 1 if self.distinct_answers == 1 else None)


COLUMNS = Cell._fields[1:]


@dataclass(frozen=True)
class Matrix:
    """Scores of each vector on each period. Rows are training periods and columns test periods. A gap is NaN."""

    metric: str
    higher_is_better: bool
    trained: list[Period]
    tested: list[Period]
    cells: Mapping[tuple[Period, ...], Cell]

    @staticmethod
    def of(metric: str, higher_is_better: bool, cells: Mapping[tuple[Period, ...], Cell]) -> "Matrix":
        """A matrix from the cell of each pair of a training and a test period."""
        trained, tested = (sorted({pair[side] for pair in cells}) for side in (0, 1))
        return Matrix(metric, higher_is_better, trained, tested, cells)

    @staticmethod
    def of_project(project: Project, entry: str) -> "Matrix":
        """What a project's evaluation stage saved."""
        metric = kind(project.task(entry).kind).metric
        if not (path := project.matrix(entry)).is_file():
            raise InputError(f"There is no {path} yet. Run `dvc repro`.")
        with path.open(newline="") as file:
            cells = {
                tuple(Period.parse(row[key]) for key in KEYS): Cell(
                    *(float(row.get(name) or "nan") for name in (metric.name, *COLUMNS))
                )
                for row in csv.DictReader(file)
            }
        return Matrix.of(*metric, cells)

    def save(self, path: Path) -> None:
        """Write the matrix as the CSV that `dvc plots` draws."""
        with new_file(path) as temporary, temporary.open("w", newline="") as file:
            writer = csv.writer(file)
            writer.writerow([*KEYS, self.metric, *COLUMNS])
            writer.writerows([*pair, *("" if math.isnan(n) else n for n in cell)] for pair, cell in self.cells.items())

    @cached_property
    def scores(self) -> Array:
        """The cells' scores."""
        return self.grid("score")

    def grid(self, field: str) -> Array:
        """One field of every cell."""
        return np.array([[getattr(self.cells.get((a, b), Cell()), field) for b in self.tested] for a in self.trained])

    def flags(self, period: Period) -> tuple[str, ...]:
        """What a classifier's score on its own period shows to be wrong with it."""
        return self.cells.get((period, period), Cell()).flags

    def unflagged(self) -> "Matrix":
        """The matrix without the models that did not learn their task, whose scores say nothing of time."""
        cells = {pair: cell for pair, cell in self.cells.items() if not self.flags(pair[0])}
        return Matrix.of(self.metric, self.higher_is_better, cells)

    @property
    def percent(self) -> Array:
        """The difference from each test period's mean."""
        means = np.nanmean(self.scores, axis=0)
        return np.asarray(100 * (self.scores - means) / np.where(means == 0, np.nan, np.abs(means)))

    @property
    def degradation(self) -> Array:
        """`percent`, with positive meaning worse."""
        return self._worse(self.percent)

    def td(self, normalized: bool) -> tuple[float | None, float | None]:
        """The slope against years of misalignment, and its R², each averaged over the test periods."""
        values = self.degradation if normalized else self._worse(self.scores)
        slopes = []
        fits = []
        for column, period in zip(values.T, self.tested, strict=True):
            known = ~np.isnan(column)
            years = np.array([float(period.distance(other)) / 12 for other in self.trained])[known]
            if len(set(years)) > 1:
                slopes.append(float(np.polyfit(years, column[known], 1)[0]))
                fits.append(_pearson(years, column[known]))
        return _mean(slopes), _mean([r**2 for r in fits if r is not None])

    def seasons(self) -> dict[str, Array] | None:
        """Degradation by how two months relate. Other months of the same year are in no group."""
        if any(period.length != 1 for period in (*self.trained, *self.tested)):
            return None
        month, year = (
            np.equal.outer(*([getattr(p.start, unit) for p in side] for side in (self.trained, self.tested)))
            for unit in ("month", "year")
        )
        groups = {"aligned": month & year, "same_month": month & ~year, "other": ~month & ~year}
        return {name: self.degradation[cells & ~np.isnan(self.degradation)] for name, cells in groups.items()}

    def pearson_r(self, cosines: Array | None = None, diagonal: bool = True) -> float | None:
        """The correlation of degradation with its own cosines or with others. The paper counts the diagonal."""
        cosines = self.grid("cosine") if cosines is None else cosines
        known = ~np.isnan(cosines + self.degradation)
        if not diagonal:
            known &= np.not_equal.outer(*([p.name for p in side] for side in (self.trained, self.tested)))
        return _pearson(cosines[known], self.degradation[known])

    @cached_property
    def statistics(self) -> dict[str, float | None]:
        """The TD scores and the correlations, by their names in the summary."""
        return {
            "td_score": self.td(normalized=False)[0],
            "td_score_normalized": self.td(normalized=True)[0],
            "pearson_r": self.pearson_r(),
            "pearson_r_off_diagonal": self.pearson_r(diagonal=False),
        }

    @cached_property
    def intervals(self) -> dict[str, tuple[float, float]]:
        """95% intervals of the statistics that have one, by a jackknife. Cells share models, so whole periods go."""
        count = min(len(self.trained), _MOST_GROUPS)
        if count < _LEAST_GROUPS:
            return {}
        from scipy.special import stdtrit

        parts = []
        for left_out in (set(self.trained[start::count]) for start in range(count)):
            cells = {pair: cell for pair, cell in self.cells.items() if left_out.isdisjoint(pair)}
            parts.append(Matrix.of(self.metric, self.higher_is_better, cells).statistics if cells else {})
        found = {}
        for name, value in self.statistics.items():
            spread = np.std(np.array([part.get(name) for part in parts], float))
            margin = float(stdtrit(count - 1, 0.975) * math.sqrt(count - 1) * spread)
            limit = 1 if name.startswith("pearson") else math.inf
            if value is not None and math.isfinite(margin):
                found[name] = (max(value - margin, -limit), min(value + margin, limit))
        return found

    def summary(self) -> dict[str, Any]:
        """The paper's figures for it, as `tvec analyze` prints them."""
        seasons = self.seasons() or dict.fromkeys(("aligned", "same_month", "other"), np.empty(0))
        return {
            "metric": self.metric,
            "higher_is_better": self.higher_is_better,
            "train_periods": len(self.trained),
            "eval_periods": len(self.tested),
            "gaps": int(np.isnan(self.scores).sum()),
            **dict(zip(("td_score", "td_r2"), self.td(normalized=False), strict=True)),
            **dict(zip(("td_score_normalized", "td_r2_normalized"), self.td(normalized=True), strict=True)),
            "pearson_r": self.statistics["pearson_r"],
            "pearson_r_off_diagonal": self.statistics["pearson_r_off_diagonal"],
            "intervals": self.intervals,
            "seasonality": {name: _mean(values.tolist()) for name, values in seasons.items()},
        }

    def _worse(self, values: Array) -> Array:
        return -values if self.higher_is_better else values


def _pearson(x: Array, y: Array) -> float | None:
    return float(np.corrcoef(x, y)[0, 1]) if len(x) > 1 and np.ptp(x) and np.ptp(y) else None


def _mean(values: list[float]) -> float | None:
    return float(np.mean(values)) if values else None
