"""The gate: whether what would be served with a new vector is no worse than what is served now."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pipelines.data.samples import Sample
from pipelines.scoring.profile import profile_of
from pipelines.scoring.series import SeriesScorer, Terms
from registry.tasks.bootstrap import Estimate, resampled
from registry.tasks.comparison import LIKELY, mean_draws, outcome
from registry.tasks.labelled import Labelled, correct
from registry.values.display import LEAST_TO_COMPARE
from registry.values.lineage import Profile
from registry.values.plan import Plan
from registry.weights.tensor import Array

_RECALL_LOST = 0.2
"""The most recall that a label may lose when a period has none of its rows."""
_ROWS_FOR_USUAL_AGREEMENT = 300


class AbsentLabel(NamedTuple):
    """A common label that a period lacks."""

    label: str
    sample: Sample
    """Held-out rows of it, from the periods before."""
    share: float
    """How many rows the label would usually have, for each row of the period."""


class HeldOut(NamedTuple):
    """The rows that a period's models are judged on."""

    own: Sequence[Sample]
    """The period's own, and where those are few, some from the periods before."""
    absent: Sequence[AbsentLabel]

    @property
    def samples(self) -> list[Sample]:
        """The period's own rows, and those of each absent label at its usual share."""
        count = sum(len(sample.rows) for sample in self.own)
        added = [row for label in self.absent for row in label.sample.rows[: math.ceil(label.share * count)]]
        return [*self.own, Sample(added)] if added else list(self.own)


class Verdict(NamedTuple):
    """What the gate found."""

    objection: str | None = None
    gain: Estimate | None = None


def compare(study: SeriesScorer, new: Terms, served: Plan, rows: HeldOut) -> Verdict:
    """Compare a new model with the served one, for one date."""
    samples = rows.samples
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
        elif rows.own and outcome(draws) != "better" and (doubt := objection_to_labels(study, served, rows.own)):
            objection = f"{doubt} The new one does no better. Check this period's labels."
        objection = _forgotten_label(study, new, served.terms, rows) or objection
    if outcome(draws, LIKELY) == "worse" and not objection:
        objection = f"{worse}: a gain of {gain} in {study.metric.name}."
    return Verdict(objection, gain)


def objection_to_labels(study: SeriesScorer, served: Plan, samples: Sequence[Sample]) -> str | None:
    """An objection, if some rows' labels agree far less with the served model's answers than labels usually do.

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


def _forgotten_label(study: SeriesScorer, new: Terms, old: Terms, rows: HeldOut) -> str | None:
    """Labels also die out. So their lost recall is let pass if it would cost under half of what the period gains."""

    def rights(samples: Sequence[Sample]) -> list[Array]:
        return [correct(study.pooled(terms, samples)).astype(float) for terms in (old, new)]

    objections = []
    cost = 0.0
    for absent in rows.absent:
        before, after = rights([absent.sample])
        if before.mean() - after.mean() > _RECALL_LOST and _is_loss(after - before):
            cost += absent.share * (before.mean() - after.mean())
            objections.append(
                f"The period has almost no row of {absent.label!r}, whose recall would fall from "
                f"{100 * before.mean():.0f} to {100 * after.mean():.0f}. "
                "If that label was renamed or is gone, say so with `tvec labels`."
            )
    if not objections:
        return None
    before, after = rights(rows.own)
    return None if cost < (after.mean() - before.mean()) / 2 else objections[0]


def _is_loss(change: Array) -> bool:
    return outcome(mean_draws(change), LIKELY) == "worse"
