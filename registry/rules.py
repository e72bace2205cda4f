"""The rules that turn vectors into a model for a period. Each gives None where it does not apply."""

from bisect import bisect_right
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

from registry.period import Period, duration
from registry.plan import Method, Term
from registry.vector import Version

UNTESTED_COEFFICIENTS = (1.0, 0.2, 0.2)


class Answer(NamedTuple):
    method: Method
    terms: tuple[Term, ...]
    reason: str
    warnings: tuple[str, ...] = ()


def exact(period: Period, vectors: Sequence[Version]) -> Answer | None:
    """τ_t"""
    if not (found := containing(period, vectors)):
        return None
    relation = "has its own vector" if found.span == period else f"lies within {found.period}"
    return Answer("exact", (term(found, 1),), f"{period} {relation}.")


def soup(period: Period, vectors: Sequence[Version]) -> Answer | None:
    """Σ length_i·τ_i / Σ length_i"""
    parts = _widest_cover([v for v in vectors if period.contains(v.span) and v.span != period])
    covered = sum(part.span.length for part in parts)
    if covered < period.length / 2:
        return None
    return Answer(
        "soup",
        tuple(term(part, part.span.length / covered) for part in parts),
        f"Shorter vectors cover {float(covered / period.length):.0%} of {period}.",
        (f"The model for {period} is a soup, and soups often lose to their best single vector.",),
    )


def interpolate(period: Period, vectors: Sequence[Version]) -> Answer | None:
    """α·τ_j + (1 − α)·τ_k"""
    before = closest(period, [v for v in vectors if v.span.position <= period.position])
    after = closest(period, [v for v in vectors if v.span.position >= period.position])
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


def analogy(
    period: Period, vectors: Sequence[Version], lm: Sequence[Version], coefficients: Sequence[float] | None
) -> Answer | None:
    """a1·τ_j + a2·τ_k^lm − a3·τ_j^lm"""
    source = closest(period, vectors)
    if not source or not lm:
        return None
    warnings = []
    lm_j, lm_k = containing(source.span, lm), containing(period, lm)
    newest = max(lm, key=lambda v: (v.span.end, v.span.start))
    if period.start >= newest.span.end:
        lm_k = newest
        warnings.append(f"No lm vector for {period}; the newest, {newest.period}, stands for it.")
    if not lm_j or not lm_k or lm_j.vector == lm_k.vector:
        return None
    if coefficients is None:
        warnings.append(
            f"The analogy's coefficients {UNTESTED_COEFFICIENTS} are untested on this series and may lose to "
            f"the {source.period} vector. Measure them with `tvec backtest {source.task}`."
        )
    a1, a2, a3 = coefficients or UNTESTED_COEFFICIENTS
    return Answer(
        "analogy",
        (term(source, a1), term(lm_k, a2), term(lm_j, -a3)),
        f"No vector for {period}; the one for {source.period} is moved by the change in language "
        f"from {lm_j.period} to {lm_k.period}.",
        tuple(warnings),
    )


def scale(period: Period, vectors: Sequence[Version], factor: float) -> Answer | None:
    """a·τ_j"""
    if not (source := closest(period, vectors)):
        return None
    reason = f"The closest vector to {period}, {source.period}, is scaled by {factor:g}."
    return Answer("scale", (term(source, factor),), reason)


def nearest(period: Period, vectors: Sequence[Version]) -> Answer | None:
    """τ_j"""
    if not (source := closest(period, vectors)):
        return None
    away = duration(source.span.distance(period))
    return Answer(
        "nearest",
        (term(source, 1),),
        f"The closest vector to {period} is {source.period}.",
        () if source.span.contains(period) else (f"The vector used, {source.period}, is {away} from {period}.",),
    )


def closest(period: Period, vectors: Sequence[Version]) -> Version | None:
    return min(vectors, key=lambda v: (v.span.distance(period), v.span.length, v.span.start), default=None)


def term(version: Version, weight: float | Fraction) -> Term:
    return Term(vector=version.vector, task=version.task, period=version.period, weight=float(weight) + 0.0)


def containing(period: Period, vectors: Sequence[Version]) -> Version | None:
    around = (v for v in vectors if v.span.contains(period))
    return min(around, key=lambda v: (v.span.length, v.span.start), default=None)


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
