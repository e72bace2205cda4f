"""The catalog of a pushed registry: one index in S3, and the last copy of it for when S3 is out of reach."""

from collections.abc import Collection
from contextlib import suppress
from typing import NoReturn

from registry.catalog.records import Catalog, Snapshot
from registry.errors import InputError, StoreError, warn
from registry.files import cache_folder, read_at_most, write_file
from registry.store.s3 import Bucket, UnreachableError
from registry.values.documents import digest
from registry.values.index import Index

INDEX_KEY = "index.json"


class PushedCatalog(Catalog):
    """The read-only catalog of a pushed registry."""

    def __init__(self, bucket: Bucket) -> None:
        self.bucket = bucket
        self._last: tuple[bytes, Snapshot] | None = None

    def read(self, tasks: Collection[str] = (), fresh: bool = False) -> Snapshot:
        copy = cache_folder() / "indexes" / f"{digest(self.bucket.address)}.json"
        at_hand = not fresh and copy.is_file()
        try:
            data = (self.bucket.with_short_timeouts() if at_hand else self.bucket).read(INDEX_KEY, Index.limit)
        except UnreachableError:
            if not at_hand:
                raise
            warn(f"{self.bucket} cannot be reached. This answer comes from the offline cache, and may be out of date.")
            data = read_at_most(copy, Index.limit)
        if data is None:
            raise not_pushed(self.bucket)
        if not self._last or self._last[0] != data:
            self._last = (data, Snapshot(parse_index(data, self.bucket)))
            with suppress(OSError):  # The cache may be read-only.
                write_file(copy, data)
        return self._last[1]

    def write(self, changes: Index) -> NoReturn:
        raise read_only(self.bucket)


def parse_index(data: bytes, bucket: Bucket) -> Index:
    """The index in a bucket's `index.json`."""
    remedy = "Restore it, or delete it and push again from each registry."
    return Index.unseal(data, f"The index {bucket}/{INDEX_KEY}", remedy)


def not_pushed(bucket: Bucket) -> StoreError:
    """The error for a prefix that holds no registry."""
    return StoreError(f"{bucket} holds no registry. Check the prefix, or run `tvec push {bucket}`.")


def read_only(bucket: object) -> InputError:
    """The error for a write to a pushed registry."""
    return InputError(f"{bucket} is a pushed registry, which is read-only. Change a local one and `tvec push` it.")
