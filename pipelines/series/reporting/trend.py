"""What the scores on arrival add up to: the score now, its trend, and how far the served model can be trusted."""

from datetime import date
from typing import Any, NamedTuple

import numpy as np
from pandas import DataFrame

from pipelines.series.intake.arrivals import counts_of, scored
from pipelines.series.journal.entries import Checked
from pipelines.series.opened import OpenSeries
from registry.data.kept import CALIBRATION, Calibration
from registry.tasks.base import Kind
from registry.tasks.bootstrap import RESAMPLES, Draws, Estimate, decimals, resampled, score
from registry.tasks.comparison import outcome
from registry.tasks.judging import ROWS_TO_CALIBRATE
from registry.tasks.labelled import Labelled, correct
from registry.values.display import LEAST_TO_COMPARE
from registry.values.documents import digest
from registry.values.lineage import calibration_of
from registry.weights.tensor import Array

RECENT_ROWS = 500
"""The score now is that of so many of the latest rows."""
_ROWS_TO_FALL = 200


class Scored(NamedTuple):
    """The counts of some rows on arrival."""

    kind: Kind
    counts: Array

    def part(self, rows: Any) -> "Scored":
        """Those of some of the rows."""
        return Scored(self.kind, self.counts[rows])

    @property
    def value(self) -> float:
        """The metric."""
        return float(score(self.kind, self.counts.sum(0)))

    @property
    def accuracy(self) -> float | None:
        """For a classifier, the share of rows whose whole answer was right, in percent."""
        return float(100 * correct(self.counts).mean()) if isinstance(self.kind, Labelled) else None

    def draws(self) -> Draws:
        """The metric's bootstrap."""
        return resampled(self.kind, self.counts, digest([len(self.counts), self.value]))

    def level(self) -> Draws:
        """The bootstrap of what `max_drop` is a limit on: a classifier's accuracy, or else the metric."""
        if (accuracy := self.accuracy) is None:
            return self.draws()
        rows = len(self.counts)
        right = np.random.default_rng([rows, round(accuracy)]).binomial(rows, accuracy / 100, RESAMPLES)
        return np.append(accuracy, 100 * right / rows)

    def estimate(self) -> Estimate:
        """The metric, with its interval."""
        return Estimate.of(self.draws(), len(self.counts))

    def figures(self) -> dict[str, Any]:
        """All of that as plain values."""
        value, low, high = self.estimate().to_dict().values()
        figures = {"rows": len(self.counts), self.kind.metric.name: value, "low": low, "high": high}
        return figures | {"accuracy": self.accuracy}


class Trend:
    """A series' scores on arrival, in order of the rows' dates."""

    def __init__(self, series: OpenSeries) -> None:
        rows = scored(series).sort_values("day", kind="stable")
        self.all = Scored(series.kind, counts_of(series, rows) if len(rows) else np.zeros((0, 0)))
        self.recent = self.all.part(slice(-RECENT_ROWS, None))
        self.before = self.all.part(slice(-2 * RECENT_ROWS, -RECENT_ROWS))
        mondays = rows["day"].to_numpy() - (rows["day"].to_numpy() - 1) % 7
        starts, first, sizes = np.unique(mondays, return_index=True, return_counts=True)
        self.weeks = {
            date.fromordinal(monday): self.all.part(slice(start, start + size))
            for monday, start, size in zip(starts.tolist(), first, sizes, strict=True)
        }
        """By their Mondays."""

    def gain(self) -> Estimate | None:
        """How much better the latest rows' score is than that of the rows before them."""
        if len(self.before.counts) < LEAST_TO_COMPARE:
            return None
        return Estimate.of(self.all.kind.metric.sign * (self.recent.draws() - self.before.draws()))


def staleness(series: OpenSeries) -> list[Checked]:
    """An entry, if the score on arrival has fallen past the series' limit, or has come back."""
    limit = series.state.max_drop
    cause = None if limit is None else _fall(series, scored(series), limit)
    was_stale = any(finding.on_arrival for finding in series.state.stale.values())
    return [] if bool(cause) == was_stale else [Checked(stale=bool(cause), on_arrival=True, note=cause)]


def keep_calibration(series: OpenSeries) -> None:
    """Store how often the newest version was right at each confidence, once it has answered enough rows."""
    if not (isinstance(series.kind, Labelled) and series.current):
        return
    newest = series.current.newest
    since = series.state.periods[newest.period].since
    rows = scored(series)
    rows = rows[(rows["scored_at"] >= (since.number if since else 0)) & (rows["day"] >= newest.span.start.toordinal())]
    if len(rows := rows.sort_values("day", kind="stable").tail(2 * RECENT_ROWS)) >= ROWS_TO_CALIBRATE:
        bins = calibration_of(rows["confidence"].tolist(), (rows["label"] == rows["served"]).tolist())
        series.journal.store.write(CALIBRATION, Calibration(vector=newest.vector, bins=bins).to_bytes())
    else:
        series.journal.store.delete(CALIBRATION)


def _fall(series: OpenSeries, rows: DataFrame, limit: float) -> str | None:
    """The latest rows against those before them. A fall that was trained on counts if it lasts three batches."""
    if rows.empty or not series.current:
        return None
    newest = series.current.newest
    since = series.state.periods[newest.period].since
    batches = rows["scored_at"].unique()
    first = rows["scored_at"].iloc[-min(_ROWS_TO_FALL, len(rows))]
    if is_replaced := bool(since and since.number > batches[-1]):
        first = min(first, batches[-3:][0])
    is_recent = (rows["scored_at"] >= first).to_numpy()
    found = Scored(series.kind, counts_of(series, rows))
    recent = found.part(is_recent)
    profile = newest.origin.profile
    held_out = profile.accuracy if profile else newest.score
    usual = found.part(~is_recent).level() if (~is_recent).sum() >= _ROWS_TO_FALL / 2 else None
    if (usual is None and (is_replaced or not held_out)) or is_recent.sum() < LEAST_TO_COMPARE:
        return None
    now = recent.level()
    then = np.full_like(now, held_out) if usual is None else usual
    drop = 100 * (now / then - 1) if recent.accuracy is None else then - now
    if drop[0] <= limit or outcome(drop) != "better":
        return None
    change = f"from {decimals(then[0])} to {decimals(now[0])}"
    return f"On arrival, {series.kind.checked_by} has gone {change}, on the latest {is_recent.sum()} rows."
