"""A store in a local folder."""

import fcntl
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from registry.store.files import alone_in, publish, read_at_most, scratch_file
from registry.store.objects import Entry, Progress, Store, blob_key, manifest_key
from registry.store.waiting import attempts
from registry.values.manifest import Blob


class FolderStore(Store):
    """A store whose keys are files under one folder."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.scratch = root / "tmp"

    def __str__(self) -> str:
        return str(self.root)

    def read(self, key: str, limit: int) -> bytes | None:
        try:
            return read_at_most(self.root / key, limit)
        except FileNotFoundError:
            return None

    def write(self, key: str, data: bytes) -> None:
        with scratch_file(self.scratch) as temporary:
            temporary.write_bytes(data)
            self.take(key, temporary)

    def create(self, key: str, data: bytes) -> bool:
        # The folder's own lock makes the look and the rename one step. Hard links would, but not every disk has them.
        with scratch_file(self.scratch) as temporary, alone_in(self.scratch):
            if is_new := not (self.root / key).exists():
                temporary.write_bytes(data)
                self.take(key, temporary)
        return is_new

    def size(self, key: str) -> int | None:
        try:
            return (self.root / key).stat().st_size
        except FileNotFoundError:
            return None

    def listing(self, folder: str = "") -> dict[str, Entry]:
        entries = {}
        for path in self.root.glob(f"{folder or '*/'}*"):
            with suppress(FileNotFoundError):
                found = path.stat()
                entries[path.relative_to(self.root).as_posix()] = Entry(found.st_size, found.st_mtime)
        return entries

    def stamp(self, object_id: str) -> object:
        with suppress(FileNotFoundError):
            found = (self.root / manifest_key(object_id)).stat()
            return found.st_ino, found.st_mtime_ns
        return None

    def delete(self, key: str) -> None:
        (self.root / key).unlink(missing_ok=True)

    def take(self, key: str, finished: Path, progress: Progress | None = None) -> None:
        publish(finished, self.root / key)

    def give(self, key: str, target: Path, progress: Progress | None = None) -> None:
        shutil.copyfile(self.root / key, target)

    def path(self, blob: Blob) -> Path:
        self.check_size(blob)
        return self.root / blob_key(blob.sha256)

    @contextmanager
    def lock(self, wait: bool = True) -> Iterator[Callable[[], None]]:
        self.root.mkdir(parents=True, exist_ok=True)
        with (self.root / "lock").open("a") as file:
            for _ in attempts(self, wait, 0.02):
                with suppress(BlockingIOError):
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
            try:
                yield lambda: None
            finally:
                fcntl.flock(file, fcntl.LOCK_UN)  # A forked child would otherwise keep it.

    def check_blob(self, blob: Blob) -> None:
        self.check_hash(blob, self.path(blob))
