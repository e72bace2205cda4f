"""The gate's second look: a period's live version against its rivals, on the rows that have arrived since."""

from collections.abc import Sequence
from dataclasses import replace

from pandas import DataFrame

from pipelines.data.samples import Sample
from pipelines.series.arrivals import counts_of, sample_of, scored
from pipelines.series.candidate import Candidate
from pipelines.series.gate import gains, shown_gain
from pipelines.series.journal.entries import Looked, Trained
from pipelines.series.journal.steps import answered_by, challenger
from pipelines.series.opened import OpenSeries
from registry.tasks.comparison import CLEAR, LIKELY, mean_draws, outcome
from registry.values.display import LEAST_TO_COMPARE
from registry.values.period import Period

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
    """All that was served since the rival counts as one side, so that small losses add up."""
    state = series.state
    line = state.periods[period].line
    if len(line) < 2:
        return None
    rival = line[0].version
    later = (own.version for own in line[len(line) // 2 : -1])
    successor = next((v for v in later if v and series.has(v) and state.is_sound(v)), None)
    confirmed = Looked(period=period, verdict="confirmed", vector=successor.vector if successor else None)
    is_newest_of_several = len(series.current) > 1 and series.current.newest.period == period
    if not (series.has(rival) and state.is_sound(rival) if rival else is_newest_of_several):
        return confirmed
    if len(rows := rows[rows["scored_at"] >= line[1].since]) < LEAST_TO_COMPARE:
        return None
    rows = rows.groupby("scored_at").head(_MOST_ROWS)
    study = series.served_scorer()
    other = series.version_of(rival) if rival else None
    swapped = [other.but(current=True)] if other else [series.current.newest.but(current=False)]
    planner = series.backend.planner(series.history.index.with_versions(swapped))
    terms = planner.plan(replace(series.query, period=Period.parse(period))).terms
    counts = counts_of(series, rows)
    theirs = study.pooled(terms, _samples(series, rows))
    gain = gains(series.kind, counts, theirs)
    is_own = (rows["period"] == period).to_numpy()
    # Later rows say less of this period, whose version will soon answer for it alone.
    is_behind = is_own.sum() >= LEAST_TO_COMPARE and outcome(mean_draws(gain[is_own]), LIKELY) == "worse"
    if is_behind or outcome(mean_draws(gain), CLEAR) == "worse":
        live = series.name(line[-1].version) if line[-1].version else None
        whom = f"version {series.name(rival)}" if rival else "the model from before it"
        margin = shown_gain(series.kind, theirs, counts)
        note = f"Version {live} gave way to {whom}, which was better on {len(rows)} later rows: {margin}."
        return Looked(period=period, verdict="behind", vector=rival.vector if rival else None, note=note)
    # The lead of several versions is not saved up, or it would hide a bad one after them.
    is_ahead = outcome(mean_draws(gain), CLEAR if len(line) == 2 else 0) == "better"
    return confirmed if len(rows) >= (_ROWS_TO_SETTLE if is_ahead else _MOST_ROWS) else None


def _against_the_staged(series: OpenSeries, staged: Trained, rows: DataFrame) -> Looked | None:
    """The gate again, with the rows that have come since beside its own."""
    version = series.version_of(staged)
    if not (version and series.current) or len(rows := rows[rows["scored_at"] >= staged.number]) < LEAST_TO_COMPARE:
        return None
    rows = rows.groupby("scored_at").head(_MOST_ROWS)
    trainer = series.trainer(series.rows(staged.reach))
    candidate = Candidate(version, series.backend, trainer, series.scorer, series.history, _samples(series, rows))
    verdict = candidate.verdict(version.flags)
    must_win = series.state.call.promote == "better"
    is_ahead = verdict.gain and (verdict.gain.low > 0 if must_win else verdict.lead and verdict.lead.value > 0)
    if is_ahead and not verdict.objection:
        note = f"With {len(rows)} rows that came later it is ahead: a gain of {verdict.gain}."
        return Looked(period=staged.period, verdict="ahead", vector=staged.vector, note=note)
    is_behind = verdict.lead and verdict.lead.high < 0
    if len(rows) < (_ROWS_TO_SETTLE if is_behind else _MOST_ROWS):
        return None
    note = f"{staged.note or ''} {len(rows)} later rows did not put it ahead.".strip()
    return Looked(period=staged.period, verdict="dismissed", vector=staged.vector, note=note)


def _samples(series: OpenSeries, rows: DataFrame) -> Sequence[Sample]:
    """A sample for each batch, so that a rival answers each only once."""
    return [sample_of(series, own) for _, own in rows.groupby("scored_at")]
