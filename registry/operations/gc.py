"""Collect what no kept version needs."""

import re
from typing import NamedTuple

from registry.catalog.location import Location
from registry.catalog.pushed import INDEX_KEY
from registry.errors import DamagedError, StoreError, warn
from registry.store.objects import blob_key, manifest_key

_COLLECTABLE = re.compile(r"blobs/[0-9a-f]{64}|manifests/[0-9a-f]{64}\.json|tmp/\.partial-.*")


class Collected(NamedTuple):
    """The files that `gc` deleted, and their size."""

    files: list[str]
    bytes: int


def collect(location: Location, dry_run: bool) -> Collected:
    """Delete what no kept version needs."""
    location.check_writable()
    location.read()
    store = location.origin
    # `add` and `pull` hold this lock from their first stored byte until they have registered it.
    with store.lock() as still_held:
        snapshot = location.read()
        sizes = store.sizes()
        if snapshot.faults:
            raise StoreError(
                f"Nothing is collected while the catalog has a fault. {next(iter(snapshot.faults.values()))}"
            )
        if INDEX_KEY in sizes:
            raise StoreError(f"{store} also holds a pushed registry, whose objects this catalog may not know.")
        if not snapshot.index.versions:
            warn(f"The catalog of {location} lists no version, so it may not be this store's. Nothing is collected.")
            return Collected([], 0)
        needed = {blob_key(reference.id) for reference in snapshot.index.evidence}
        for object_id in snapshot.index.objects:
            try:
                needed |= {
                    manifest_key(object_id),
                    *(blob_key(b.sha256) for b in store.manifest(object_id).blobs),
                }
            except DamagedError as error:
                raise DamagedError(f"Nothing is collected while a kept object cannot be read. {error}") from None
        # Manifests go first, so that a kill leaves no object without its blobs.
        garbage = sorted((key for key in sizes.keys() - needed if _COLLECTABLE.fullmatch(key)), reverse=True)
        for key in () if dry_run else garbage:
            still_held()
            store.delete(key)
    return Collected(garbage, sum(sizes[key] for key in garbage))
