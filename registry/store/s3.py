"""A store in S3, read through a local cache. boto3's usual configuration applies."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from platformdirs import user_cache_path

from registry.errors import DamagedError, InputError, StoreError
from registry.store.folder import FolderStore
from registry.store.lease import lease
from registry.store.objects import Progress, Store, blob_key, copy_blobs, manifest_key
from registry.values.documents import Document, digest
from registry.values.manifest import Blob, Manifest


class UnreachableError(StoreError):
    """The endpoint does not answer."""


def cache_folder() -> Path:
    """Where downloads and scores are kept: `TVEC_CACHE`, or the user's cache."""
    return Path(os.environ.get("TVEC_CACHE") or user_cache_path("time-vectors"))


class Bucket(Store):
    """The keys under one `s3://bucket/prefix`, with nothing cached."""

    def __init__(self, url: str) -> None:
        match = re.fullmatch(r"s3://([\w.-]+)(?:/([^?#]*))?", url)
        if not match:
            # The text is not repeated, since a malformed URL may hold keys.
            raise InputError("An S3 location is written s3://bucket/prefix. Keys go in the AWS configuration.")
        self.name = match[1]
        self.prefix = "".join(f"{part}/" for part in (match[2] or "").split("/") if part)
        self.scratch = cache_folder() / "store" / "tmp"

    def __str__(self) -> str:
        return f"s3://{self.name}/{self.prefix}".rstrip("/")

    @cached_property
    def client(self) -> Any:
        """boto3's client."""
        import boto3
        from botocore.config import Config

        patient = "AWS_MAX_ATTEMPTS" in os.environ
        retries = None if patient else {"mode": "standard", "total_max_attempts": 3}
        return boto3.Session().client("s3", config=Config(connect_timeout=5, retries=retries, max_pool_connections=32))

    @property
    def address(self) -> str:
        """The URL with its endpoint: two services may each have a bucket of this name."""
        with self._explained():
            return f"{self.client.meta.endpoint_url} {self}"

    def check_exists(self) -> None:
        """Raise unless the bucket exists. Some services accept a write to a bucket that does not exist."""
        with self._explained():
            self.client.list_objects_v2(Bucket=self.name, Prefix=self.prefix, MaxKeys=1)

    def read_tagged(self, key: str, limit: int) -> tuple[bytes, str] | None:
        """The bytes, with the tag that `write_if` takes."""
        with self._explained():
            try:
                response = self.client.get_object(Bucket=self.name, Key=self.prefix + key)
            except self.client.exceptions.NoSuchKey:
                return None
            with response["Body"] as body:
                data = bytearray()
                while len(data) <= limit and (part := body.read(min(1 << 20, limit + 1 - len(data)))):
                    data += part
            return bytes(data), response["ETag"]

    def write_if(self, key: str, data: bytes, tag: str | None) -> str | None:
        """Write unless the key has changed since it had this tag. Returns the new tag if it wrote."""
        condition = {"IfMatch": tag} if tag else {"IfNoneMatch": "*"}
        with self._explained():
            try:
                response = self.client.put_object(Bucket=self.name, Key=self.prefix + key, Body=data, **condition)
            except self.client.exceptions.ClientError as error:
                if error.response["ResponseMetadata"]["HTTPStatusCode"] in (409, 412):
                    return None
                raise
        return str(response["ETag"])

    def read(self, key: str, limit: int) -> bytes | None:
        found = self.read_tagged(key, limit)
        return found[0] if found else None

    def write(self, key: str, data: bytes) -> None:
        with self._explained():
            self.client.put_object(Bucket=self.name, Key=self.prefix + key, Body=data)

    def size(self, key: str) -> int | None:
        with self._explained():
            try:
                return int(self.client.head_object(Bucket=self.name, Key=self.prefix + key)["ContentLength"])
            except self.client.exceptions.ClientError as error:
                if error.response["ResponseMetadata"]["HTTPStatusCode"] == 404:
                    return None
                raise

    def sizes(self) -> dict[str, int]:
        with self._explained():
            pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=self.name, Prefix=self.prefix)
            return {
                item["Key"].removeprefix(self.prefix): item["Size"]
                for page in pages
                for item in page.get("Contents", ())
            }

    def delete(self, key: str) -> None:
        with self._explained():
            self.client.delete_object(Bucket=self.name, Key=self.prefix + key)

    def take(self, key: str, finished: Path, progress: Progress | None = None) -> None:
        with self._explained():
            self.client.upload_file(str(finished), self.name, self.prefix + key, Callback=progress)

    def give(self, key: str, target: Path, progress: Progress | None = None) -> None:
        with self._explained():
            self.client.download_file(self.name, self.prefix + key, str(target), Callback=progress)

    def path(self, blob: Blob) -> Path:
        return CachedBucket(str(self)).path(blob)

    def lock(self) -> AbstractContextManager[Callable[[], None]]:
        self.check_exists()
        return lease(self)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        """boto3's own messages can quote the request, so only error codes are passed on."""
        from boto3.exceptions import Boto3Error
        from botocore import exceptions

        try:
            yield
        except (exceptions.ConnectionError, exceptions.HTTPClientError):
            raise UnreachableError(f"{self} cannot be reached. Check the network and AWS_ENDPOINT_URL.") from None
        except (exceptions.NoCredentialsError, exceptions.PartialCredentialsError):
            raise StoreError(
                f"There are no keys for {self}. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE."
            ) from None
        except (exceptions.ClientError, exceptions.BotoCoreError, Boto3Error) as error:
            response = getattr(error, "response", None) or getattr(error.__context__, "response", None) or {}
            code = response.get("Error", {}).get("Code", type(error).__name__)
            if code == "NoSuchBucket":
                raise StoreError(f"The bucket {self.name!r} does not exist. Create it, or check the name.") from None
            if response.get("ResponseMetadata", {}).get("HTTPStatusCode") in (401, 403):
                raise StoreError(f"{self} refused the keys ({code}). Check the AWS credentials.") from None
            raise StoreError(f"A request to {self} failed ({code}). Check the AWS configuration.") from None


