"""Point at versions: "poliaff, 2018" for the current one, "poliaff, 2018@3" for a version, or a vector's id."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace

from registry import planner
from registry.errors import InputError, ResolveError, some
from registry.evidence import Evidence
from registry.index import Index
from registry.query import Query
from registry.vector import Series, Version


def split_version(selector: str | None, version: int | str | None) -> tuple[str | None, str | None]:
    """The query and the version in a selector."""
    if version is not None:
        return selector, str(version).strip().lower().removeprefix("v")
    if selector and re.fullmatch(r"[0-9a-f]{8,64}", selector):
        return None, selector
    match = re.fullmatch(r"(.+)@v?([0-9a-f]+)", selector or "")
    return (match[1], match[2]) if match else (selector, None)


def versions_of(index: Index, query: Query) -> list[Version]:
    """All versions that fit, by series, period and age."""
    found = (v for series in query.matching(index.series) for v in index.series[series])
    fitting = (v for v in found if query.period is None or v.period == query.period.name)
    return sorted(fitting, key=lambda v: (v.name, v.span, v.number is None, v.number, v.created))


def one_version(index: Index, query: Query, version: str | None, newest: bool = False) -> Version:
    """The named version. Without a name, the period's current one, or with `newest`, the last that was kept."""
    if version is None:
        query.needs_period()
    elif query.task is None and len(version) < 8:
        raise InputError(f'Version {version} of what? Name a task, as in "poliaff, 2018".')
    found = versions_of(index, query)
    if query.task:
        series = query.series(index.series)
        found = [v for v in found if v.series == series]
    if not found and query.task:
        periods = dict.fromkeys(v.period for v in versions_of(index, replace(query, period=None)))
        raise ResolveError(f"The task {query.task!r} has no version for {query.period}. It has {some(periods, 12)}.")
    if version is not None:
        chosen = [v for v in found if str(v.number) == version]
        chosen = chosen or [v for v in found if len(version) >= 6 and v.vector.startswith(version)]
    else:
        chosen = [v for v in found if not v.retired][-1:] if newest else [v for v in found if v.current]
    if len(chosen) == 1:
        return chosen[0]
    listing = some((f"{v.number or v.vector[:12]} ({v.name} {v.period}, {v.status})" for v in chosen or found), 8)
    wanted = f"version {version!r}" if version else "kept version" if newest else "current version"
    problem = f"There is more than one {wanted}" if chosen else f"There is no {wanted}"
    raise ResolveError(f"{problem}. Name one of: {listing}.")


def needed_for(query: Query, theirs: Index, ours: Index, evidence_of: Callable[[Series], Sequence[Evidence]]) -> Index:
    """The part of a remote index with which a query resolves as it does there. Without a period, its whole series."""
    if query.period is None:
        slots = {version.slot for version in versions_of(theirs, query)}
    else:
        choices = planner.choices_for(query, theirs)
        # Evidence holds only while the default terms are the same, so those come too.
        terms = {
            (t.task, t.period) for t in (*planner.plan(query, theirs, evidence_of).terms, *choices.default().terms)
        }
        slots = {v.slot for v in (*choices.vectors, *choices.lm) if (v.task, v.period) in terms}
    versions = [v for slot in slots for v in theirs.slots[slot] if v.current or ours.find(v)]
    series = {version.series for version in versions}
    return Index(versions=tuple(versions), evidence=tuple(e for e in theirs.evidence if e.series in series))
