"""Point at versions: "poliaff, 2018" for the current one, "poliaff, 2018@3" for a version, or a vector's id."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace

from registry.errors import InputError, ResolveError, some
from registry.planning.planner import Planner
from registry.planning.query import Query
from registry.values.evidence import Evidence
from registry.values.index import Index
from registry.values.relabelling import SeriesRecord
from registry.values.timeline import Timeline
from registry.values.version import Series, Version


def split_version(selector: str | None, version: int | str | None) -> tuple[str | None, str | None]:
    """The query and the version in a selector."""
    if not isinstance(selector, str | None):
        return selector, None  # The query says what is wrong with it.
    if version is not None:
        return selector, str(version).strip().lower().removeprefix("v")
    if selector and re.fullmatch(r"[0-9a-f]{8,64}", selector):
        return None, selector
    match = re.fullmatch(r"(.+)@v?([0-9a-f]+)", selector or "")
    return (match[1], match[2]) if match else (selector, None)


def versions_of(index: Index, query: Query) -> list[Version]:
    """All versions that fit, by series, period and age."""
    fitting: list[Version] = []
    for series in query.matching(index.series):
        versions = index.series[series]
        period = query.period
        if query.latest:
            period = (index.current(series) or Timeline.of(versions)).newest.span
        fitting += [v for v in versions if period is None or v.period == period.name]
    return sorted(fitting, key=lambda v: (v.name, v.span))


def one_version(index: Index, query: Query, version: str | None, newest: bool = False) -> Version:
    """The named version. Without a name, the period's current one, or with `newest`, the last that was kept."""
    if version is None and not query.latest:
        query.needs_period()
    elif version and query.task is None and len(version) < 8:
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


def needed_for(
    query: Query, version: str | None, index: Index, evidence_of: Callable[[Series], Sequence[SeriesRecord]]
) -> list[Version]:
    """The versions whose weights a query needs. Without a period, those are the current ones of its whole series."""
    if version:
        return [one_version(index, query, version)]
    if query.period is None and not query.latest:
        return [found for found in versions_of(index, query) if found.current]
    planner = Planner(index, evidence_of)
    choices = planner.choices(query)
    # The default rule's terms serve if the evidence lapses, or if its own terms cannot be summed.
    terms = {(t.task, t.period) for t in (*planner.plan(query).terms, *choices.default().terms)}
    return [found for found in (*choices.vectors, *choices.lm) if (found.task, found.period) in terms]


def evidence_named(planner: Planner, name: str, within: Query) -> list[Evidence]:
    """The evidence, lapsed or not, that has this id, or is for this task or this task and period."""
    everything = planner.index.series

    def of(series: Series) -> list[Evidence]:
        return [*planner.evidence(series), *planner.evidence(series, lapsed=True)]

    if re.fullmatch(r"[0-9a-f]{8,64}", name):
        return [e for series in within.matching(everything) for e in of(series) if e.id.startswith(name)]
    asked = Query.of(name)
    series = replace(within, task=asked.task).series(everything)
    return [e for e in of(series) if asked.period is None or e.period == asked.period.name]
