"""The gate: whether what would be served with a new vector is no worse than what is served now."""

import math
from collections.abc import Mapping, Sequence
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from pipelines.data.samples import Sample
from pipelines.scoring.profile import profile_of
from pipelines.scoring.series import SeriesScorer, Terms
from registry.tasks.bootstrap import Estimate, resampled
from registry.tasks.labelled import Labelled, correct
from registry.values.lineage import Profile
from registry.values.plan import Plan
from registry.values.version import LEAST_TO_COMPARE
from registry.weights.tensor import Array

LOSS = 1.5
"""In standard errors. A model that loses more than this to the served one is worse."""
_RECALL_LOST = 0.2
"""The most recall that a label may lose when a period has none of its rows."""
_ROWS_FOR_USUAL_AGREEMENT = 300


class HeldOut(NamedTuple):
    """The rows that a period's models are judged on."""

    own: Sequence[Sample]
    """The period's own, and where those are few, some from the periods before."""
    absent: Mapping[str, Sample]
    """From the periods before, those of each common label that it lacks."""


class Verdict(NamedTuple):
    """What the gate found."""

    objection: str | None = None
    gain: Estimate | None = None


def compare(study: SeriesScorer, new: Terms, served: Plan, rows: HeldOut) -> Verdict:
    """Set a new model beside the served one, for one date."""
    samples = [*rows.own, *rows.absent.values()]
    if (count := sum(len(sample.rows) for sample in samples)) < LEAST_TO_COMPARE:
        return Verdict(f"There are only {count} held-out rows: too few to tell whether it is worse.")
    new_counts = study.pooled(new, samples)
    old_counts = study.pooled(served.terms, samples)
    seed = samples[0].id
    draws = study.metric.sign * (resampled(study.kind, new_counts, seed) - resampled(study.kind, old_counts, seed))
    gain = Estimate.of(draws)
    worse = f"For {served.period} it is worse than the served model, on {count} held-out rows"
    objection = None
    if isinstance(study.kind, Labelled):
        change = correct(new_counts).astype(float) - correct(old_counts)
        if _is_loss(change):
            objection = f"{worse}: by {-100 * change.mean():.1f} points of accuracy."
        elif rows.own and gain.low <= 0 and (doubt := doubt_of_labels(study, served, rows.own)):
            objection = f"{doubt} The new one does no better. Check this period's labels."
        objection = _forgotten_label(study, new, served.terms, rows.absent) or objection
    # A perplexity's draws have a long tail, which widens their standard error however clear the loss is.
    is_worse = gain.value < -LOSS * draws[1:].std() or np.mean(draws[1:] >= 0) < NormalDist().cdf(-LOSS)
    if is_worse and not objection:
        objection = f"{worse}: a gain of {gain} in {study.metric.name}."
    return Verdict(objection, gain)


def doubt_of_labels(study: SeriesScorer, served: Plan, samples: Sequence[Sample]) -> str | None:
    """Says so if some rows' labels have far less to do with the served model's answers than labels usually have.

    Drift weakens that link. Labels that were joined to the wrong rows have none, or next to none.
    """
    past = [p for p in study.history.profiles(served, _ROWS_FOR_USUAL_AGREEMENT) if p.agreement is not None]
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


def _forgotten_label(study: SeriesScorer, new: Terms, old: Terms, absent: Mapping[str, Sample]) -> str | None:
    for label, sample in absent.items():
        after, before = (correct(study.pooled(terms, [sample])) for terms in (new, old))
        if before.mean() - after.mean() > _RECALL_LOST and _is_loss(after.astype(float) - before):
            return (
                f"The period has almost no row of {label!r}, whose recall would fall from {100 * before.mean():.0f} "
                f"to {100 * after.mean():.0f}. If that label was renamed or is gone, say so with `tvec labels`."
            )
    return None


def _is_loss(change: Array) -> bool:
    return bool(change.mean() < -LOSS * change.std() / math.sqrt(len(change)))
