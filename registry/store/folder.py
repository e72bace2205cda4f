"""A store in a local folder."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from registry.files import publish, read_at_most, scratch_file
from registry.store.objects import Progress, Store, blob_key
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

    def size(self, key: str) -> int | None:
        try:
            return (self.root / key).stat().st_size
        except FileNotFoundError:
            return None

    def sizes(self) -> dict[str, int]:
        return {path.relative_to(self.root).as_posix(): path.stat().st_size for path in self.root.glob("*/*")}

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
    def lock(self) -> Iterator[Callable[[], None]]:
        from filelock import FileLock

        self.root.mkdir(parents=True, exist_ok=True)
        with FileLock(self.root / "lock"):
            yield lambda: None

    def check_blob(self, blob: Blob) -> None:
        self.check_hash(blob, self.path(blob))
