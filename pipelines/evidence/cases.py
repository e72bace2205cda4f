"""A trained period, hidden: the vectors that never saw it, and every way of resolving it from them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import date
from functools import cached_property
from itertools import groupby, islice
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from pipelines.data.samples import Sample
from pipelines.scoring.series import Terms
from pipelines.scoring.study import Study
from pipelines.training.trainer import Trainer
from registry.errors import InputError
from registry.planning.choices import Choices
from registry.planning.rules import DECAY, UNTESTED_COEFFICIENTS
from registry.tasks.bootstrap import Draws
from registry.values.evidence import Scope
from registry.values.period import Period
from registry.values.timeline import Timeline
from registry.values.version import Version
from registry.weights import geometry

_HELD = 0.85
"""The share of a vector that lies in the next one, above which that may have started from it."""


class Option(NamedTuple):
    """A method of `resolve`, with its coefficients."""

    name: str
    coefficients: tuple[float, ...] | None = None

    def __str__(self) -> str:
        return self.name + (f" {list(self.coefficients)}" if self.coefficients else "")


NEAREST = Option("nearest")
INTERPOLATE = Option("interpolate")
RECENT = Option("recent", (DECAY,))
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
    ancestry: "Ancestry"
    _draws: dict[tuple[object, ...], Draws] = field(default_factory=dict)
    _validated: dict[Option, float] = field(default_factory=dict)
    _gains: dict[Option, Draws] = field(default_factory=dict)

    def validation_gains(self, options: Sequence[Option]) -> list[float]:
        """Each option's gain over `nearest`, on the rows that are for choosing."""
        if missing := [option for option in dict.fromkeys((NEAREST, *options)) if option not in self._validated]:
            scores = self.study.scores((self.terms(option), self.validation) for option in missing)
            self._validated.update(zip(missing, self.study.metric.sign * np.array(scores), strict=True))
        return [self._validated[option] - self._validated[NEAREST] for option in options]

    def test(self, terms: Terms) -> Draws:
        """A model's score on the hidden period's test split."""
        if (key := tuple(terms)) not in self._draws:
            (self._draws[key],) = self.study.draws([(terms, self.study.sample(self.hidden.period, "test"))])
        return self._draws[key]

    def gain(self, option: Option) -> Draws:
        """An option's gain over `nearest`, on the test split."""
        if option not in self._gains:
            self._gains[option] = self.study.metric.sign * (
                self.test(self.terms(option)) - self.test(self.terms(NEAREST))
            )
        return self._gains[option]

    def terms(self, option: Option) -> Terms:
        """An option's terms. Where it cannot apply, those of `nearest`."""
        return self.plans.get(option, self.plans[NEAREST])

    def knows_nothing_of(self, period: Period) -> bool:
        """Whether neither its rows nor any of its task's vectors have seen that period."""
        return not any(start < period.end and period.start < end for start, end in self._seen)

    @cached_property
    def _seen(self) -> list[tuple[date, date]]:
        used = {term.vector for terms in self.plans.values() for term in terms}
        vectors = [self.hidden, *(version for version in self.choices.vectors if version.vector in used)]
        return _joined([span for version in vectors for span in self.ancestry.spans(version)])


class Ancestry:
    """Which dates each of some vectors has been trained on, itself or through those that it descends from."""

    def __init__(self, vectors: Timeline) -> None:
        self._by_id: dict[str, list[tuple[date, date]]] = {}
        for version in vectors:
            self._by_id |= dict.fromkeys(version.ids, self.spans(version))

    def spans(self, version: Version) -> list[tuple[date, date]]:
        """An unknown ancestor may have seen anything earlier."""
        inherited = self._by_id.get(version.link, [(date.min, version.span.start)]) if version.link else []
        return _joined([*inherited, (version.span.start, version.span.end)])

    def has_seen(self, version: Version, period: Period) -> bool:
        """Whether any of a period is among them."""
        spans = self._by_id.get(version.vector) or self.spans(version)
        return any(start < period.end and period.start < end for start, end in spans)


