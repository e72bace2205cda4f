"""Bootstrap intervals.

A score is kept as its draws: the score itself, then its value on each resample of the rows. One sample is always
resampled in the same way, so the difference of two models' draws is their paired bootstrap.
"""

import math
from typing import NamedTuple, TypeAlias

import numpy as np

from registry.tasks.base import Kind
from registry.values.display import LEAST_TO_COMPARE, TOO_FEW
from registry.weights.tensor import Array

RESAMPLES = 1000
Draws: TypeAlias = Array
_BLOCK = 50
_WORST = 1e30


class Estimate(NamedTuple):
    """A measured value, with its 95% interval. On too few rows, both ends of the interval are NaN."""

    value: float
    low: float
    high: float

    @staticmethod
    def of(draws: Draws, rows: int | None = None) -> "Estimate":
        """The estimate that a score's draws give. `rows` is how many were scored, unless that is known to be enough."""
        value = float(draws[0])
        low, high = np.percentile(draws[1:], [2.5, 97.5]).tolist()
        estimate = Estimate(value, min(low, value), max(high, value))
        return estimate if rows is None else estimate.on(rows)

    def on(self, rows: int) -> "Estimate":
        """The estimate, without its interval if it is from too few rows."""
        return self if rows >= LEAST_TO_COMPARE else Estimate(self.value, math.nan, math.nan)

    def __str__(self) -> str:
        if not self.interval:
            return f"{decimals(self.value)} ({TOO_FEW})"
        digits = 1 if self.high - self.low >= 0.5 or self.high == self.low else 2
        return "{} ({} to {})".format(*(decimals(number, digits) for number in self))

    @property
    def interval(self) -> tuple[float, float] | None:
        """The two ends, unless there were too few rows."""
        return None if math.isnan(self.low) else (self.low, self.high)

    @property
    def verdict(self) -> str:
        """What a gain shows, in words."""
        if not self.interval:
            return f"measured on {TOO_FEW}"
        return "better" if self.low > 0 else "worse" if self.high < 0 else "no different beyond noise"

    def to_dict(self) -> dict[str, float | None]:
        """The estimate as plain JSON values."""
        low, high = self.interval or (None, None)
        return {"value": self.value, "low": low, "high": high}


def decimals(number: float, digits: int = 1) -> str:
    """A score or a gain, as it is printed everywhere."""
    return f"{number:.3g}" if abs(number) >= 1e6 else f"{round(number, digits) + 0.0:.{digits}f}"


def resampled(task: Kind, counts: Array, sample_id: str) -> Draws:
    """The draws of a score, from the counts of each row."""
    random = np.random.default_rng(int(sample_id[:16], 16))
    rows = len(counts)
    values = counts.astype(np.float64)
    totals = [values.sum(0)]
    for _ in range(RESAMPLES // _BLOCK):
        drawn = random.integers(rows, size=(_BLOCK, rows))
        times = np.array([np.bincount(resample, minlength=rows) for resample in drawn], np.float64)
        totals.append(times @ values)
    return task.corrected(score(task, np.vstack(totals)), counts, random)


def score(task: Kind, totals: Array) -> Array:
    """The metric, kept finite.

    A ruined model can have an infinite perplexity, which would spoil every mean and difference.
    """
    with np.errstate(over="ignore", invalid="ignore"):
        scores = np.nan_to_num(task.score(totals), nan=0 if task.metric.higher_is_better else _WORST)
    return np.asarray(np.minimum(scores, _WORST))
