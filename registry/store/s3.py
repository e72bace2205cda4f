"""A store in S3. boto3's usual configuration applies."""

import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from registry.errors import DamagedError, InputError, StoreError
from registry.store.files import cache_folder
from registry.store.lease import lease
from registry.store.objects import Entry, Progress, Store
from registry.values.manifest import Blob


class UnreachableError(StoreError):
    """The endpoint does not answer."""


class _GoneError(StoreError):
    """A key, or an upload in parts, was there and no longer is."""


_EXPIRED = ("ExpiredToken", "InvalidToken", "TokenRefreshRequired", "400")
"""The answer to a HEAD has no body, so its only code is its status."""
_HURRIED_SECONDS = 3
_RESPITE_SECONDS = 30
_ATTEMPTS_WHEN_THROTTLED = 5
_honours_conditions: set[str] = set()
_silent_until: dict[str, float] = {}


class Bucket(Store):
    """The keys under one `s3://bucket/prefix`, with nothing cached."""

    repair = "If that happens again, run `tvec push --repair` from a registry that has it whole."

    def __init__(self, url: str, patient: bool = True) -> None:
        match = re.fullmatch(r"s3://([\w.-]+)(?:/([^?#]*))?", url)
        if not match:
            # The text is not repeated, since a malformed URL may hold keys.
            raise InputError("An S3 location is written s3://bucket/prefix. Keys go in the AWS configuration.")
        self.name = match[1]
        self.prefix = "".join(f"{part}/" for part in (match[2] or "").split("/") if part)
        self.scratch = cache_folder() / "store" / "tmp"
        self._patient = patient
        self._quotes_tags = True
        self._clients: dict[int, Any] = {}

    def __str__(self) -> str:
        return f"s3://{self.name}/{self.prefix}".rstrip("/")

    @property
    def client(self) -> Any:
        """boto3's client. Each process has its own, or a fork would share its parent's connections."""
        if os.getpid() not in self._clients:
            self._clients[os.getpid()] = self._new_client()
        return self._clients[os.getpid()]

    def _new_client(self) -> Any:
        import boto3
        from botocore.config import Config

        retries = None if "AWS_MAX_ATTEMPTS" in os.environ else {"mode": "standard", "total_max_attempts": 3}
        config = Config(connect_timeout=5, read_timeout=30, retries=retries, max_pool_connections=32)
        if not self._patient:
            once = {"mode": "standard", "total_max_attempts": 1}
            config = Config(connect_timeout=_HURRIED_SECONDS, read_timeout=_HURRIED_SECONDS, retries=once)
        return boto3.Session().client("s3", config=config)

    def with_short_timeouts(self) -> "Bucket":
        return self._with_short_timeouts

    @cached_property
    def _with_short_timeouts(self) -> "Bucket":
        return type(self)(str(self), patient=False)

    @property
    def address(self) -> str:
        """The URL with its endpoint: two services may each have a bucket of this name."""
        with self._explained():
            return f"{self.client.meta.endpoint_url} {self}"

    def check_exists(self) -> None:
        """Raise unless the bucket exists. Some services accept a write to a bucket that does not exist."""
        with self._explained():
            self.client.list_objects_v2(Bucket=self.name, Prefix=self.prefix, MaxKeys=1)

    def read_tagged(self, key: str, limit: int, known: tuple[bytes, str] | None = None) -> tuple[bytes, str] | None:
        """The bytes, with the tag that `write_if` takes. A `known` result is not downloaded again."""
        condition = {"IfNoneMatch": known[1]} if known else {}
        with self._explained():
            try:
                response = self.client.get_object(Bucket=self.name, Key=self.prefix + key, **condition)
            except self.client.exceptions.NoSuchKey:
                return None
            except self.client.exceptions.ClientError as error:
                if error.response["ResponseMetadata"]["HTTPStatusCode"] == 304:
                    return known
                raise
            # Entering the body itself would give the bare stream, which does not notice a dropped connection.
            with closing(response["Body"]) as body:
                data = bytearray()
                while len(data) <= limit and (part := body.read(min(1 << 20, limit + 1 - len(data)))):
                    data += part
            return bytes(data), response["ETag"]

    def write_if(self, key: str, data: bytes, tag: str | None) -> str | None:
        """Write unless the key has changed since it had this tag. Returns the new tag if it wrote."""
        if self.address not in _honours_conditions:
            self._check_conditions()
        return self._write_if(key, data, tag)

    def _check_conditions(self) -> None:
        """Refuse a service that ignores conditions. A write that must fail shows that, once for each process."""
        where = {"Bucket": self.name, "Key": self.prefix + "probe"}
        with self._explained():
            self.client.put_object(**where, Body=b"")
            try:
                self.client.put_object(**where, Body=b"", IfMatch=f'"{"0" * 32}"')
            except self.client.exceptions.ClientError:
                _honours_conditions.add(self.address)
            with suppress(self.client.exceptions.ClientError):
                self.client.delete_object(**where)
        if self.address not in _honours_conditions:
            raise StoreError(
                f"{self} ignores conditional writes, so two writers at once would lose versions. Use another service."
            )

    def _write_if(self, key: str, data: bytes, tag: str | None) -> str | None:
        for attempt in range(_ATTEMPTS_WHEN_THROTTLED):
            condition = {"IfMatch": tag if self._quotes_tags else tag.strip('"')} if tag else {"IfNoneMatch": "*"}
            with self._explained():
                try:
                    return str(
                        self.client.put_object(Bucket=self.name, Key=self.prefix + key, Body=data, **condition)["ETag"]
                    )
                except self.client.exceptions.ClientError as error:
                    if (status := error.response["ResponseMetadata"]["HTTPStatusCode"]) not in (409, 412, 429):
                        raise
            found, now = self.read_tagged(key, len(data)) or (None, None)
            if found == data:  # The write was applied, its answer was lost, and boto3 sent it again.
                return now
            if now != tag:
                return None
            if status == 412:  # Some services compare tags without their quotes.
                self._quotes_tags = not self._quotes_tags
            else:
                time.sleep(1 + attempt / 10)
        raise StoreError(
            f"{self} keeps refusing a conditional write that should hold ({status}), and writers need those."
        )

    def read(self, key: str, limit: int) -> bytes | None:
        found = self.read_tagged(key, limit)
        return found[0] if found else None

    def write(self, key: str, data: bytes) -> None:
        with self._explained():
            self.client.put_object(Bucket=self.name, Key=self.prefix + key, Body=data)

    def create(self, key: str, data: bytes) -> bool:
        return bool(self.write_if(key, data, None))

    def size(self, key: str) -> int | None:
        with self._explained():
            try:
                return int(self.client.head_object(Bucket=self.name, Key=self.prefix + key)["ContentLength"])
            except self.client.exceptions.ClientError as error:
                if error.response["ResponseMetadata"]["HTTPStatusCode"] == 404:
                    return None
                raise

    def listing(self, folder: str = "") -> dict[str, Entry]:
        with self._explained():
            pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=self.name, Prefix=self.prefix + folder)
            return {
                item["Key"].removeprefix(self.prefix): Entry(item["Size"], item["LastModified"].timestamp())
                for page in pages
                for item in page.get("Contents", ())
            }

    def delete(self, key: str) -> None:
        with self._explained():
            self.client.delete_object(Bucket=self.name, Key=self.prefix + key)

    def take(self, key: str, finished: Path, progress: Progress | None = None) -> None:
        upload = partial(self.client.upload_file, str(finished), self.name, self.prefix + key, Callback=progress)
        # `gc` cannot tell a running upload from a killed one, and ends both.
        with suppress(_GoneError), self._explained():
            upload()
            return
        with self._explained():
            upload()

    def give(self, key: str, target: Path, progress: Progress | None = None) -> None:
        try:
            with self._explained():
                self.client.download_file(self.name, self.prefix + key, str(target), Callback=progress)
        except _GoneError:
            raise DamagedError(f"{self}/{key} was collected while it was downloaded. Try again.") from None

    def purge(self) -> None:
        try:
            with self._explained():
                for page in self.client.get_paginator("list_object_versions").paginate(
                    Bucket=self.name, Prefix=self.prefix
                ):
                    for old in (version for version in page.get("Versions", ()) if not version["IsLatest"]):
                        self.client.delete_object(Bucket=self.name, Key=old["Key"], VersionId=old["VersionId"])
        except StoreError as error:
            with suppress(StoreError), self._explained():
                if "Status" not in self.client.get_bucket_versioning(Bucket=self.name):
                    return
            raise StoreError(
                f"{self} may keep old versions of its objects, with the erased rows, and they cannot be deleted. Allow "
                f"s3:ListBucketVersions and s3:DeleteObjectVersion, and repeat the command. {error}"
            ) from None

    def end_uploads(self) -> None:
        with suppress(StoreError), self._explained():  # Keys that may delete may lack the right to list uploads.
            pages = self.client.get_paginator("list_multipart_uploads")
            for page in pages.paginate(Bucket=self.name, Prefix=f"{self.prefix}blobs/"):
                for upload in page.get("Uploads", ()):
                    self.client.abort_multipart_upload(Bucket=self.name, Key=upload["Key"], UploadId=upload["UploadId"])

    def path(self, blob: Blob) -> Path:
        raise StoreError(f"{self} has no local files. Read it through the cache.")

    def lock(self, wait: bool = True) -> AbstractContextManager[Callable[[], None]]:
        self.check_exists()
        return lease(self, wait)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        """boto3's own messages can quote the request, so only error codes are passed on."""
        from boto3.exceptions import Boto3Error
        from botocore import exceptions

        unreachable = UnreachableError(f"{self} cannot be reached. Check the network and AWS_ENDPOINT_URL.")
        service = f"{os.environ.get('AWS_ENDPOINT_URL')} {self.name}"
        if not self._patient and time.monotonic() < _silent_until.get(service, 0):
            raise unreachable
        try:
            yield
        except (exceptions.ConnectionError, exceptions.HTTPClientError, exceptions.IncompleteReadError) as error:
            if not self._patient and isinstance(error, exceptions.ReadTimeoutError | exceptions.ConnectTimeoutError):
                _silent_until[service] = time.monotonic() + _RESPITE_SECONDS  # Or every request of a server would wait.
            raise unreachable from None
        except (exceptions.NoCredentialsError, exceptions.PartialCredentialsError):
            raise StoreError(
                f"There are no keys for {self}. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE."
            ) from None
        except (exceptions.ClientError, exceptions.BotoCoreError, Boto3Error) as error:
            response = getattr(error, "response", None) or getattr(error.__context__, "response", None) or {}
            code = response.get("Error", {}).get("Code", type(error).__name__)
            if code == "NoSuchBucket":
                raise StoreError(f"The bucket {self.name!r} does not exist. Create it, or check the name.") from None
            status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
            if status == 404:
                raise _GoneError(f"A request to {self} failed ({code}): something was deleted. Try again.") from None
            if code in _EXPIRED:
                raise StoreError(
                    f"{self} refused the request ({code}), as it does once a session token has expired. Renew the AWS "
                    "credentials, and repeat the command."
                ) from None
            if status in (401, 403):
                raise StoreError(
                    f"{self} refused the keys ({code}). Check the AWS credentials. If they are right, the service may "
                    "need AWS_REQUEST_CHECKSUM_CALCULATION=when_required."
                ) from None
            if status in (500, 502, 503, 504):
                raise UnreachableError(f"{self} is not working now ({code}). Try again later.") from None
            raise StoreError(f"A request to {self} failed ({code}). Check the AWS configuration.") from None