def _joined(spans: list[tuple[date, date]]) -> list[tuple[date, date]]:
    found: list[tuple[date, date]] = []
    for start, end in sorted(spans):
        found.append((found[-1][0], max(found.pop()[1], end)) if found and start <= found[-1][1] else (start, end))
    return found


def check_ancestry_is_known(study: Study) -> None:
    """Refuse imported vectors of which nobody said where they started, if each holds the one before it whole.

    Finetunes from the base share only a part. A chain's later vectors have learnt from any period that is hidden.
    """
    vectors = study.vectors
    if len(vectors) < 3 or any(v.link or v.origin.from_base or not v.origin.checkpoint for v in vectors):
        return
    products = geometry.total(study.gram(vectors).values(), len(vectors))
    if (products.diagonal(1) > _HELD * products.diagonal()[:-1]).all():
        raise InputError(
            f"The vectors of {vectors[0].name} look like a chain: each holds the one before it. Say where they began, "
            "by adding the checkpoints again with `--parent previous`, or with `--parent base` if they are no chain."
        )


def cases_of(study: Study, scope: Scope, trainer: GetTrainer, budget: int = 24) -> Iterator[Case]:
    """Every period that can be hidden as a gap, or as the future. Each method gets a `budget` of settings."""
    # A hidden period keeps its lm vector only if the registry has one for a real period of this scope.
    lm_is_ahead = any(Choices(version.span, study.vectors).scope == scope for version in study.lm)
    ancestry = Ancestry(study.vectors)
    lm_ancestry = Ancestry(study.lm)
    periods = set(study.periods)
    for hidden in tqdm(
        [v for v in study.vectors if v.span in periods], f"Backtesting ({scope})", leave=False, disable=None
    ):
        period = hidden.span
        vectors = [v for v in study.vectors if not ancestry.has_seen(v, period)]
        earlier = [v for v in vectors if v.span.end <= period.start]
        if not earlier:
            continue
        lm = [v for v in study.lm if scope == "gap" or v.span.start < period.end]
        choices = Choices(
            period,
            Timeline.of([*vectors, *_bridge(study, period, earlier, trainer, ancestry)] if scope == "gap" else earlier),
            Timeline.of(v for v in lm if lm_is_ahead or not lm_ancestry.has_seen(v, period)),
        )
        if choices.scope == scope:
            yield _case(study, hidden, choices, budget, ancestry)


def retrained(case: Case, trainer: Trainer) -> Version | None:
    """One finetune from the base on all the periods before a hidden one, if their rows are at hand."""
    earlier = [v for v in case.study.vectors if v.span.end <= case.hidden.span.start]
    if not all(version.period in trainer.task.periods for version in earlier):
        return None
    if len(earlier) == 1 and not earlier[0].link:
        return earlier[0]
    job = trainer.job(f"all before {case.hidden.period}", [version.period for version in earlier])
    return trainer.read(trainer.train(job)).versions[0]


def _bridge(
    study: Study, period: Period, earlier: Sequence[Version], trainer: GetTrainer, ancestry: Ancestry
) -> list[Version]:
    """The next vector of a chain, trained again so that it skips the hidden period."""
    following = next((version for version in study.vectors if version.span.start >= period.end), None)
    if not following or not ancestry.has_seen(following, period):
        return []
    if not (found := trainer()) or following.period not in found.task.periods:
        return []
    job = found.job(f"{following.period} without {period}", [following.period], after=earlier)
    return found.read(found.train(job)).versions


def _case(study: Study, hidden: Version, choices: Choices, budget: int, ancestry: Ancestry) -> Case:
    methods = groupby(PLAIN, lambda option: option.name)
    options = [o for name, own in methods if name != "recent" or choices.scope == "future" for o in islice(own, budget)]
    plans: dict[Option, Terms] = {o: answer.terms for o in options if (answer := choices.by(o.name, o.coefficients))}
    validation = study.sample(hidden.period, "validation")
    return Case(study, hidden, choices, {o: t for o, t in plans.items() if study.can_build(t)}, validation, ancestry)
