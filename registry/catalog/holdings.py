"""Whose weights a registry holds after a push, a pull or a `gc`. That is local, and no choice. All of it is pure."""

from collections.abc import Callable, Collection, Iterable
from itertools import pairwise

from registry.errors import StoreError, some
from registry.values.index import Index
from registry.values.version import Version

KEPT_VERSIONS = 3
"""How many of a period's versions stay beside the current one, to roll back to."""


def after_gc(index: Index, superseded_too: bool) -> Index:
    """An index without the weights of retired versions, nor those of trained ones that are not among the latest few."""
    freed = [version for version in index.versions if not version.keeps_weights]
    for versions in index.slots.values() if superseded_too else ():
        anchors = {vector for v in versions if v.current for vector in (v.parent, *v.ids, *v.origin.replaces)}
        # The gate may look at these again.
        anchors |= {v.origin.rival for v in versions if v.current}
        anchors |= {later.vector for v, later in pairwise(versions) if v.current}
        spare = [v for v in versions if v.origin.registered and not (v.retired or v.is_protected)]
        freed += [version for version in spare[:-KEPT_VERSIONS] if not version.ids & anchors]
    return index.with_versions(version.but(absent="freed") for version in freed if not version.absent)


def unwanted_vectors(own: Index, indexes: Iterable[Index]) -> set[str]:
    """The vectors that a registry has let go of, and that no index of its store wants or protects."""
    wanted = {v.vector for index in indexes for v in index.versions if v.keeps_weights or v.is_protected}
    return {version.vector for version in own.versions} - wanted


def after_push(
    merged: Index, ours: Index, lacking_among: Callable[[Iterable[str]], Iterable[str]]
) -> tuple[Index, list[str]]:
    """A bucket's index after a push, and the objects to send. `lacking_among` says which of some the bucket lacks."""
    if_all_came = merged.but(versions=[version.but(absent=None) for version in merged.versions])
    held = {i for version in ours.versions if not version.absent for i in (version.base, version.vector)}
    doubtful = {i for version in merged.versions if version.absent for i in (version.base, version.vector)}
    lacking = set(lacking_among(i for i in if_all_came.objects if i in held or i in doubtful))
    available = set(if_all_came.objects) - (lacking - held)
    index = merged.with_versions(v.but(absent=None) for v in merged.versions if {v.base, v.vector} <= available)
    if unserved := [f"{v.name} {v.period}" for v in index.versions if v.current and v.absent]:
        raise StoreError(
            f"Neither this registry nor the bucket has the weights of {some(unserved)}. Nothing was changed. "
            "Pull those first."
        )
    return index, [i for i in index.objects if i in lacking and i in held]


def after_pull(
    merged: Index, ours: Index, theirs: Index, wanted: Collection[Version] | None
) -> tuple[Index, list[Version]]:
    """A registry's index after a pull, and the versions whose weights it must have from the bucket.

    `wanted` is None for a whole pull, which leaves out only what `gc` has freed here and nothing protects.
    """
    asked = {(version.slot, version.vector) for version in wanted or ()}
    served = {version.slot for version in ours.versions if version.current and not version.absent}
    fetched = []
    for version in merged.versions:
        offered = theirs.find(version)
        is_wanted = (version.slot, version.vector) in asked or (version.current and version.slot in served)
        if wanted is None:
            is_wanted = version.is_protected or not (version.retired or version.absent == "freed")
        if offered and offered.keeps_weights and is_wanted:
            fetched.append(version.but(absent=None))
    return merged.with_versions(fetched), fetched