class CachedBucket(Bucket):
    """A bucket that is read through a local cache.

    Objects never change, so each is downloaded once. It is verified before it is cached.
    """

    def __init__(self, url: str) -> None:
        super().__init__(url)
        self.origin = Bucket(url)
        self.cache = FolderStore(cache_folder() / "store")
        # Two buckets may hold one object in different codecs, so each has its own manifests.
        self.manifests = FolderStore(cache_folder() / "remotes" / digest(str(self)))

    def manifest(self, object_id: str) -> Manifest:
        with suppress(DamagedError):
            return self.manifests.manifest(object_id)
        manifest = self.origin.manifest(object_id)
        self.manifests.put_manifest(manifest)
        return manifest

    def put_manifest(self, manifest: Manifest) -> None:
        self.manifests.delete(manifest_key(manifest.id))
        super().put_manifest(manifest)

    def small_blob(self, sha256: str, limit: int = Document.limit) -> bytes:
        with suppress(DamagedError):
            return self.cache.small_blob(sha256, limit)
        data = self.origin.small_blob(sha256, limit)
        self.cache.put_small_blob(data)
        return data

    def problems(self, object_ids: Iterable[str]) -> dict[str, str]:
        return self.origin.problems(object_ids)

    def prefetch(self, object_ids: Iterable[str]) -> None:
        with ThreadPoolExecutor(8) as pool:
            manifests = list(pool.map(self.manifest, object_ids))
        try:
            self._fetch(blob for manifest in manifests for blob in manifest.blobs)
        except DamagedError:
            for manifest in manifests:  # The object may have been stored anew, in another codec.
                self.manifests.delete(manifest_key(manifest.id))
            raise

    def path(self, blob: Blob) -> Path:
        self._fetch([blob])
        return self.cache.path(blob)

    def damaged(self, sha256: str, problem: str) -> DamagedError:
        self.cache.delete(blob_key(sha256))
        return DamagedError(f"The cached blob {sha256} was damaged ({problem}) and is removed. Try again.")

    def _fetch(self, blobs: Iterable[Blob]) -> None:
        missing = (blob for blob in blobs if self.cache.size(blob_key(blob.sha256)) != blob.size)
        copy_blobs(self.origin, self.cache, missing, "Downloading")
