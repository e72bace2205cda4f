"""Push and pull. Objects travel first and the index last, so an index never names what is not there."""

import random
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from registry.catalog.choices import Side, merged, settled_by_push
from registry.catalog.earlier_lineages import public_lineage
from registry.catalog.holdings import after_pull, after_push
from registry.catalog.location import Location
from registry.catalog.pushed import Pushed, not_pushed, read_index, replace_index
from registry.errors import ConflictError, DamagedError, StoreError
from registry.operations.tracker import Tracker
from registry.operations.verify import damaged_records
from registry.store import lease
from registry.store.objects import Store, blob_key, copy_blobs, manifest_key
from registry.store.s3 import Bucket
from registry.values.index import EvidenceRef, Index
from registry.values.manifest import Blob
from registry.values.relabelling import Relabelling, label_changes, parse_record
from registry.values.version import Version

_ATTEMPTS = 50
Select = Callable[[Index], list[Version]]


class Transfer(NamedTuple):
    """What a push or a pull moved."""

    objects: int
    bytes: int
    versions: int
    """How many were added or changed."""


def push(location: Location, remote: Bucket, winner: Side | None, repair: bool) -> Transfer:
    """Merge a registry into a bucket. `winner` settles conflicts.

    A `gc` of the bucket takes its lock, and then rewrites its index. So a push that has read the index, waited for the
    lock to be free and then replaced that very index has found nothing there that is since gone.
    """
    location.read()
    remote.check_exists()
    store = location.origin
    with location.editing() as (ours, commit):
        ours = commit(ours)
        objects = size = 0
        for attempt in range(_ATTEMPTS):
            found = read_index(remote)
            if str(store) != str(remote) and lease.is_held(remote):
                with remote.lock():
                    continue
            theirs = found.to_merge() if found else Index()
            both = merged(theirs, ours, winner)
            undoings = _settle_labels((remote, theirs), (store, ours), winner, store)
            sizes = {key: entry.size for key, entry in remote.listing().items()}
            lacking_among = remote.problems if repair else partial(_absent, location.store, remote, sizes=sizes)
            index, missing = after_push(both.with_evidence(undoings), ours, lacking_among)
            if winner == "incoming":
                ours = commit(settled_by_push(ours, theirs, both))
            size += copy_objects(store, remote, missing, partial(_is_listed, {} if repair else sizes))
            objects += len(missing)
            records = (reference.id for reference in (*ours.evidence, *undoings))
            _copy_records(store, remote, (blob for blob in records if repair or blob_key(blob) not in sizes))
            index = _public(index, [store, remote]).but(collection=found and found.index.collection)
            if replace_index(remote, found, index):
                return Transfer(objects, size, len(index.changed_since(theirs)))
            time.sleep(random.uniform(0, 0.05 * attempt))
    raise StoreError(f"The index of {remote} changed under {_ATTEMPTS} attempts to push. Try again.")


def pull(location: Location, remote: Bucket, winner: Side | None, select: Select | None) -> Transfer:
    """Merge a bucket into a registry: all, or the series of the versions whose weights `select` picks."""
    location.check_writable()
    if not (found := read_index(remote)):
        raise not_pushed(remote)
    try:
        return _pull(location, remote, found, winner, select)
    except DamagedError:
        # A teammate may have retired and collected a version meanwhile.
        if (again := read_index(remote, found)) is found or not again:
            raise
    return _pull(location, remote, again, winner, select)


def _pull(location: Location, remote: Bucket, found: Pushed, winner: Side | None, select: Select | None) -> Transfer:
    theirs = _public(found.to_merge(), [remote])
    wanted = select(theirs) if select else None
    theirs = theirs if wanted is None else theirs.only({version.series for version in wanted})
    with location.editing() as (ours, commit):
        store = location.origin
        index, fetched = after_pull(merged(ours, theirs, winner), ours, theirs, wanted)
        index = index.with_evidence(_settle_labels((store, ours), (remote, theirs), winner, store))
        missing = list(store.problems(dict.fromkeys([*(v.base for v in fetched), *(v.vector for v in fetched)])))
        size = copy_objects(remote, store, missing, lambda blob: not store.blob_problem(blob))
        _copy_records(remote, store, damaged_records(store, theirs))
        trained = [version for version in index.versions if version.origin.parameters and not ours.find(version)]
        if trained:
            location.mlflow.warm_up()
            tracker = Tracker(location.mlflow)
            index = index.with_versions(version.but(run=tracker.run_of_pulled(version)) for version in trained)
        after = commit(index)
        for version in trained:
            tracker.link(after.find(version) or version)
    return Transfer(len(missing), size, len(index.changed_since(ours)))


def copy_objects(source: Store, target: Store, object_ids: Iterable[str], has: Callable[[Blob], bool]) -> int:
    """Copy some objects, but for the blobs that the target `has`. Returns the number of bytes."""
    with ThreadPoolExecutor(8) as pool:
        manifests = list(pool.map(source.manifest, object_ids))
        blobs = {blob for manifest in manifests for blob in manifest.blobs}
        label = "Uploading" if isinstance(target, Bucket) else "Downloading"
        size = copy_blobs(source, target, [blob for blob in blobs if not has(blob)], label)
        list(pool.map(target.put_manifest, manifests))
    return size


def _settle_labels(
    target: tuple[Store, Index], incoming: tuple[Store, Index], winner: Side | None, local: Store
) -> list[EvidenceRef]:
    """Where both sides have changed a series' labels, the records that undo the loser's changes."""

    def only_in(store: Store, index: Index, other: Index) -> list[Relabelling]:
        ids = {reference.id for reference in set(index.evidence) - set(other.evidence)}
        records = (parse_record(store.small_blob(record_id), record_id) for record_id in ids)
        return [change for change, undone in label_changes(records) if not undone]

    sides = {"target": only_in(*target, incoming[1]), "incoming": only_in(*incoming, target[1])}
    contested = {change.series for change in sides["target"]} & {change.series for change in sides["incoming"]}
    if contested and not winner:
        raise ConflictError(
            f"Conflict: both registries changed the labels of {contested.pop().task}. Nothing was changed. "
            "Repeat with --ours to keep the local changes, or --theirs for the remote ones."
        )
    lost = [change for change in sides["incoming" if winner == "target" else "target"] if change.series in contested]
    return [EvidenceRef(series=c.series, id=local.put_small_blob(c.undoing().to_bytes())) for c in lost]


def _public(index: Index, stores: list[Store]) -> Index:
    """An index that names none of the hashes of rows which release 0.3 stored. Those do not travel."""
    return index.but(versions=[version.but(lineage=public_lineage(version, stores)) for version in index.versions])


def _copy_records(source: Store, target: Store, blobs: Iterable[str]) -> None:
    for blob in blobs:
        target.put_small_blob(source.small_blob(blob))


def _absent(store: Store, remote: Store, object_ids: Iterable[str], sizes: dict[str, int]) -> list[str]:
    """Judged by a listing. The remote may hold an object in another codec, so its own manifest has the last word."""

    def listed(side: Store, object_id: str) -> bool:
        with suppress(DamagedError):
            return all(_is_listed(sizes, blob) for blob in side.manifest(object_id).blobs)
        return False

    return [i for i in object_ids if manifest_key(i) not in sizes or not (listed(store, i) or listed(remote, i))]


def _is_listed(sizes: dict[str, int], blob: Blob) -> bool:
    return sizes.get(blob_key(blob.sha256)) == blob.size
