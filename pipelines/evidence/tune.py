"""Fit the weights for one period, from some of its rows, and keep them if they beat the current plan."""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from pipelines.data.samples import Sample
from pipelines.evidence.backtest import measured
from pipelines.evidence.results import Tuning, TuningDetails
from pipelines.scoring.search import SCALES, SHIFTS, best, search
from pipelines.scoring.series import SeriesScorer, Terms, alone
from pipelines.training.tracking import record_evidence
from registry.backend import Backend
from registry.data.history import unseen
from registry.data.sampling import rows_by_date, sampled
from registry.data.sources import Source
from registry.errors import InputError, warn
from registry.planning import rules
from registry.planning.choices import Choices
from registry.planning.query import Query
from registry.tasks.base import Row
from registry.tasks.bootstrap import Estimate
from registry.tasks.comparison import outcome
from registry.values.display import LEAST_TO_COMPARE
from registry.values.evidence import Evidence
from registry.values.period import Period
from registry.values.plan import Plan
from registry.values.version import now

LEAST_ROWS = 10


class Fit(NamedTuple):
    """What the fitted weights were measured to gain."""

    terms: Terms | None
    """The fitted terms, or None to keep the current plan."""
    gain: Estimate
    metric: str
    examples: int
    summary: str
    evaluations: int = 0


def tune(backend: Backend, query: Query, study: SeriesScorer, source: Source, most: int, budget: int) -> Tuning:
    """Tune the query's period on up to `most` rows, and confirm the gain on as many others."""
    period = query.needs_period()
    planner = backend.planner()
    backend.location.check_writable()
    choices = planner.choices(query)
    current = planner.plan(query)
    if choices.by("exact"):
        raise InputError(f"{period} has its own vector, and evidence never overrides that. Tune a period without one.")
    rows = _rows_of(study, period, source, 2 * most)
    if len(rows) < LEAST_ROWS:
        raise InputError(
            f"{source.data.origin} has {len(rows)} usable rows of {period}. Tuning needs at least {LEAST_ROWS}."
        )
    fit = Sample(rows[::2])
    held = Sample(rows[1::2])
    series = choices.vectors[0].series
    fitted = _searched(study, choices, current, fit, held, budget)
    used = [*choices.vectors, *choices.lm]
    evidence = Evidence(
        series=series,
        scope="period",
        period=period.name,
        method="fitted" if fitted.terms else current.method,
        terms=tuple(fitted.terms or current.terms),
        default_terms=choices.default().terms,
        measured=measured(used),
        data_end=max(period.end, *(version.span.end for version in used)),
        metric=fitted.metric,
        examples=fitted.examples,
        gain=fitted.gain.value,
        interval=(fitted.gain.low, fitted.gain.high),
        summary=fitted.summary,
        created=now(),
        details=TuningDetails(
            labelled=bool(study.kind.answer), evaluations=fitted.evaluations, candidate_gain=fitted.gain
        ).model_dump(mode="json"),
    )
    if fitted.terms:
        record_evidence(backend, [evidence])
    return Tuning(evidence, bool(fitted.terms), backend.plans([query])[0])


def _rows_of(study: SeriesScorer, period: Period, source: Source, most: int) -> Sequence[Row]:
    """A sample of a period's rows that no vector was trained on."""
    found = rows_by_date(study.reader(source), period)
    usable = [row for date, rows in found.items() if period.contains(date) for row in rows]
    if dropped := sum(map(len, found.values())) - len(usable):
        warn(f"Dropped {dropped} rows with a date outside {period}.")
    if len(fresh := unseen(usable, study.seen)) < len(usable):
        warn(f"Left out {len(usable) - len(fresh)} rows, which a vector was trained on.")
    return sampled(fresh, most)


def _searched(study: SeriesScorer, choices: Choices, current: Plan, fit: Sample, held: Sample, budget: int) -> Fit:
    """Searches the stale vector's size, its share against the rule's other vectors, and the analogy's shifts."""
    stale = choices.vectors.closest(choices.period)
    default = choices.default()
    assert stale
    others = [t for t in default.terms if t.task == stale.task and t.period != stale.period]
    analogy = choices.by("analogy", (1, 1, 1))
    analogy = analogy if analogy and study.can_build(analogy.terms) else None
    sizes = SCALES if study.can_build([rules.term(stale, 0.5)]) else [1.0]
    shares = [step / 10 for step in range(11)] if others and study.can_build(default.terms) else [0.0]
    shifts = [0.0, *SHIFTS] if analogy else [0.0]
    grid = list(product(sizes, shares, shifts, shifts))

    def terms(row: int) -> Terms:
        size, share, *a = grid[row]
        weighted = [(rules.term(stale, 1), size * (1 - share))]
        weighted += [(t, size * share * t.weight / sum(other.weight for other in others)) for t in others]
        weighted += [(t, shift * t.weight) for t, shift in zip(analogy.terms[1:], a, strict=True)] if analogy else []
        return [t.model_copy(update={"weight": round(weight, 12)}) for t, weight in weighted if weight]

    tried = search(
        np.array(grid),
        grid.index((1, 0, 0, 0)),
        lambda row: study.metric.sign * study.scores([(terms(row), fit)])[0],
        budget,
    )
    how = f"Weights searched on {len(fit.rows)} rows of {choices.period}, in {len(tried)} evaluations,"
    rival = current.terms if study.can_build(current.terms) else alone(stale)
    return _confirm(study, terms(best(tried)), rival, current.method, held, how)._replace(evaluations=len(tried))


def _confirm(study: SeriesScorer, terms: Terms, rival: Terms, method: str, held: Sample, how: str) -> Fit:
    new, old = study.draws([(terms, held), (rival, held)])
    draws = study.metric.sign * (new - old)
    gain = Estimate.of(draws)
    rows = len(held.rows)
    summary = f"{how} gained {gain.on(rows)} in {study.metric.name} over the plan by {method}, on {rows} held-out rows."
    is_confirmed = rows >= LEAST_TO_COMPARE and outcome(draws) == "better"
    if not is_confirmed:
        summary += " That confirms no gain, so nothing is recorded."
    return Fit(terms if is_confirmed else None, gain, study.metric.name, rows, summary)
