"""The gate: whether what would be served with a new vector is no worse than what is served now."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pipelines.data.samples import Sample
from pipelines.scoring.profile import profile_of
from pipelines.scoring.series import SeriesScorer, Terms
from registry.tasks.base import Kind
from registry.tasks.bootstrap import Estimate, decimals, resampled, score
from registry.tasks.comparison import LIKELY, mean_draws, outcome
from registry.tasks.labelled import Labelled, correct
from registry.values.display import LEAST_TO_COMPARE
from registry.values.lineage import Profile
from registry.values.plan import Plan
from registry.weights.tensor import Array

ROWS_FOR_USUAL_AGREEMENT = 300


class Verdict(NamedTuple):
    """What the gate found."""

    objection: str | None = None
    gain: Estimate | None = None
    """The gain in the metric."""
    lead: Estimate | None = None
    """The mean of each row's gain."""


def compare(study: SeriesScorer, new: Terms, served: Plan, samples: Sequence[Sample]) -> Verdict:
    """Compare a new model with the served one, for one date."""
    if (count := sum(len(sample.rows) for sample in samples)) < LEAST_TO_COMPARE:
        return Verdict(f"There are only {count} held-out rows: too few to tell whether it is worse.")
    new_counts = study.pooled(new, samples)
    old_counts = study.pooled(served.terms, samples)
    seed = samples[0].id
    draws = study.metric.sign * (resampled(study.kind, new_counts, seed) - resampled(study.kind, old_counts, seed))
    gain = Estimate.of(draws)
    lead = mean_draws(gains(study.kind, new_counts, old_counts))
    worse = f"For {served.period} it is worse than the served model, on {count} held-out rows"
    objection = None
    if isinstance(study.kind, Labelled):
        if outcome(lead, LIKELY) == "worse":
            objection = f"{worse}: {shown_gain(study.kind, new_counts, old_counts)}."
        elif outcome(draws) != "better" and (doubt := objection_to_labels(study, served, samples)):
            objection = f"{doubt} The new one does no better. Check this period's labels."
    if outcome(draws, LIKELY) == "worse" and not objection:
        objection = f"{worse}: a gain of {gain} in {study.metric.name}."
    return Verdict(objection, gain, Estimate.of(lead))


def gains(task: Kind, new: Array, old: Array) -> Array:
    """For each row, how much better one model's counts are than another's. A classifier is right or wrong."""
    if isinstance(task, Labelled):
        return np.asarray(correct(new).astype(float) - correct(old))
    return np.asarray(task.metric.sign * (new - old)[:, 0])


def shown_gain(task: Kind, new: Array, old: Array) -> str:
    """How far apart two models' counts are, in words."""
    if isinstance(task, Labelled):
        return f"by {100 * abs(gains(task, new, old).mean()):.1f} points of accuracy"
    first, second = (decimals(float(score(task, counts.sum(0)))) for counts in (new, old))
    return f"{first} against {second} in {task.metric.name}"


def objection_to_labels(study: SeriesScorer, served: Plan, samples: Sequence[Sample]) -> str | None:
    """An objection, if some rows' labels agree far less with the served model's answers than labels usually do.

    Drift weakens that link. Labels that were joined to the wrong rows have none, or next to none.
    """
    past = [p for p in study.history.profiles(served, ROWS_FOR_USUAL_AGREEMENT) if p.agreement is not None]
    found = profile_of(study, served.terms, samples)
    expected = _usual(past) * math.sqrt(found.rows)
    observed = (found.agreement or 0) * math.sqrt(found.rows)
    if found.rows < LEAST_TO_COMPARE or observed > min(expected / 3, expected - 3):
        return None
    return (
        f"The served model gets {found.accuracy:.0f}% of {found.rows} labels right, and agrees with them "
        "about as much as with labels that were dealt out at random, or less."
    )


def _usual(past: Sequence[Profile]) -> float:
    """A model whose agreement was never measured is taken to be a middling one."""
    if not past:
        return 0.4
    return float(np.average([profile.agreement or 0 for profile in past], weights=[profile.rows for profile in past]))
