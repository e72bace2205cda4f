"""A store in S3 that is read through the local cache."""

import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from registry.errors import DamagedError, StoreError
from registry.store.cache import make_room
from registry.store.files import cache_folder
from registry.store.folder import FolderStore
from registry.store.objects import blob_key, copy_blobs, manifest_key
from registry.store.s3 import Bucket
from registry.values.documents import RECORD_LIMIT, digest
from registry.values.manifest import Blob, Manifest


class CachedBucket(Bucket):
    """A bucket that is read through a local cache.

    Objects never change, so each is downloaded once. It is verified before it is cached.
    """

    def __init__(self, url: str, patient: bool = True) -> None:
        super().__init__(url, patient)
        self.origin = Bucket(url, patient)
        self.cache = FolderStore(cache_folder() / "store")
        # Two buckets may hold one object in different codecs, so each has its own manifests.
        self.manifests = FolderStore(cache_folder() / "remotes" / digest(str(self)))

    def manifest(self, object_id: str) -> Manifest:
        with suppress(DamagedError):
            return self.manifests.manifest(object_id)
        manifest = self.origin.manifest(object_id)
        with suppress(OSError):  # The cache may be read-only.
            self.manifests.put_manifest(manifest)
        return manifest

    def put_manifest(self, manifest: Manifest) -> None:
        self.manifests.delete(manifest_key(manifest.id))
        super().put_manifest(manifest)

    def small_blob(self, sha256: str, limit: int = RECORD_LIMIT) -> bytes:
        with suppress(DamagedError):
            return self.cache.small_blob(sha256, limit)
        data = self.origin.small_blob(sha256, limit)
        with suppress(OSError):
            self.cache.put_small_blob(data)
        return data

    def problems(self, object_ids: Iterable[str]) -> dict[str, str]:
        return self.origin.problems(object_ids)

    def stamp(self, object_id: str) -> object:
        return self.manifests.stamp(object_id)

    def prefetch(self, object_ids: Iterable[str]) -> None:
        wanted = list(object_ids)

        def fetch() -> None:
            with ThreadPoolExecutor(8) as pool:
                self._fetch([blob for manifest in pool.map(self.manifest, wanted) for blob in manifest.blobs])

        try:
            fetch()
        except DamagedError:
            for object_id in wanted:  # The object may have been stored anew, in another codec.
                self.manifests.delete(manifest_key(object_id))
            fetch()

    def path(self, blob: Blob) -> Path:
        self._fetch([blob])
        return self.cache.path(blob)

    def damaged(self, sha256: str, problem: str) -> DamagedError:
        self.cache.delete(blob_key(sha256))
        return DamagedError(f"The cached blob {sha256} was damaged ({problem}) and is removed. Try again.")

    def _fetch(self, blobs: list[Blob]) -> None:
        paths = {self.cache.root / blob_key(blob.sha256) for blob in blobs}
        for path in paths:
            with suppress(OSError):
                os.utime(path)  # The cache drops what was used longest ago.
        if missing := {blob for blob in blobs if self.cache.size(blob_key(blob.sha256)) != blob.size}:
            try:
                make_room(sum(blob.size for blob in missing), paths)
                copy_blobs(self.origin, self.cache, missing, "Downloading")
            except OSError as error:
                raise StoreError(
                    f"The cache {cache_folder()} lacks a part of this model, and cannot take it ({error.strerror}). "
                    "Set TVEC_CACHE to a folder that can be written and has room."
                ) from None
