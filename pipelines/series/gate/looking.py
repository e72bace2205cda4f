"""The gate's second look: a period's live version against its rivals, on the rows that have arrived since."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from pandas import DataFrame

from pipelines.data.samples import Sample
from pipelines.series.gate.candidate import Candidate
from pipelines.series.gate.comparing import gains, shown_gain
from pipelines.series.intake.arrivals import counts_of, sample_of, scored
from pipelines.series.journal.entries import Looked, Trained
from pipelines.series.journal.steps import answered_by, challenger
from pipelines.series.opened import OpenSeries
from registry.tasks.comparison import CLEAR, LIKELY, mean_draws, outcome
from registry.tasks.labelled import Labelled
from registry.values.display import LEAST_TO_COMPARE
from registry.values.period import Period
from registry.weights.tensor import Array

_ROWS_TO_SETTLE = 200
"""On fewer rows than this, no rival is let go."""
_MOST_ROWS = 2000
"""A rival that this many rows do not favour is let go."""


def look(series: OpenSeries, period: str) -> Looked:
    """What the rows show now."""
    rows = scored(series)
    rows = rows[rows["period"].isin(answered_by(series.state, period))]
    staged = challenger(series.state, series, period)
    found = _against_the_replaced(series, period, rows) or (staged and _against_the_staged(series, staged, rows))
    return found or Looked(period=period, verdict="close")


def _against_the_replaced(series: OpenSeries, period: str, rows: DataFrame) -> Looked | None:
    """All that was served since a rival counts as one side, so that small losses add up."""
    line = series.state.periods[period].line
    if len(line) < 2:
        return None
    usable = [place for place, tenure in enumerate(line[:-1]) if _can_come_back(series, period, tenure.version)]
    middle = next((line[place].version for place in usable if place >= len(line) // 2), None)
    confirmed = Looked(period=period, verdict="confirmed", vector=middle.vector if middle else None)
    if 0 not in usable:
        return confirmed
    gain, giving_way = _duel(series, period, rows, 0)
    # The newest version that is better comes back. Alone, a few rows are not enough to try the one before the live one.
    if giving_way or (rows["scored_at"] >= line[-1].since).sum() >= _ROWS_TO_SETTLE / 2:
        others = (_duel(series, period, rows, place)[1] for place in (usable[-1], usable[len(usable) // 2]) if place)
        if giving_way := next(filter(None, others), giving_way):
            return giving_way
    # The lead of several versions is not saved up, or it would hide a bad one after them.
    is_ahead = len(gain) and outcome(mean_draws(gain), CLEAR if len(line) == 2 else 0) == "better"
    return confirmed if len(gain) >= (_ROWS_TO_SETTLE if is_ahead else _MOST_ROWS) else None


def _can_come_back(series: OpenSeries, period: str, version: Trained | None) -> bool:
    """Without a version, the newest period is answered from those before it, as it once was."""
    if version:
        return series.has(version) and series.state.is_sound(version)
    return len(series.current) > 1 and series.current.newest.period == period


def _duel(series: OpenSeries, period: str, rows: DataFrame, place: int) -> tuple[Array, Looked | None]:
    """Each row's gain over a version of the period's line, and the entry for giving way to that, if it is ahead."""
    line = series.state.periods[period].line
    rival = line[place].version
    if len(rows := _since(rows, line[place + 1].since)) < LEAST_TO_COMPARE:
        return np.zeros(0), None
    other = series.version_of(rival) if rival else None
    swapped = other.but(current=True) if other else series.current.newest.but(current=False)
    planner = series.backend.planner(series.history.index.with_versions([swapped]))
    terms = planner.plan(replace(series.query, period=Period.parse(period))).terms
    served = counts_of(series, rows)
    theirs = series.served_scorer().pooled(terms, _samples(series, rows))
    gain = gains(series.kind, served, theirs)
    own = gain[(rows["period"] == period).to_numpy()]
    # Later periods' rows say less of this one, for which alone its version will soon answer.
    is_behind = len(own) >= LEAST_TO_COMPARE and outcome(mean_draws(own), LIKELY) == "worse"
    if not (is_behind or outcome(mean_draws(gain), CLEAR) == "worse"):
        return gain, None
    live, whom = (f"version {series.name(v)}" if v else "the earlier periods' model" for v in (line[-1].version, rival))
    margin = shown_gain(series.kind, theirs, served)
    note = f"{live.capitalize()} gave way to {whom}, which was better on {len(rows)} later rows: {margin}."
    return gain, Looked(period=period, verdict="behind", vector=rival.vector if rival else None, note=note)


def _against_the_staged(series: OpenSeries, staged: Trained, rows: DataFrame) -> Looked | None:
    """The gate again, with the rows that have come since beside its own."""
    version = series.version_of(staged)
    if not (version and series.current) or len(rows := _since(rows, staged.number)) < LEAST_TO_COMPARE:
        return None
    trainer = series.trainer(series.rows(staged.reach))
    candidate = Candidate(version, series.backend, trainer, series.scorer, series.history, _samples(series, rows))
    candidate.has_own_rows = not series.state.periods[staged.period].doubted_since
    verdict = candidate.verdict(version.flags)
    must_win = series.state.call.promote == "better"
    is_ahead = verdict.gain and (verdict.gain.low > 0 if must_win else verdict.lead and verdict.lead.value > 0)
    if is_ahead and not verdict.objection:
        by_accuracy = ", by accuracy" if isinstance(series.kind, Labelled) and not must_win else ""
        gain = f"Its gain in {series.kind.metric.name} is {verdict.gain}."
        note = f"With {len(rows)} rows that came later it is ahead{by_accuracy}. {gain}"
        return Looked(period=staged.period, verdict="ahead", vector=staged.vector, note=note)
    is_behind = verdict.lead and verdict.lead.high < 0
    if len(rows) < (_ROWS_TO_SETTLE if is_behind else _MOST_ROWS):
        return None
    note = f"{staged.note or ''} {len(rows)} later rows did not put it ahead.".strip()
    return Looked(period=staged.period, verdict="dismissed", vector=staged.vector, note=note)


def rows_after_giving_way(series: OpenSeries, period: str) -> list[Sample]:
    """The held-out ones among the rows that have brought a version down, and among later ones."""
    rows = _since(scored(series, series.rows().of(period)), series.state.periods[period].doubted_since)
    return [sample_of(series, rows)] if len(rows := rows[rows["split"] != "train"]) else []


def _since(rows: DataFrame, entry: int) -> DataFrame:
    return rows[rows["scored_at"] >= entry].groupby("scored_at").head(_MOST_ROWS)


def _samples(series: OpenSeries, rows: DataFrame) -> Sequence[Sample]:
    """A sample for each batch, so that a rival answers each only once."""
    return [sample_of(series, own) for _, own in rows.groupby("scored_at")]
