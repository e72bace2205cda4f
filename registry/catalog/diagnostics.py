"""Plan in a catalog that has troubles. Each bears only on the plans that it changes."""

from collections.abc import Callable, Sequence
from contextlib import suppress

from registry.catalog.records import Snapshot, Trouble
from registry.errors import ResolveError, StoreError
from registry.planning.planner import Planner
from registry.planning.query import Query
from registry.values.index import Index
from registry.values.plan import Plan


def plans_in(snapshot: Snapshot, queries: Sequence[Query], planner_of: Callable[[Index], Planner]) -> list[Plan]:
    """The plan for each query, with the warnings of the troubles that bear on it."""
    planner = planner_of(snapshot.index)
    if not snapshot.troubles:
        return list(map(planner.plan, queries))
    served = [trouble.version for trouble in snapshot.troubles if trouble.version and trouble.version.current]
    untroubled = planner_of(snapshot.index.with_versions(served))
    return [_plan(query, planner, _bearing_on(query, untroubled, snapshot.troubles)) for query in queries]


def _bearing_on(query: Query, untroubled: Planner, troubles: Sequence[Trouble]) -> list[Trouble]:
    """The troubles of the query's whole series, and those of the versions that its plan would have used."""
    whole = [t for t in troubles if t.series and not t.version and t.series.task == query.task]
    whole = [t for t in whole if t.series and query.domain in (None, t.series.domain)]
    with suppress(ResolveError):
        plan = untroubled.plan(query)
        used = {(plan.domain, term.task, term.period, term.vector) for term in plan.terms}
        return whole + [
            t for t in troubles if (v := t.version) and v.current and (v.domain, v.task, v.period, v.vector) in used
        ]
    return whole


def _plan(query: Query, planner: Planner, troubles: Sequence[Trouble]) -> Plan:
    if fatal := [trouble for trouble in troubles if trouble.fatal]:
        raise StoreError(fatal[0].message)
    try:
        # A trouble knows which version was serving, where the planner could only name the newest.
        plan = planner.plan(query, explained={trouble.version.period for trouble in troubles if trouble.version})
    except ResolveError:
        if not troubles:
            raise
        raise ResolveError(troubles[0].message) from None
    return plan.model_copy(update={"warnings": (*(trouble.message for trouble in troubles), *plan.warnings)})
