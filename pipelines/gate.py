"""Whether a new vector goes live."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from pipelines.data.samples import Sample
from pipelines.project.params import Promote
from pipelines.scoring.series import SeriesScorer, alone
from pipelines.training.trainer import rows_of
from registry.backend import Backend
from registry.history import unseen
from registry.tasks.bootstrap import Draws, Estimate, resampled
from registry.tasks.labelled import Labelled, correct, parts_of
from registry.values.index import Index
from registry.values.plan import Plan
from registry.values.version import Version
from registry.weights.tensor import Array

LOSS = 1.5
"""In standard errors. A vector that loses more than this to the served model is worse."""
_ROWS_TO_SEE_CHANCE = 30


@dataclass
class Gate:
    """A task's `promote` rule, and what holds for every rule."""

    backend: Backend
    rule: Promote
    insists: bool = False
    """Whether the owner has asked for it to go live, however few its rows."""
    careful: bool = False
    """Whether it must also be no worse than the served model."""
    hold: str | None = None
    """A reason to stage it whatever it scores."""
    before: Index | None = None
    """For `better`, the registry before this call, so that its vectors do not have to beat each other."""
    gains: dict[str, Estimate] = field(default_factory=dict)
    """For each period that was compared, the gain over the served model."""

    def objection(self, study: SeriesScorer, version: Version, held_out: Sequence[Sample], index: Index) -> str | None:
        """Why a version is only staged, if it is. The last of the `held_out` samples is the test split."""
        if self.hold or self.rule == "never":
            return self.hold or "The task's `promote` is `never`."
        if version.variant:
            return None
        if reason := _rolled_back(version, index) or (None if self.insists else _far_fewer_rows(version, index)):
            return reason
        if self.rule == "better" and not version.flags:
            return self._not_better(study, version, held_out[-1:], self.backend.serving(version, self.before or index))
        if not (self.careful or (version.flags and self.rule != "always")):
            return None
        serving = self.backend.serving(version, index)
        if not (serving and (samples := _fair(study, serving, held_out))):
            return next(iter(version.flags), None)
        return self._worse(study, version, serving, samples)

    def _not_better(
        self, study: SeriesScorer, version: Version, test: Sequence[Sample], serving: Plan | None
    ) -> str | None:
        if not (samples := _fair(study, serving, test)):
            return "It has no test row that neither model was trained on: too few rows to tell."
        found = study.score(alone(version), samples[0], serving.terms if serving else None)
        self.backend.tracker().log_gate(version, serving, found)
        self.gains |= {version.period: found.gain} if found.gain else {}
        return None if found.wins else " ".join(found.notes())

    def _worse(self, study: SeriesScorer, version: Version, serving: Plan, samples: Sequence[Sample]) -> str | None:
        new, old = (study.pooled(terms, samples) for terms in (alone(version), serving.terms))
        draws = study.metric.sign * (
            resampled(study.kind, new, samples[0].id) - resampled(study.kind, old, samples[0].id)
        )
        gain = self.gains[version.period] = Estimate.of(draws)
        on = f"on {len(new)} held-out rows"
        # A flagged vector still takes over from one that does no better, or the series would be stuck in its past.
        if version.flags and gain.value < 0:
            return version.flags[0]
        if _is_loss(draws):
            return f"It is worse than the served model: a gain of {gain} in {study.metric.name}, {on}."
        if not (self.careful and isinstance(study.kind, Labelled)):
            return None
        change = correct(new).astype(float) - correct(old)
        if change.mean() < -LOSS * change.std() / np.sqrt(len(change)):
            return f"It is worse than the served model, by {-100 * change.mean():.1f} points of accuracy {on}."
        if not version.origin.amended and gain.low <= 0 and _is_chance(new):
            return f"It does no better than guessing, {on}. Check this period's labels."
        return None


def rejected(version: Version, index: Index) -> bool:
    """Whether a person took a version out of service: by retiring it, or by going back to an older one."""
    others = index.slots.get(version.slot, ())
    if any(other.current and version.vector in other.ids for other in others):
        return False
    newer = any(
        (other.origin.registered or other.created) > (version.origin.registered or version.created)
        for other in others
        if not other.origin.staged
    )
    return version.retired or not (version.origin.staged or newer)


def _rolled_back(version: Version, index: Index) -> str | None:
    """A project trains its chain without looking at the registry, so there a parent may be one that was rejected."""
    for ancestor in index.ancestry([version])[1:]:
        if any(ancestor.vector in other.ids for other in index.current(version.series)):
            return None
        if rejected(ancestor, index):
            return f"It descends from version {ancestor.number} of {ancestor.period}, which was retired or rolled back."
    return None


def _far_fewer_rows(version: Version, index: Index) -> str | None:
    current = next((other for other in index.slots.get(version.slot, ()) if other.current), None)
    if not (current and current.origin.data_hash and rows_of(version) < rows_of(current) / 2):
        return None
    return (
        f"It was trained on {rows_of(version)} rows, and the current version on {rows_of(current)}. To add rows to a "
        "period, use `update`."
    )


def _fair(study: SeriesScorer, serving: Plan | None, samples: Sequence[Sample]) -> list[Sample]:
    """The samples without what the served model was trained on."""
    seen = study.history.seen(study.history.versions(serving) if serving else ())
    return [Sample(rows) for sample in samples if (rows := unseen(sample.rows, seen))]


def _is_loss(gain: Draws) -> bool:
    return bool(gain[0] < -LOSS * gain[1:].std())


def _is_chance(counts: Array) -> bool:
    """Whether as many answers could have been right if they were dealt out at random."""
    right, said, true = parts_of(counts.sum(0).astype(float))
    expected = said @ true / len(counts)
    spread = np.sqrt(expected * max(1 - expected / max(said.sum(), 1), 0))
    return bool(
        len(counts) >= _ROWS_TO_SEE_CHANCE and np.count_nonzero(true) > 1 and right.sum() < expected + 2 * spread
    )
