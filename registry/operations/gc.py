"""Collect what is proven to be retired, and stale leftovers. That a catalog does not list something proves nothing."""

import re
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from registry.catalog.ledger import all_ledgers
from registry.catalog.location import Location
from registry.catalog.mlflow_tags import STORED
from registry.catalog.pushed import INDEX_KEY
from registry.errors import DamagedError
from registry.store.objects import Entry, Store, blob_key, manifest_ids, manifest_key
from registry.values.documents import digest
from registry.values.index import Index

STALE_SECONDS = 24 * 3600
"""A blob that no object has claimed for this long was left by an interrupted command."""


class Collected(NamedTuple):
    """The files that `gc` deleted, and their size."""

    files: list[str]
    bytes: int


def collect(location: Location, dry_run: bool) -> Collected:
    """Delete the objects of this catalog's retired versions, unless anything else in the store needs them."""
    location.read()
    store = location.origin
    # `add` and `pull` hold this lock from their first stored byte until they have registered it.
    with store.lock() as still_held:
        snapshot, listing = location.catalog.read(fresh=True), store.listing()
        indexes = [snapshot.index, *(ledger.index for ledger in all_ledgers(store).values())]
        if (pushed := store.read(INDEX_KEY, Index.limit)) is not None:
            indexes.append(Index.unseal(pushed, f"The index in {store}", "Nothing is collected until it is restored."))
        kept = {object_id for index in indexes for object_id in index.objects}
        kept |= {
            trouble.version.vector for trouble in snapshot.troubles if trouble.version and not trouble.version.retired
        }
        garbage = _garbage(store, listing, snapshot.index, kept, indexes)
        for key in () if dry_run else garbage:
            still_held()
            store.delete(key)
    return Collected(garbage, sum(listing[key].size for key in garbage))


def _garbage(
    store: Store, listing: Mapping[str, Entry], own: Index, kept: set[str], indexes: Sequence[Index]
) -> list[str]:
    """Blobs come before manifests, so that after a kill the next run still knows whose they were."""
    stored, retired = set(manifest_ids(listing)), [version for version in own.versions if version.retired]
    vectors, bases = {v.vector for v in retired} - kept, {v.base for v in retired} - kept
    try:
        staying = [store.manifest(object_id) for object_id in (stored | kept) - vectors - bases]
        staying += [store.manifest(base) for base in bases & {manifest.base for manifest in staying}]
    except DamagedError as error:
        raise DamagedError(f"Nothing is collected while a kept object cannot be read. {error}") from None
    going, freed = (vectors | bases) & stored - {manifest.id for manifest in staying}, set()
    for object_id in going:
        with suppress(DamagedError):
            freed |= {blob_key(blob.sha256) for blob in store.manifest(object_id).blobs}
    needed = {blob_key(blob.sha256) for manifest in staying for blob in manifest.blobs}
    needed |= {blob_key(reference.id) for index in indexes for reference in index.evidence}
    needed |= {blob_key(blob) for index in indexes for blob in index.row_records}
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
