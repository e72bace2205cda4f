"""The catalog of a pushed registry: one index in S3, and the last copy of it for when S3 is out of reach."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass

from registry.catalog.earlier_catalogs import with_present_names, with_pushed_choices
from registry.catalog.records import Snapshot
from registry.errors import DamagedError, StoreError, warn
from registry.store.files import cache_folder, read_at_most, write_file
from registry.store.s3 import Bucket, UnreachableError
from registry.values.documents import digest
from registry.values.index import Index

INDEX_KEY = "index.json"
_REMEDY = "If that happens again, restore it, or delete it and push again from each registry."


@dataclass(frozen=True)
class Pushed:
    """A bucket's index, with the bytes and the tag that it had."""

    index: Index
    data: bytes
    tag: str

    def to_merge(self) -> Index:
        """The index with its choices, also if an earlier release pushed it."""
        return with_pushed_choices(self.index) if self.index.format == 1 else self.index


class PushedCatalog:
    """The read-only catalog of a pushed registry."""

    def __init__(self, bucket: Bucket) -> None:
        self.bucket = bucket
        self._last: Pushed | None = None

    def read(self, tasks: Collection[str] = ()) -> Snapshot:
        """The whole catalog as it is now. It is downloaded only if it has changed."""
        copy = cache_folder() / "indexes" / f"{digest(self.bucket.address)}.json"
        at_hand = copy.is_file()
        try:
            found = read_index(self.bucket.with_short_timeouts() if at_hand else self.bucket, self._last)
        except UnreachableError:
            if not at_hand:
                raise
            warn(f"{self.bucket} cannot be reached. This answer comes from the offline cache, and may be out of date.")
            return Snapshot(
                self._last.index
                if self._last
                else with_present_names(Index.unseal(read_at_most(copy, Index.limit), copy, ""))
            )
        if not found:
            raise not_pushed(self.bucket)
        if found is not self._last:
            self._last = found
            with suppress(OSError):  # The cache may be read-only.
                write_file(copy, found.data)
        return Snapshot(found.index)


def read_index(bucket: Bucket, known: Pushed | None = None) -> Pushed | None:
    """A bucket's index, if it has one. A reply may be corrupted on its way, so a damaged one is fetched again."""

    def read() -> Pushed | None:
        had = (known.data, known.tag) if known else None
        if not (found := bucket.read_tagged(INDEX_KEY, Index.limit, had)):
            return None
        if found == had:
            return known
        index = Index.unseal(found[0], f"The index {bucket}/{INDEX_KEY}", _REMEDY)
        return Pushed(with_present_names(index).but(format=1) if index.format == 1 else index, *found)

    with suppress(DamagedError):
        return read()
    return read()


def replace_index(bucket: Bucket, old: Pushed | None, index: Index) -> bool:
    """Write a bucket's index, unless someone else has since it was `old`."""
    if len(data := index.sealed()) > Index.limit:
        raise StoreError(f"The index of {bucket} would pass its limit of 64 MiB. Push to another prefix.")
    return bool(old and data == old.data) or bool(bucket.write_if(INDEX_KEY, data, old.tag if old else None))


def not_pushed(bucket: Bucket) -> StoreError:
    """The error for a prefix that holds no registry."""
    return StoreError(f"{bucket} holds no registry. Check the prefix, or run `tvec push {bucket}`.")
