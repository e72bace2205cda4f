"""The three-way merge of two registries' indexes, period by period."""

from collections.abc import Sequence
from typing import Literal, TypeAlias

from registry.errors import ConflictError, some
from registry.values.index import Index
from registry.values.version import Version

Side: TypeAlias = Literal["target", "incoming"]


def reconcile(target: Index, incoming: Index, seen: Index, winner: Side | None = None) -> Index:
    """`target` with all that changed in `incoming` since the two last agreed, which was at `seen`.

    Versions are never deleted, only retired, so a side that lacks a version has no opinion on it.
    """
    merged = []
    conflicts = []
    for slot, arriving in incoming.slots.items():
        here = target.slots.get(slot, [])
        before = seen.slots.get(slot, [])
        current, retired = _merge_period(here, arriving, before)
        if current == _CONFLICT or current in retired:
            conflicts.append(f"{arriving[0].name} for {arriving[0].period}")
            chosen = here if winner == "target" else arriving
            current = _current(chosen)
            retired = retired - {v.vector for v in chosen} | {v.vector for v in chosen if v.retired}
        records = {v.vector: v.but(number=None, run=None) for v in arriving}
        for own in here:
            records[own.vector] = own.but(lineage=own.lineage | records.get(own.vector, own).lineage)
        merged += [v.but(current=v.vector == current, retired=v.vector in retired) for v in records.values()]
    if conflicts and not winner:
        raise ConflictError(
            f"Conflict: both registries changed {some(conflicts)}. Nothing was changed. "
            "Repeat with --ours to keep the local choice, or --theirs for the remote one."
        )
    index = target.with_versions(sorted(merged, key=lambda v: v.created))
    return index.with_evidence(reference for reference in incoming.evidence if reference.series in index.series)


_CONFLICT = "conflict"


def _merge_period(
    here: Sequence[Version], arriving: Sequence[Version], before: Sequence[Version]
) -> tuple[str | None, set[str]]:
    was_retired = {v.vector for v in before if v.retired}
    flags: dict[str, set[bool]] = {}
    for version in (*here, *arriving):
        flags.setdefault(version.vector, set()).add(version.retired)
    retired = {
        vector for vector, both in flags.items() if both == {True} or (True in both and vector not in was_retired)
    }

    was = _current(before)
    opinions = {_current(side) for side in (here, arriving) if _current(side) or any(v.vector == was for v in side)}
    changed = opinions - {was} or opinions or {None}
    return (changed.pop() if len(changed) == 1 else _CONFLICT), retired


def _current(versions: Sequence[Version]) -> str | None:
    return next((v.vector for v in versions if v.current), None)
