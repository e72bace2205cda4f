"""The rules that turn vectors into a model for a period. Each gives None where it does not apply."""

from bisect import bisect_right
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

from registry.errors import InputError
from registry.values.period import Period, duration
from registry.values.plan import Method, Term
from registry.values.timeline import Timeline
from registry.values.version import Version

UNTESTED_COEFFICIENTS = (1.0, 0.2, 0.2)
DECAY = 0.5
"""The weight of a vector in `recent`, as a share of the next one's."""
_LEAST_SHARE = 0.02
_MOST_RECENT = 32


class Answer(NamedTuple):
    """What a rule gives: the terms of a plan, and why."""

    method: Method
    terms: tuple[Term, ...]
    reason: str
    warnings: tuple[str, ...] = ()


def exact(period: Period, vectors: Timeline) -> Answer | None:
    """The vector that contains the period: τ_t."""
    if not (found := vectors.containing(period)):
        return None
    relation = "has its own vector" if found.span == period else f"lies within {found.period}"
    return Answer("exact", (term(found, 1),), f"{period} {relation}.")


def soup(period: Period, vectors: Timeline) -> Answer | None:
    """The average of the shorter vectors in the period: Σ length_i·τ_i / Σ length_i."""
    parts = _widest_cover([v for v in vectors.overlapping(period) if period.contains(v.span) and v.span != period])
    covered = sum(part.span.length for part in parts)
    if covered < period.length / 2:
        return None
    return Answer(
        "soup",
        tuple(term(part, part.span.length / covered) for part in parts),
        f"Shorter vectors cover {float(covered / period.length):.0%} of {period}.",
    )


def interpolate(period: Period, vectors: Timeline) -> Answer | None:
    """The point between the vectors on each side: α·τ_j + (1 − α)·τ_k."""
    before = vectors.before(period)
    after = vectors.after(period)
    if not before or not after:
        return None
    if before.span.position == after.span.position:
        return Answer("interpolate", (term(before, 1),), f"{period} has the same midpoint as {before.period}.")
    alpha = after.span.distance(period) / after.span.distance(before.span)
    return Answer(
        "interpolate",
        (term(before, alpha), term(after, 1 - alpha)),
        f"No vector for {period}; it lies between {before.period} and {after.period}.",
    )


def analogy(period: Period, vectors: Timeline, lm: Timeline, coefficients: Sequence[float] | None) -> Answer | None:
    """The closest vector, moved as the language moved: a1·τ_j + a2·τ_k^lm − a3·τ_j^lm."""
    source = vectors.closest(period)
    if not source or not lm:
        return None
    warnings = []
    lm_j = lm.containing(source.span)
    lm_k = lm.containing(period)
    newest = lm.newest
    if period.start >= newest.span.end:
        lm_k = newest
        warnings.append(f"No lm vector for {period}; the newest, {newest.period}, stands for it.")
    if not lm_j or not lm_k or lm_j.vector == lm_k.vector:
        return None
    a1, a2, a3 = coefficients or UNTESTED_COEFFICIENTS
    return Answer(
        "analogy",
        (term(source, a1), term(lm_k, a2), term(lm_j, -a3)),
        f"No vector for {period}; the one for {source.period} is moved by the change in language "
        f"from {lm_j.period} to {lm_k.period}.",
        tuple(warnings),
    )


def recent(period: Period, vectors: Timeline, decay: float = DECAY) -> Answer | None:
    """An average of the earlier vectors that decays with age: Σ d^i·τ_(j−i) / Σ d^i."""
    if not 0 < decay <= 1:
        raise InputError(f"The decay of `recent` is {decay:g}. Give a number above 0 and up to 1, such as {DECAY}.")
    if not (newest := vectors.before(period)):
        return None
    taken = [newest]
    while decay ** len(taken) >= _LEAST_SHARE and len(taken) < _MOST_RECENT:
        earlier = vectors.preceding(taken[-1].span)
        # A chain ends where it began: what came before may lie far away in weight space.
        if not earlier or (newest.link and not earlier.leads_to(taken[-1])):
            break
        taken.append(earlier)
    if len(taken) < 2:
        return None
    weights = [decay**age for age in range(len(taken))]
    return Answer(
        "recent",
        tuple(term(version, weight / sum(weights)) for version, weight in zip(taken, weights, strict=True)),
        f"No vector for {period}; those up to {newest.period} are averaged, each at {decay:g} of the "
        "next one's weight.",
        _distance_warning("The newest vector used", newest, period),
    )


def scale(period: Period, vectors: Timeline, factor: float) -> Answer | None:
    """The closest vector, made shorter or longer: a·τ_j."""
    if not (source := vectors.closest(period)):
        return None
    reason = f"The closest vector to {period}, {source.period}, is scaled by {factor:g}."
    return Answer("scale", (term(source, factor),), reason)


def nearest(period: Period, vectors: Timeline) -> Answer | None:
    """The closest vector as it is: τ_j."""
    if not (source := vectors.closest(period)):
        return None
    reason = f"The closest vector to {period} is {source.period}."
    return Answer("nearest", (term(source, 1),), reason, _distance_warning("The vector used", source, period))


def _distance_warning(subject: str, source: Version, period: Period) -> tuple[str, ...]:
    away = duration(source.span.distance(period))
    return () if source.span.contains(period) else (f"{subject}, {source.period}, is {away} from {period}.",)


def term(version: Version, weight: float | Fraction) -> Term:
    """A version at a weight, as a term of a plan."""
    return Term(vector=version.vector, task=version.task, period=version.period, weight=float(weight) + 0.0)


def _widest_cover(vectors: Sequence[Version]) -> tuple[Version, ...]:
    """The vectors, none overlapping, that cover most. Of equal covers, the one in more and earlier parts."""
    by_end = sorted(vectors, key=lambda v: (v.span.end, v.span.length))
    ends = [v.span.end for v in by_end]
    best: list[tuple[Fraction, tuple[Version, ...]]] = [(Fraction(0), ())]
    for vector in by_end:
        covered, parts = best[bisect_right(ends, vector.span.start)]
        extended = covered + vector.span.length, (*parts, vector)
        best.append(max(best[-1], extended, key=lambda cover: (cover[0], len(cover[1]))))
    return best[-1][1]
