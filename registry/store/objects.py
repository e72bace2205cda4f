"""What every store does, in terms of a few operations on keys."""

import hashlib
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_EXCEPTION, CancelledError, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager
from functools import cache
from pathlib import Path
from queue import SimpleQueue
from threading import Event
from typing import NamedTuple, TypeAlias

from tqdm import tqdm

from registry.errors import DamagedError
from registry.store.files import file_digest, scratch_file
from registry.values.documents import RECORD_LIMIT
from registry.values.manifest import Blob, Manifest

Progress: TypeAlias = Callable[[int], object]


def blob_key(sha256: str) -> str:
    """Where a blob lies in a store."""
    return f"blobs/{sha256}"


def manifest_key(object_id: str) -> str:
    """Where an object's manifest lies in a store."""
    return f"manifests/{object_id}.json"


def manifest_ids(keys: Iterable[str]) -> list[str]:
    """The objects whose manifests are among some keys."""
    return [match[1] for key in keys if (match := re.fullmatch(r"manifests/([0-9a-f]{64})\.json", key))]


class Entry(NamedTuple):
    """What a listing says of a key."""

    size: int
    modified: float
    """When the entry last changed, as Unix time."""


class Store(ABC):
    """Immutable bases, vectors and evidence.

    Blobs are named by their SHA-256. A manifest is written after its blobs, and makes them an object.
    """

    scratch: Path
    """A local folder for files on their way in."""
    repair = "Run `tvec verify`, then `tvec pull` or add the checkpoint again."
    """The remedy for damage."""

    @abstractmethod
    def read(self, key: str, limit: int) -> bytes | None:
        """Read at most `limit + 1` bytes, or give None if there is no such key."""

    @abstractmethod
    def write(self, key: str, data: bytes) -> None:
        """Put bytes under a key, whole or not at all."""

    @abstractmethod
    def create(self, key: str, data: bytes) -> bool:
        """Put bytes under a key that nothing has yet, and say whether that was so."""

    @abstractmethod
    def size(self, key: str) -> int | None:
        """The size of what is under a key, or None if nothing is."""

    @abstractmethod
    def listing(self, folder: str = "") -> dict[str, Entry]:
        """Every key, or those that start with a folder's name and a slash."""

    @abstractmethod
    def delete(self, key: str) -> None:
        """Remove a key, if it is there."""

    @abstractmethod
    def take(self, key: str, finished: Path, progress: Progress | None = None) -> None:
        """Store a file from `scratch`, which may be moved."""

    @abstractmethod
    def give(self, key: str, target: Path, progress: Progress | None = None) -> None:
        """Copy what is under a key to a local file."""

    @abstractmethod
    def path(self, blob: Blob) -> Path:
        """A local file with this blob's bytes."""

    @abstractmethod
    def lock(self, wait: bool = True) -> AbstractContextManager[Callable[[], None]]:
        """Keep other writers out. Gives a function that raises if the lock has since been lost."""

    def with_short_timeouts(self) -> "Store":
        """The same store with short timeouts, for a caller that can do without an answer."""
        return self

    def stamp(self, object_id: str) -> object:
        """Changes when an object is collected or stored anew. It takes no request."""
        return None

    def purge(self) -> None:  # noqa: B027
        """Delete what the store has kept of keys that were overwritten or deleted."""

    def end_uploads(self) -> None:  # noqa: B027
        """Discard the parts that interrupted uploads have left."""

    def prefetch(self, object_ids: Iterable[str]) -> None:  # noqa: B027
        """Have these objects at hand."""

    def damaged(self, sha256: str, problem: str) -> DamagedError:
        """The error for a blob that is not whole."""
        return DamagedError(f"The blob {sha256} in {self} is damaged: {problem}. {self.repair}")

    def manifest(self, object_id: str) -> Manifest:
        """An object's manifest, verified."""
        data = self.read(manifest_key(object_id), Manifest.limit)
        if data is None:
            raise DamagedError(
                f"The object {object_id} is not in {self}: it was never pulled, or was retired and collected, or `gc` "
                "freed it. Pull it, or add its checkpoint again."
            )
        origin = f"The manifest {object_id} in {self}"
        manifest = Manifest.unseal(data, origin, self.repair)
        if manifest.id != object_id:
            raise DamagedError(f"{origin} is damaged: it describes another object. {self.repair}")
        return manifest

    def put_manifest(self, manifest: Manifest) -> None:
        """Store a manifest, once its blobs are there."""
        self.write(manifest_key(manifest.id), manifest.sealed())

    def small_blob(self, sha256: str, limit: int = RECORD_LIMIT) -> bytes:
        """A blob's bytes, verified."""
        data = self.read(blob_key(sha256), limit)
        if data is None or hashlib.sha256(data).hexdigest() != sha256:
            raise self.damaged(sha256, "it is missing" if data is None else "it does not match its hash")
        return data

    def put_small_blob(self, data: bytes) -> str:
        """Store some bytes, and return their hash."""
        sha256 = hashlib.sha256(data).hexdigest()
        if self.read(blob_key(sha256), len(data)) != data:
            self.write(blob_key(sha256), data)
        return sha256

    def check_blob(self, blob: Blob) -> None:
        """Hash the stored bytes, not a cached copy."""
        with scratch_file(self.scratch) as copy:
            self.download(blob, copy)

    def download(self, blob: Blob, target: Path, progress: Progress | None = None) -> None:
        """Copy a blob to a local file, and verify it."""
        self.check_size(blob)
        self.give(blob_key(blob.sha256), target, progress)
        self.check_hash(blob, target)

    def check_size(self, blob: Blob) -> None:
        """Raise if a blob is missing or has another size."""
        if (size := self.size(blob_key(blob.sha256))) != blob.size:
            raise self.damaged(blob.sha256, "it is missing" if size is None else f"it has {size} of {blob.size} bytes")

    def check_hash(self, blob: Blob, path: Path) -> None:
        """Raise unless a file holds this blob."""
        if file_digest(path) != blob.sha256:
            raise self.damaged(blob.sha256, "it does not match its hash")

    def blob_problem(self, blob: Blob) -> str | None:
        """What is wrong with the stored bytes of a blob, if anything is."""
        try:
            self.check_blob(blob)
        except DamagedError as error:
            return str(error)
        return None

    def problems(self, object_ids: Iterable[str]) -> dict[str, str]:
        """The objects that are missing or do not match their hashes, each with what is wrong."""
        problems = {}
        blob_problem = cache(self.blob_problem)
        for object_id in tqdm(list(object_ids), "Checking", leave=False, delay=1, disable=None):
            try:
                problem = next(filter(None, map(blob_problem, self.manifest(object_id).blobs)), None)
            except DamagedError as error:
                problem = str(error)
            if problem:
                problems[object_id] = problem
        return problems


