"""Vectors in order of time, with look-ups that stay quick among thousands."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from functools import cached_property

from registry.values.period import Period
from registry.values.version import Version


class Timeline(tuple[Version, ...]):
    """One version for each period, sorted by start."""

    @staticmethod
    def of(versions: Iterable[Version]) -> "Timeline":
        """These versions as a timeline, unless they are one."""
        return versions if isinstance(versions, Timeline) else Timeline(sorted(versions, key=lambda v: v.span))

    def overlapping(self, period: Period) -> list[Version]:
        """The versions that share a day with the period."""
        first = bisect_left(self._starts, period.start.toordinal() - self._most_days)
        return [v for v in self[first : bisect_left(self._starts, period.end.toordinal())] if v.span.end > period.start]

    def containing(self, period: Period) -> Version | None:
        """The shortest that holds all of the period."""
        around = (v for v in self.overlapping(period) if v.span.contains(period))
        return min(around, key=lambda v: (v.span.length, v.span.start), default=None)

    def before(self, period: Period) -> Version | None:
        """The closest whose midpoint is not after the period's. Of equals, the shortest."""
        count = bisect_right(self._positions, float(period.position))
        return self.after(self._by_position[count - 1].span) if count else None

    def after(self, period: Period) -> Version | None:
        """The closest whose midpoint is not before the period's. Of equals, the shortest."""
        at = bisect_left(self._positions, float(period.position))
        return self._by_position[at] if at < len(self) else None

    def closest(self, period: Period) -> Version | None:
        """The closest by midpoint. Of equals, the shorter, then the earlier."""
        sides = filter(None, (self.before(period), self.after(period)))
        return min(sides, key=lambda v: (v.span.distance(period), v.span.length, v.span.start), default=None)

    def preceding(self, period: Period) -> Version | None:
        """The last to end before the period starts. Of equals, the shortest."""
        count = bisect_right(self._by_end, period.start, key=lambda v: v.span.end)
        return self._by_end[count - 1] if count else None

    @property
    def newest(self) -> Version:
        """The last to end. Of equals, the shortest."""
        return self._by_end[-1]

    @cached_property
    def _starts(self) -> list[int]:
        return [v.span.start.toordinal() for v in self]

    @cached_property
    def _most_days(self) -> int:
        return max(((v.span.end - v.span.start).days for v in self), default=0)

    @cached_property
    def _by_position(self) -> list[Version]:
        return sorted(self, key=lambda v: (float(v.span.position), v.span.length, v.span.start))

    @cached_property
    def _positions(self) -> list[float]:
        return [float(v.span.position) for v in self._by_position]

    @cached_property
    def _by_end(self) -> list[Version]:
        return sorted(self, key=lambda v: (v.span.end, v.span.start))
