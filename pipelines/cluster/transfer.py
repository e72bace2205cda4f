"""Folders in a store: a list of files, each a blob."""

import shutil
from pathlib import Path
from typing import Annotated

from pydantic import StringConstraints

from registry.store.cached import CachedBucket
from registry.store.files import file_digest, scratch_file
from registry.store.folder import FolderStore
from registry.store.objects import Store, blob_key
from registry.values.documents import Document
from registry.values.manifest import Blob

_Inside = Annotated[str, StringConstraints(pattern=r"^\w[\w.-]*(/\w[\w.-]*)*$")]


class StoredFolder(Document):
    """A folder in a store: the blob of each file."""

    files: dict[_Inside, Blob]


def store_at(address: str) -> Store:
    """The store at an `s3://` URL, or in a folder."""
    return CachedBucket(address) if "://" in address else FolderStore(Path(address))


def _pack(store: Store, folder: Path) -> StoredFolder:
    files = {}
    for path in filter(Path.is_file, folder.rglob("*")):
        blob = files[path.relative_to(folder).as_posix()] = Blob(sha256=file_digest(path), size=path.stat().st_size)
        if store.size(blob_key(blob.sha256)) != blob.size:
            with scratch_file(store.scratch) as copy:
                shutil.copyfile(path, copy)
                store.take(blob_key(blob.sha256), copy)
    return StoredFolder(files=files)


def unpack(store: Store, stored: StoredFolder, folder: Path) -> None:
    """Write a stored folder's files into a folder."""
    for name, blob in stored.files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        store.download(blob, folder / name)


def finished(store: Store, key: str) -> StoredFolder | None:
    """The result of a finetune or a trial, if any worker has delivered it."""
    data = store.read(_result_key(key), StoredFolder.limit)
    return (
        None if data is None else StoredFolder.unseal(data, f"{store}/{_result_key(key)}", "Delete it and run again.")
    )


def deliver(store: Store, key: str, folder: Path) -> None:
    """Store a task's result. The list goes last, so a worker that is lost on the way has delivered nothing."""
    store.write(_result_key(key), _pack(store, folder).sealed())


def _result_key(key: str) -> str:
    return f"results/{key}.json"
