"""A trained period, hidden: the vectors that never saw it, and every way of resolving it from them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from pipelines.data.samples import Sample
from pipelines.evidence.fit_weights import APPROACHES, WeightFitter
from pipelines.scoring.series import Terms
from pipelines.scoring.study import Study
from pipelines.training.trainer import Trainer
from registry.planning.choices import Choices
from registry.planning.rules import DECAY, UNTESTED_COEFFICIENTS
from registry.tasks.bootstrap import Draws
from registry.values.evidence import Scope
from registry.values.period import Period
from registry.values.timeline import Timeline
from registry.values.version import Version


class Option(NamedTuple):
    """A method of `resolve`, or an approach to fitting weights from text."""

    name: str
    coefficients: tuple[float, ...] | None = None

    def __str__(self) -> str:
        return APPROACHES.get(self.name, self.name) + (f" {list(self.coefficients)}" if self.coefficients else "")


NEAREST, INTERPOLATE, RECENT = Option("nearest"), Option("interpolate"), Option("recent", (DECAY,))
PLAIN = [
    NEAREST,
    INTERPOLATE,
    RECENT,
    Option("recent", (DECAY / 2,)),
    *(Option("scale", (factor,)) for factor in (0.9, 0.8, 1.1, 1.2)),
    *(
        Option("analogy", a)
        for a in (UNTESTED_COEFFICIENTS, (1, 0.1, 0.1), (1, 0.4, 0.4), (1, 0.1, 0), (1.2, 0.2, 0.2))
    ),
]
FITTED = [Option(name) for name in APPROACHES]
GetTrainer = Callable[[], Trainer | None]
"""Called only when a finetune is needed."""


@dataclass
class Case:
    """One hidden period, with the terms that each option gives for it."""

    study: Study
    hidden: Version
    choices: Choices
    plans: dict[Option, Terms]
    validation: Sample
    _draws: dict[tuple[object, ...], Draws] = field(default_factory=dict)

    def validation_gains(self, options: Sequence[Option]) -> list[float]:
        """Each option's gain over `nearest`, on the rows that are for choosing."""
        stale, *scores = self.study.scores((self.terms(option), self.validation) for option in (NEAREST, *options))
        return [self.study.metric.sign * (score - stale) for score in scores]

    def test(self, terms: Terms) -> Draws:
        """A model's score on the hidden period's test split."""
        if (key := tuple(terms)) not in self._draws:
            (self._draws[key],) = self.study.draws([(terms, self.study.sample(self.hidden.period, "test"))])
        return self._draws[key]

    def gain(self, option: Option) -> Draws:
        """An option's gain over `nearest`, on the test split."""
        return np.asarray(self.study.metric.sign * (self.test(self.terms(option)) - self.test(self.terms(NEAREST))))

    def terms(self, option: Option) -> Terms:
        """An option's terms. Where it cannot apply, those of `nearest`."""
        return self.plans.get(option, self.plans[NEAREST])

    def knows_nothing_of(self, period: Period) -> bool:
        """Whether neither its rows nor any of its task's vectors have seen that period."""
        used = {term.vector for terms in self.plans.values() for term in terms}
        vectors = [self.hidden, *(version for version in self.choices.vectors if version.vector in used)]
        return not any(has_seen(version, period, self.study.vectors) for version in vectors)


def has_seen(version: Version, period: Period, others: Sequence[Version]) -> bool:
    """Whether a vector, or one that it descends from, was trained on any of a period."""
    by_id = {vector: other for other in others for vector in other.ids}
    while not (version.span.start < period.end and period.start < version.span.end):
        if not version.link:
            return False
        if version.link not in by_id:
            return period.start < version.span.start  # An unknown ancestor may have seen anything earlier.
        version = by_id.pop(version.link)
    return True


def cases_of(study: Study, scope: Scope, trainer: GetTrainer, budget: int | None) -> Iterator[Case]:
    """Every period that can be hidden as a gap, or as the future. Without a budget, no weights are fitted to text."""
    # A hidden period keeps its lm vector only if the registry has one for a real period of this scope.
    lm_is_ahead = any(Choices(version.span, study.vectors).scope == scope for version in study.lm)
    for hidden in (version for version in study.vectors if version.span in study.periods):
        period = hidden.span
        vectors = [v for v in study.vectors if not has_seen(v, period, study.vectors)]
        earlier = [v for v in vectors if v.span.end <= period.start]
        if not earlier:
            continue
        lm = [v for v in study.lm if scope == "gap" or v.span.start < period.end]
        choices = Choices(
            period,
            Timeline.of([*vectors, *_bridge(study, period, earlier, trainer)] if scope == "gap" else earlier),
            Timeline.of(v for v in lm if lm_is_ahead or not has_seen(v, period, study.lm)),
        )
        if choices.scope == scope:
            yield _case(study, hidden, choices, budget)


def retrained(case: Case, trainer: Trainer) -> Version | None:
    """One finetune from the base on all the periods before a hidden one, if their rows are at hand."""
    earlier = [v for v in case.study.vectors if v.span.end <= case.hidden.span.start]
    if not all(version.period in trainer.task.periods for version in earlier):
        return None
    if len(earlier) == 1 and not earlier[0].link:
        return earlier[0]
    job = trainer.job(f"all before {case.hidden.period}", [version.period for version in earlier])
    return trainer.read(trainer.train(job)).versions[0]


def _bridge(study: Study, period: Period, earlier: Sequence[Version], trainer: GetTrainer) -> list[Version]:
    """The next vector of a chain, trained again so that it skips the hidden period."""
    following = next((version for version in study.vectors if version.span.start >= period.end), None)
    if not following or not has_seen(following, period, study.vectors):
        return []
    if not (found := trainer()) or following.period not in found.task.periods:
        return []
    job = found.job(f"{following.period} without {period}", [following.period], after=earlier)
    return found.read(found.train(job)).versions


def _case(study: Study, hidden: Version, choices: Choices, budget: int | None) -> Case:
    options = [option for option in PLAIN if option.name != "recent" or choices.scope == "future"]
    plans: dict[Option, Terms] = {o: answer.terms for o in options if (answer := choices.by(o.name, o.coefficients))}
    validation = study.sample(hidden.period, "validation")
    if budget and (fitter := WeightFitter(study, choices)).approaches:
        # Weights are ranked on other texts than fitted them.
        if study.splits.has(hidden.period, "train"):
            texts = Sample(study.sample(hidden.period, "train").rows[: len(validation.rows)])
        else:
            texts, validation = Sample(validation.rows[1::2]), Sample(validation.rows[::2])
        for name in fitter.approaches if texts.rows else ():
            plans[Option(name)] = fitter.terms(fitter.weights(name, texts.texts(), budget))
    return Case(study, hidden, choices, {o: t for o, t in plans.items() if study.can_build(t)}, validation)
