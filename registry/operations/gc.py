"""Collect what is proven to be retired, and stale leftovers. That a catalog does not list something proves nothing."""

import re
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from registry.catalog.ledger import all_ledgers
from registry.catalog.location import Location
from registry.catalog.mlflow_tags import STORED
from registry.catalog.pushed import INDEX_KEY, PushedCatalog
from registry.catalog.records import Snapshot
from registry.errors import DamagedError
from registry.history import Records
from registry.migration import private_blobs, public_lineage
from registry.rows.kept import record_key
from registry.store.objects import Entry, Store, blob_key, manifest_ids, manifest_key
from registry.values.documents import digest
from registry.values.index import Index
from registry.values.lineage import Lineage
from registry.values.version import Version

STALE_SECONDS = 24 * 3600
"""A blob that no object has claimed for this long was left by an interrupted command."""
KEPT_VERSIONS = 3
"""How many of a period's versions stay beside the current one, to roll back to."""


class Collected(NamedTuple):
    """The files that `gc` deleted, and their size."""

    files: list[str]
    bytes: int


def collect(location: Location, dry_run: bool) -> Collected:
    """Retire superseded versions, and delete the objects of retired ones unless anything else needs them."""
    location.read()
    writable = not isinstance(location.catalog, PushedCatalog)
    if writable and not dry_run:
        _tidy_catalog(location)
    store = location.origin
    # `add` and `pull` hold this lock from their first stored byte until they have registered it.
    with store.lock() as still_held:
        snapshot = location.catalog.read(fresh=True)
        listing = store.listing()
        indexes = [snapshot.index, *(ledger.index for ledger in all_ledgers(store).values())]
        if writable and dry_run:
            superseded = _superseded(snapshot)
            indexes = [index.with_versions(filter(index.find, superseded)) for index in indexes]
        if (pushed := store.read(INDEX_KEY, Index.limit)) is not None:
            indexes.append(Index.unseal(pushed, f"The index in {store}", "Nothing is collected until it is restored."))
        kept = {object_id for index in indexes for object_id in index.objects}
        kept |= {
            trouble.version.vector for trouble in snapshot.troubles if trouble.version and not trouble.version.retired
        }
        garbage = _garbage(store, listing, indexes[0], kept, indexes)
        for key in () if dry_run else garbage:
            still_held()
            store.delete(key)
    return Collected(garbage, sum(listing[key].size for key in garbage))


def _superseded(snapshot: Snapshot) -> list[Version]:
    """The trained versions that are neither current nor among the latest few, marked as retired."""
    found = []
    for versions in snapshot.index.slots.values():
        anchors = {vector for v in versions if v.current for vector in (v.parent, *v.ids)}
        spare = [v for v in versions if v.origin.registered and v.status == "kept" and not v.ids & anchors]
        spare = [v for v in spare if (v.name, v.number) not in snapshot.aliased]
        found += sorted(spare, key=lambda version: version.registered)[:-KEPT_VERSIONS]
    return [version.noting(Lineage(withdrawn="Later versions took its place.")).but(retired=True) for version in found]


def _tidy_catalog(location: Location) -> None:
    """Retire superseded versions, and leave hashes of rows only among the kept rows, for versions that need them."""
    records = Records(location.address, lambda: location.store)
    with location.editing() as (index, commit):
        changed = index.with_versions(_superseded(location.catalog.read(fresh=True)))
        for version in changed.versions:
            if (lineage := public_lineage(version, [location.store])) != version.lineage:
                if record := records.get(version):
                    records.put(version, record)
                changed = changed.with_versions([version.but(lineage=lineage)])
        if changed != index:
            commit(changed)
    needed = {vector for v in changed.ancestry(v for v in changed.versions if not v.retired) for vector in v.ids}
    for version in changed.versions:
        # The record of a version that a person retired says which rows they turned down.
        if version.origin.withdrawn and version.vector not in needed:
            records.store_of(version.series).delete(record_key(version.vector))


def _garbage(
    store: Store, listing: Mapping[str, Entry], own: Index, kept: set[str], indexes: Sequence[Index]
) -> list[str]:
    """Blobs come before manifests, so that after a kill the next run still knows whose they were."""
    stored = set(manifest_ids(listing))
    retired = [version for version in own.versions if version.retired]
    vectors = {v.vector for v in retired} - kept
    bases = {v.base for v in retired} - kept
    try:
        staying = [store.manifest(object_id) for object_id in (stored | kept) - vectors - bases]
        staying += [store.manifest(base) for base in bases & {manifest.base for manifest in staying}]
    except DamagedError as error:
        raise DamagedError(f"Nothing is collected while a kept object cannot be read. {error}") from None
    going = (vectors | bases) & stored - {manifest.id for manifest in staying}
    freed = set()
    for object_id in going:
        with suppress(DamagedError):
            freed |= {blob_key(blob.sha256) for blob in store.manifest(object_id).blobs}
    needed = {blob_key(blob.sha256) for manifest in staying for blob in manifest.blobs}
    needed |= {blob_key(reference.id) for index in indexes for reference in index.evidence}
    needed |= {blob_key(blob) for index in indexes for blob in private_blobs(index.versions)}
    lineages = (version.lineage for index in indexes for version in index.versions)
    needed |= {blob_key(lineage.get(STORED) or digest(lineage)) for lineage in lineages}
    unclaimed = [key for key in listing.keys() - needed if re.fullmatch(r"blobs/[0-9a-f]{64}", key)]
    return [
        *sorted(key for key in unclaimed if key in freed or _is_leftover(store, key, listing[key])),
        *(manifest_key(object_id) for object_id in sorted(going)),
        *sorted(key for key in listing if key.startswith("tmp/.partial-")),
    ]


def _is_leftover(store: Store, key: str, entry: Entry) -> bool:
    """Evidence belongs to no object, and the catalog that names it may have no ledger yet."""
    return time.time() - entry.modified > STALE_SECONDS and not (store.read(key, 20) or b"").startswith(
        (b'{"coefficients":', b'{"blends":')
    )
