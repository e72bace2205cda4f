"""Push and pull. Objects travel first and the index last, so an index never names what is not there."""

import random
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from registry.catalog.location import Location
from registry.catalog.pushed import INDEX_KEY, not_pushed, parse_index
from registry.errors import ConflictError, DamagedError, StoreError, warn
from registry.migration import private_blobs, public_lineage
from registry.operations.reconcile import Side, reconcile
from registry.operations.verify import damaged_records
from registry.store import lease
from registry.store.objects import Store, blob_key, copy_blobs, manifest_key
from registry.store.s3 import Bucket
from registry.values.documents import digest
from registry.values.index import EvidenceRef, Index
from registry.values.manifest import Blob
from registry.values.relabelling import Relabelling, label_changes, parse_record

_ATTEMPTS = 50


class Transfer(NamedTuple):
    """What a push or a pull moved."""

    objects: int
    bytes: int
    versions: int
    """How many were added or changed."""


def push(location: Location, remote: Bucket, winner: Side | None, repair: bool) -> Transfer:
    """Merge a registry into a bucket. `winner` settles conflicts."""
    location.read()
    remote.check_exists()
    with location.editing() as (ours, _):
        _settle(location)
        store = location.origin
        seen = _seen(location, remote)
        lock = lease.state(remote)
        objects = size = 0
        for attempt in range(_ATTEMPTS):
            found = remote.read_tagged(INDEX_KEY, Index.limit)
            theirs = parse_index(found[0], remote) if found else Index()
            merged = reconcile(theirs, ours, seen, winner)
            undoings = _settle_labels((remote, theirs), (store, ours), winner, store)
            public = tuple(v.but(lineage=public_lineage(v, [store, remote])) for v in merged.versions)
            merged = Index(versions=public, evidence=(*merged.evidence, *undoings))
            wanted = Index(versions=tuple(filter(ours.find, public)), evidence=(*ours.evidence, *undoings))
            more_objects, more_bytes = _upload(store, remote, wanted, repair)
            objects += more_objects
            size += more_bytes
            if len(data := merged.sealed()) > Index.limit:
                raise StoreError(f"The index of {remote} would pass its limit of 64 MiB. Push to another prefix.")
            if (found and data == found[0]) or remote.write_if(INDEX_KEY, data, found[1] if found else None):
                if str(store) != str(remote) and lease.was_held_since(remote, lock):
                    with remote.lock():  # A `gc` that read the old index may have taken what the new one needs.
                        _upload(store, remote, wanted, repair=False)
                # What the remote changed has not reached this registry, so only our side counts as seen.
                _remember(location, remote, seen.with_versions(ours.versions))
                return Transfer(objects, size, len(merged.changes_since(theirs).versions))
            time.sleep(random.uniform(0, 0.05 * attempt))
    raise StoreError(f"The index of {remote} changed under {_ATTEMPTS} attempts to push. Try again.")


def pull(location: Location, remote: Bucket, winner: Side | None, select: Callable[[Index], Index]) -> Transfer:
    """Merge the part of a bucket that `select` picks into a registry. `winner` settles conflicts."""
    location.check_writable()
    if (data := remote.read(INDEX_KEY, Index.limit)) is None:
        raise not_pushed(remote)
    theirs = select(parse_index(data, remote))
    with location.editing() as (ours, commit):
        _settle(location)
        store = location.origin
        seen = _seen(location, remote)
        merged = reconcile(ours, theirs, seen, winner)
        merged = merged.with_evidence(_settle_labels((store, ours), (remote, theirs), winner, store))
        offered = Index(versions=tuple(v for v in merged.versions if theirs.find(v)))
        missing = list(store.problems(offered.objects))
        size = copy_objects(remote, store, missing, lambda blob: not store.blob_problem(blob))
        _copy_records(remote, store, damaged_records(store, theirs), theirs)
        commit(merged)
        _remember(location, remote, seen.with_versions(theirs.versions))
    return Transfer(len(missing), size, len(merged.changes_since(ours).versions))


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


def _copy_records(source: Store, target: Store, blobs: Iterable[str], index: Index) -> None:
    """A version resolves without the record of its rows, so the loss of one stops no exchange."""
    for blob in blobs:
        try:
            target.put_small_blob(source.small_blob(blob))
        except DamagedError as error:
            if blob not in private_blobs(index.versions):
                raise
            warn(str(error))


def _absent(store: Store, remote: Store, object_ids: Iterable[str], sizes: dict[str, int]) -> list[str]:
    """Judged by a listing. The remote may hold an object in another codec, so its own manifest has the last word."""

    def listed(side: Store, object_id: str) -> bool:
        with suppress(DamagedError):
            return all(_is_listed(sizes, blob) for blob in side.manifest(object_id).blobs)
        return False

    return [i for i in object_ids if manifest_key(i) not in sizes or not (listed(store, i) or listed(remote, i))]


def _is_listed(sizes: dict[str, int], blob: Blob) -> bool:
    return sizes.get(blob_key(blob.sha256)) == blob.size


def _settle(location: Location) -> None:
    """Confirm edits by hand, and refuse to exchange a catalog that has a fatal trouble."""
    location.mlflow.confirm()
    snapshot = location.catalog.read(fresh=True)
    if faults := [
        t.message for t in snapshot.troubles if t.fatal and (not t.version or t.series in snapshot.index.series)
    ]:
        raise StoreError(faults[0])


def _upload(store: Store, remote: Bucket, wanted: Index, repair: bool) -> tuple[int, int]:
    """Copy the objects and evidence that a bucket lacks. Returns the number of objects, and their bytes."""
    sizes = {key: entry.size for key, entry in remote.listing().items()}
    missing = list(remote.problems(wanted.objects)) if repair else _absent(store, remote, wanted.objects, sizes)
    size = copy_objects(store, remote, missing, partial(_is_listed, {} if repair else sizes))
    records = (reference.id for reference in wanted.evidence)
    _copy_records(store, remote, (blob for blob in records if repair or blob_key(blob) not in sizes), wanted)
    return len(missing), size


def _seen_key(location: Location, remote: Bucket) -> str:
    workspace = location.mlflow.workspace
    return f"remotes/{digest([remote.address, workspace] if workspace else remote.address)}.json"


def _seen(location: Location, remote: Bucket) -> Index:
    if (data := location.origin.read(_seen_key(location, remote), Index.limit)) is None:
        return Index()
    try:
        return Index.unseal(data, f"The record of the last exchange with {remote}", "It is made anew.")
    except DamagedError as error:
        warn(str(error))
        return Index()


def _remember(location: Location, remote: Bucket, seen: Index) -> None:
    """Record what was exchanged with a remote. Only each version's status matters, so no lineage is kept."""
    standings = Index(versions=tuple(version.but(lineage={}) for version in seen.versions))
    location.origin.write(_seen_key(location, remote), standings.sealed())