def copy_blobs(source: Store, target: Store, blobs: Iterable[Blob], label: str) -> int:
    """Copy in parallel, and return the number of bytes.

    A blob is verified before it gets its name. The first error or interruption stops every copy.
    """
    distinct = {blob.sha256: blob for blob in blobs}.values()
    total = sum(blob.size for blob in distinct)
    if not distinct:
        return 0
    moved: SimpleQueue[int] = SimpleQueue()
    stopped = Event()

    def progress(size: int) -> None:
        if stopped.is_set():
            raise CancelledError
        moved.put(size)

    def copy(blob: Blob) -> None:
        progress(0)
        with scratch_file(target.scratch) as temporary:
            source.download(blob, temporary, progress)
            target.take(blob_key(blob.sha256), temporary, progress)

    # Only this thread draws. One that fails to, as on a full disk, keeps tqdm's lock and would hang the others.
    with (
        tqdm(total=total, desc=label, unit="B", unit_scale=True, leave=False, disable=None) as bar,
        ThreadPoolExecutor(8) as pool,
    ):
        try:
            waiting = {pool.submit(copy, blob) for blob in distinct}
            while waiting:
                done, waiting = wait(waiting, 0.2, FIRST_EXCEPTION)
                for finished in done:
                    finished.result()
                bar.update(sum(moved.get() for _ in range(moved.qsize())))
        finally:
            stopped.set()
    return total
