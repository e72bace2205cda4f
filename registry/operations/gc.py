"""Free the space of what is proven to be unwanted. That a catalog does not list something proves nothing."""

import re
import time
import uuid
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from typing import NamedTuple

from registry.catalog.earlier_catalogs import earlier_ledgers
from registry.catalog.earlier_lineages import private_blobs
from registry.catalog.holdings import after_gc, unwanted_vectors
from registry.catalog.ledger import all_pages
from registry.catalog.location import Location
from registry.catalog.mlflow_tags import STORED
from registry.catalog.pushed import PushedCatalog, read_index, replace_index
from registry.data.history import Records
from registry.errors import DamagedError
from registry.store.cache import drop_copies
from registry.store.objects import Entry, Store, blob_key, manifest_ids, manifest_key
from registry.store.s3 import Bucket
from registry.values.documents import digest
from registry.values.index import Index

STALE_SECONDS = 24 * 3600
"""A blob that no object has claimed for this long was left by an interrupted command."""


class Collected(NamedTuple):
    """The files that `gc` deleted, and their size."""

    files: list[str]
    bytes: int


def collect(location: Location, dry_run: bool) -> Collected:
    """Delete the weights of retired and superseded versions, unless anything else needs them.

    This is no choice: other registries keep their copies. A bucket is a backup, so it keeps superseded versions.
    """
    location.read()
    writable = not isinstance(location.catalog, PushedCatalog)
    store = location.origin
    if writable and not dry_run:
        with location.editing() as (index, commit):
            records = Records(location.address, lambda: location.store)
            records.prune(commit(records.take_fingerprints(after_gc(index, superseded_too=True))))
    # `add` and `pull` hold this lock from their first stored byte until they have registered it.
    with nullcontext(lambda: None) if dry_run else store.lock() as still_held:
        pushed = _pushed_index(store, dry_run) if isinstance(store, Bucket) else Index()
        own = location.read().index if writable else pushed
        others = [page.index for page in all_pages(store)] + [old.index for old in earlier_ledgers(store).values()]
        if dry_run and writable:
            own = after_gc(own, superseded_too=True)
            others = [index.with_versions(filter(index.find, own.versions)) for index in others]
        listing = store.listing()
        garbage = _garbage(store, listing, own, [own, pushed, *others])
        if not dry_run:
            for key in garbage:
                still_held()
                store.delete(key)
            store.end_uploads()
            drop_copies(garbage)
    return Collected(garbage, sum(listing[key].size for key in garbage))


def _pushed_index(bucket: Bucket, dry_run: bool) -> Index:
    """What was pushed to a store. Writing it anew fails any push under way, which then looks again at what is there."""
    while found := read_index(bucket):
        index = after_gc(found.to_merge(), superseded_too=False).but(collection=uuid.uuid4().hex)
        if dry_run or replace_index(bucket, found, index):
            return index
    return Index()


def _garbage(store: Store, listing: Mapping[str, Entry], own: Index, indexes: Sequence[Index]) -> list[str]:
    """Blobs come before manifests, so that after a kill the next run still knows whose they were."""
    kept = {object_id for index in indexes for object_id in index.objects}
    stored = set(manifest_ids(listing))
    vectors = unwanted_vectors(own, indexes)
    bases = {version.base for version in own.versions} - kept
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
