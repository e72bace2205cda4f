"""Try the sums that the rules would serve, on the held-out rows of their parts."""

from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from pipelines.data.periods import period_of
from pipelines.data.samples import Sample
from pipelines.evidence.backtest import measured
from pipelines.scoring.series import SeriesScorer, Terms, alone
from registry.planning import rules
from registry.planning.choices import Choices
from registry.planning.rules import Answer
from registry.tasks.base import Row
from registry.tasks.bootstrap import Draws, Estimate, decimals
from registry.tasks.comparison import LIKELY, outcome
from registry.values.display import LEAST_TO_COMPARE
from registry.values.evidence import Evidence
from registry.values.period import Period
from registry.values.plan import Method
from registry.values.timeline import Timeline
from registry.values.version import Version, now

_POINTS = (0.0, 0.25, 0.5, 0.75, 1.0)
"""The weights of the later end at which a gap is scored."""
_STRETCHES = 20
"""A gap is decided in this many equal stretches."""
_MOST_ROWS = 600


class DefaultSum(NamedTuple):
    """A sum to try."""

    method: Method
    parts: Sequence[Version]
    terms: Terms
    judged_on: Sequence[Version]
    """The vectors whose periods' held-out rows judge it."""
    nearest: Version
    """What a soup or an analogy has to match."""

    @property
    def used(self) -> list[Version]:
        """The vectors on which its trial depends."""
        return [*self.parts, *(version for version in self.judged_on if version not in self.parts)]


def default_sums(vectors: Timeline, lm: Timeline) -> Iterator[DefaultSum]:
    """Each gap's interpolation, each soup of a calendar month, quarter or year, and one analogy for the series."""
    versions = {(v.task, v.period): v for v in (*vectors, *lm)}

    def parts_of(answer: Answer) -> list[Version]:
        return [versions[term.task, term.period] for term in answer.terms]

    for period in sorted({*_gaps(vectors), *_enclosing(vectors)}):
        answer = Choices(period, vectors).default()
        parts = parts_of(answer)
        # While the newest period is topped up every night, a trial of its soups would not last a day.
        is_fleeting = answer.method == "soup" and vectors.newest in parts and vectors.newest.origin.amended
        if answer.method in ("interpolate", "soup") and len(parts) > 1 and not is_fleeting:
            terms = _between(parts[0], parts[1], 0.5) if answer.method == "interpolate" else answer.terms
            yield DefaultSum(answer.method, parts, terms, parts, vectors.closest(period) or parts[0])
    outside = [*(version.span for version in lm), Period.parse(max(v.span.end for v in (*vectors, *lm)))]
    if not any(Choices(period, vectors, lm).default().method == "analogy" for period in outside):
        return
    for source, target in _analogy_cases(vectors, lm):
        if moved := rules.analogy(target.span, Timeline([source]), lm, None):
            judge = target if target.task == source.task else source
            yield DefaultSum("analogy", parts_of(moved), moved.terms, [judge], source)
            return


def tried(study: SeriesScorer, wanted: DefaultSum, held_out: Callable[[Version], Sequence[Row]]) -> Evidence | None:
    """What held-out rows show of a sum, unless it has no model or they are too few."""
    each = max(_MOST_ROWS // len(wanted.judged_on), 1)
    rows = [held_out(version)[:each] for version in wanted.judged_on]
    count = sum(map(len, rows))
    is_gap = wanted.method == "interpolate"
    if count < LEAST_TO_COMPARE or (is_gap and not all(rows)) or not study.can_build(wanted.terms):
        return None
    found = _across_gap(study, wanted, rows) if is_gap else _against_nearest(study, wanted, rows)
    gain = Estimate.of(found.gain)
    return Evidence(
        format=2,
        series=wanted.nearest.series,
        scope="sum",
        method=wanted.method,
        terms=tuple(wanted.terms),
        instead=found.instead,
        measured=measured(wanted.used),
        data_end=max(version.span.end for version in wanted.used),
        metric=study.metric.name,
        examples=count,
        gain=gain.value,
        interval=(gain.low, gain.high),
        summary=found.summary,
        created=now(),
    )


class _Trial(NamedTuple):
    gain: Draws
    instead: tuple[float | None, ...]
    summary: str


def _across_gap(study: SeriesScorer, wanted: DefaultSum, rows: Sequence[Sequence[Row]]) -> _Trial:
    before, after = wanted.parts
    samples = [Sample(own) for own in rows]
    draws = study.draws((_between(before, after, point), sample) for point in _POINTS for sample in samples)
    scores = study.metric.sign * np.reshape(draws, (len(_POINTS), 2, -1))

    def on_mixed_rows(share: float) -> Draws:
        return np.average(scores, axis=1, weights=(1 - share, share))

    def better_point(share: float) -> float | None:
        """The calendar's own point is taken to score as the line between the two beside it does."""
        mixed = on_mixed_rows(share)
        closeness = np.maximum(1 - np.abs(np.subtract(_POINTS, share)) * (len(_POINTS) - 1), 0)
        best = max(range(len(_POINTS)), key=lambda at: (mixed[at, 0], -abs(_POINTS[at] - share)))
        return _POINTS[best] if outcome(mixed[best] - closeness @ mixed, LIKELY) == "better" else None

    even = on_mixed_rows(0.5)
    gain = even[len(_POINTS) // 2] - max(even[0], even[-1], key=lambda end: end[0])
    listed = ", ".join(decimals(study.metric.sign * point[0]) for point in even)
    return _Trial(
        gain,
        tuple(better_point((stretch + 0.5) / _STRETCHES) for stretch in range(_STRETCHES)),
        f"From the vector of {before.period} to that of {after.period} in quarters, the {study.metric.name} on "
        f"{sum(map(len, rows))} held-out rows of both is {listed}.",
    )


def _against_nearest(study: SeriesScorer, wanted: DefaultSum, rows: Sequence[Sequence[Row]]) -> _Trial:
    sample = Sample([row for own in rows for row in own])
    summed, nearest = study.draws([(wanted.terms, sample), (alone(wanted.nearest), sample)])
    gain = study.metric.sign * (summed - nearest)
    periods = " to ".join(dict.fromkeys(wanted.judged_on[at].period for at in (0, -1)))
    return _Trial(
        gain,
        (0.0 if outcome(gain, LIKELY) == "worse" else None,),
        f"On {len(sample.rows)} held-out rows of {periods}, the {wanted.method} gained {Estimate.of(gain)} in "
        f"{study.metric.name} over the vector of {wanted.nearest.period}.",
    )


def _between(before: Version, after: Version, share: float) -> Terms:
    return [term for term in (rules.term(before, 1 - share), rules.term(after, share)) if term.weight]


def _gaps(vectors: Timeline) -> Iterator[Period]:
    """The first and the last day of each stretch that no vector covers."""
    end = vectors[0].span.end
    for version in vectors:
        if end < version.span.start:
            yield from map(Period.parse, (end, version.span.start - timedelta(1)))
        end = max(end, version.span.end)


def _enclosing(vectors: Timeline) -> Iterator[Period]:
    return (period_of(length, version.span.start) for version in vectors for length in ("month", "quarter", "year"))


def _analogy_cases(vectors: Timeline, lm: Timeline) -> Iterator[tuple[Version, Version]]:
    """A source and a target, best first: the latest two periods with labels, or else a step in language alone."""
    yield from reversed(list(pairwise(vectors)))
    for target in reversed(lm):
        yield vectors.closest(target.span) or vectors.newest, target
