"""Fit the weights for one period, from its labels or from its raw text."""

from itertools import product
from typing import NamedTuple

import numpy as np

from pipelines.bootstrap import Estimate
from pipelines.data.samples import Sample
from pipelines.evidence.backtest import measured
from pipelines.evidence.inputs import Subject
from pipelines.evidence.placing import APPROACHES, Placing
from pipelines.experiments.analogy import SCALES, SHIFTS
from pipelines.params import Data
from pipelines.search import best, search
from pipelines.study import Study, Terms, alone
from registry import rules
from registry.errors import InputError, warn
from registry.evidence import Evidence
from registry.importing import now
from registry.period import Period
from registry.plan import Method
from registry.planner import Choices

LEAST_ROWS = 10


class Outcome(NamedTuple):
    terms: Terms | None
    """None keeps the stale model."""
    gain: Estimate
    metric: str
    examples: int
    summary: str
    method: Method = "fitted"
    evaluations: int = 0


def tune(subject: Subject, period: Period, data: Data, most: int, budget: int) -> Evidence:
    study, choices = subject.bare, subject.choices
    if choices.by("exact"):
        raise InputError(f"{period} has its own vector, and evidence never overrides that. Tune a period without one.")
    rows = subject.rows_of(period, data, 2 * most)
    if len(rows) < LEAST_ROWS:
        raise InputError(f"{data.origin} has {len(rows)} usable rows of {period}. Tuning needs at least {LEAST_ROWS}.")
    fit, held = Sample(rows[::2]), Sample(rows[1::2])
    labelled = study.kind.ANSWER in rows[0]
    outcome = _by_labels(study, choices, fit, held, budget) if labelled else _by_text(subject, fit, held, budget)
    stale = rules.nearest(period, choices.vectors)
    assert stale
    used = [*choices.vectors, *choices.lm]
    gain = outcome.gain if outcome.terms else Estimate(0, 0, 0)
    return Evidence(
        series=subject.series,
        scope="period",
        period=period.name,
        method=outcome.method if outcome.terms else "nearest",
        terms=tuple(outcome.terms or stale.terms),
        default_terms=choices.default().terms,
        measured=measured(used),
        data_end=max(period.end, *(version.span.end for version in used)),
        metric=outcome.metric,
        examples=outcome.examples,
        gain=gain.value,
        interval=(gain.low, gain.high),
        summary=outcome.summary,
        created=now(),
        details={
            "labelled": labelled,
            "evaluations": outcome.evaluations,
            "candidate_gain": list(outcome.gain),
        },
    )


def _by_labels(study: Study, choices: Choices, fit: Sample, held: Sample, budget: int) -> Outcome:
    """Searches the stale vector's size, its share against the rule's other vectors, and the analogy's shifts."""
    stale, default = rules.closest(choices.period, choices.vectors), choices.default()
    assert stale
    others = [t for t in default.terms if t.task == stale.task and t.period != stale.period]
    analogy = choices.by("analogy", (1, 1, 1))
    shifts = [0.0, *SHIFTS] if analogy else [0.0]
    grid = list(product(SCALES, [step / 10 for step in range(11)] if others else [0.0], shifts, shifts))

    def terms(row: int) -> Terms:
        size, share, *a = grid[row]
        weighted = [(rules.term(stale, 1), size * (1 - share))]
        weighted += [(t, size * share * t.weight / sum(other.weight for other in others)) for t in others]
        weighted += [(t, shift * t.weight) for t, shift in zip(analogy.terms[1:], a, strict=True)] if analogy else []
        return [t.model_copy(update={"weight": round(weight, 12)}) for t, weight in weighted if weight]

    if any(w.base is None for w in study.scorer.objects.open(stale.vector).manifest.weights.values()):
        grid = [point for point in grid if point[0] == 1]  # The weights of a new head have to sum to 1.
    tried = search(
        np.array(grid),
        grid.index((1, 0, 0, 0)),
        lambda row: study.metric.sign * study.scores([(terms(row), fit)])[0],
        budget,
    )
    how = f"Weights searched on {len(fit.rows)} labelled rows of {choices.period}, in {len(tried)} evaluations,"
    return _confirm(study, terms(best(tried)), alone(stale), held, how)._replace(evaluations=len(tried))


def _by_text(subject: Subject, fit: Sample, held: Sample, budget: int) -> Outcome:
    study, choices = subject.bare, subject.choices
    placing = Placing(study, choices)
    if not placing.approaches:
        raise InputError(
            f"The data has no {study.kind.ANSWER} column, and raw text alone needs lm vectors for two or more of the "
            "task's periods. Add either."
        )
    past = next((e for e in subject.recorded() if e.scope == choices.scope and e.details.get("text_tried")), None)
    if past and not placing.is_lm:
        approach, gain = past.details["text_approach"], Estimate(*past.details["text_gain"])
        if approach in placing.approaches:
            how = f"Weights fitted to {len(fit.rows)} raw texts by the {APPROACHES[approach]}, which in a backtest"
            terms = placing.terms(placing.weights(approach, fit, budget))
            return Outcome(terms, gain, past.metric, past.examples, f"{how} beat nearest by {gain} in {past.metric}.")
        answer = choices.by(past.method, past.coefficients)
        summary = f"Weights from raw text were not shown to help, so the backtest's choice stands. {past.summary}"
        return Outcome(
            answer.terms if answer else None,
            Estimate(past.gain, *past.interval),
            past.metric,
            past.examples,
            summary,
            past.method,
        )

    weights, stale = placing.weights("mixture", fit, budget), rules.closest(choices.period, placing.vectors)
    assert stale
    language, how = placing.language, f"Weights fitted to {len(fit.rows)} raw texts of {choices.period}"
    mixture = placing.terms(weights, language.vectors)
    outcome = _confirm(language, mixture, alone(language.vectors[placing.vectors.index(stale)]), held, how)
    if outcome.terms and not placing.is_lm:
        caveat = f"That is the lm's gain, not the task's. Run `tvec backtest {stale.task}`, then tune again."
        warn(f"The weights were confirmed on perplexity. {caveat}")
        outcome = outcome._replace(terms=placing.terms(weights), summary=f"{outcome.summary} {caveat}")
    return outcome._replace(evaluations=budget)


def _confirm(study: Study, terms: Terms, stale: Terms, held: Sample, how: str) -> Outcome:
    new, old = study.draws([(terms, held), (stale, held)])
    gain = Estimate.of(study.metric.sign * (new - old))
    summary = f"{how} gained {gain} in {study.metric.name} over nearest, on {len(held.rows)} held-out rows."
    if gain.low <= 0:
        return Outcome(
            None,
            gain,
            study.metric.name,
            len(held.rows),
            f"{summary} That confirms no gain, so nearest stays.",
        )
    return Outcome(terms, gain, study.metric.name, len(held.rows), summary)
