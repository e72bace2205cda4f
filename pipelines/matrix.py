"""A train-period by test-period table of scores, and the paper's analyses of it (3.1, 3.2, 4.2, A.1, A.2)."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from pipelines.data.tables import Record, cell_text, column_key, read_table
from registry.errors import InputError, some
from registry.period import Period
from registry.weights.tensor import Array

MAX_PERIODS = 2000
_KEYS = ("train_period", "eval_period")
_NOT_METRICS = (*_KEYS, "cosine", "low", "high")
_LOWER = re.compile(r"perplexity|ppl|loss|error|nll|(^|_)(wer|mse|mae|rmse|bpc|bpb)($|_)")
_HIGHER = re.compile(r"f1|rouge|acc|bleu|auc|precision|recall|^score$")


@dataclass(frozen=True)
class Matrix:
    """Rows are training periods and columns test periods. A gap is NaN."""

    metric: str
    higher_is_better: bool
    trained: list[Period]
    tested: list[Period]
    scores: Array
    cosines: Array
    intervals: Array
    """The low and the high end of each score's."""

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
        values, slopes, fits = self.degradation if normalized else self._worse(self.scores), [], []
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

    def pearson_r(self) -> float | None:
        """Of cosine and degradation, the diagonal included."""
        known = ~np.isnan(self.cosines + self.degradation)
        return _pearson(self.cosines[known], self.degradation[known])

    def summary(self) -> dict[str, Any]:
        seasons = self.seasons() or dict.fromkeys(("aligned", "same_month", "other"), np.empty(0))
        return {
            "metric": self.metric,
            "higher_is_better": self.higher_is_better,
            "train_periods": len(self.trained),
            "eval_periods": len(self.tested),
            "gaps": int(np.isnan(self.scores).sum()),
            **dict(zip(("td_score", "td_r2"), self.td(normalized=False), strict=True)),
            **dict(zip(("td_score_normalized", "td_r2_normalized"), self.td(normalized=True), strict=True)),
            "pearson_r": self.pearson_r(),
            "seasonality": {name: _mean(values.tolist()) for name, values in seasons.items()},
        }

    def _worse(self, values: Array) -> Array:
        return -values if self.higher_is_better else values


def read_matrix(path: Path, metric: str | None = None, higher_is_better: bool | None = None) -> Matrix:
    records = list(read_table(path, [*_KEYS, *filter(None, [metric])]))
    if not records:
        raise InputError(f"{path} has no rows.")
    metric = column_key(metric or _only_metric(records, path))
    if higher_is_better is None and bool(_LOWER.search(metric)) == bool(_HIGHER.search(metric)):
        raise InputError(f"Is a higher {metric!r} better? Give --higher-is-better or --lower-is-better.")
    cells: dict[tuple[Period, ...], tuple[float, ...]] = {}
    for record in records:
        row = {column_key(name): value for name, value in record.cells.items()}
        try:
            if record.fault:
                raise InputError(f"It has {record.fault}.")
            pair = tuple(Period.parse(cell_text(row.get(name))) for name in _KEYS)
            values = tuple(parse_number(row.get(name)) for name in (metric, "cosine", "low", "high"))
        except InputError as error:
            raise InputError(f"Line {record.line} of {path}: {error}") from None
        if not math.isnan(values[0]) and cells.setdefault(pair, values)[0] != values[0]:
            raise InputError(f"Line {record.line} of {path} has a second score for {pair[0]} on {pair[1]}. Keep one.")
    trained, tested = (sorted({pair[side] for pair in cells}) for side in (0, 1))
    if not cells or max(len(trained), len(tested)) > MAX_PERIODS:
        raise InputError(f"{path} needs scores in {metric!r}, for at most {MAX_PERIODS} periods.")
    grid = np.array([[cells.get((a, b), (np.nan,) * 4) for b in tested] for a in trained])
    higher = not _LOWER.search(metric) if higher_is_better is None else higher_is_better
    return Matrix(metric, higher, trained, tested, grid[..., 0], grid[..., 1], grid[..., 2:])


def _only_metric(records: list[Record], path: Path) -> str:
    filled = {column_key(name) for record in records for name, value in record.cells.items() if cell_text(value)}
    others = sorted(name for name in filled - set(_NOT_METRICS) if not re.fullmatch(r"column_\d+", name))
    known = [name for name in others if _LOWER.search(name) or _HIGHER.search(name)]
    if len(known or others) != 1:
        raise InputError(f"{path} needs one metric column, and has: {some(others) or 'none'}. Name it with --metric.")
    return (known or others)[0]


def parse_number(value: object) -> float:
    text = cell_text(value).replace("−", "-")
    if text.lower() in ("", "-", "na", "n/a", "#n/a", "nan", "null", "none"):
        return math.nan
    if re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", text):
        raise InputError(f"The comma in {text!r} may mark decimals or thousands. Write decimals with a point.")
    if not re.fullmatch(r"[-+]?(\d+[.,]?\d*|\.\d+)(e[-+]?\d\d?)?", text, re.IGNORECASE):
        raise InputError(f"{text!r:.40} is not a finite number. Write a plain one, or leave the cell empty.")
    return float(text.replace(",", "."))


def _pearson(x: Array, y: Array) -> float | None:
    return float(np.corrcoef(x, y)[0, 1]) if len(x) > 1 and np.ptp(x) and np.ptp(y) else None


def _mean(values: list[float]) -> float | None:
    return float(np.mean(values)) if values else None
