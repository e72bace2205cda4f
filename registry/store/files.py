"""Files and folders that appear whole or not at all."""

import fcntl
import hashlib
import json
import os
import shutil
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeAlias

from platformdirs import user_cache_path

from registry.errors import InputError, RegistryError
from registry.values.documents import Document, parse_json

StrPath: TypeAlias = str | os.PathLike[str]
ABANDONED_SECONDS = 3600
"""An unfinished file or folder that has not changed for this long has lost its writer."""


def read_at_most(path: Path, limit: int) -> bytes:
    """The start of a file.

    One byte more than the limit, so that a parser can tell that the file is too large.
    """
    with path.open("rb") as file:
        return file.read(limit + 1)


def cache_folder() -> Path:
    """Where downloads and scores are kept: `TVEC_CACHE`, or the user's cache."""
    return Path(os.environ.get("TVEC_CACHE") or user_cache_path("time-vectors"))


def read_json(path: Path) -> dict[str, Any]:
    """The object in a JSON file."""
    return parse_json(read_at_most(path, Document.limit), path)


def write_json(path: Path, value: object) -> None:
    """Write a value as a JSON file."""
    write_file(path, json.dumps(value, indent=2).encode() + b"\n")


def file_digest(path: Path) -> str:
    """A file's SHA-256."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_file(path: Path, data: bytes) -> None:
    """Write a file, whole or not at all."""
    with new_file(path) as temporary:
        temporary.write_bytes(data)


def check_ours(path: Path, what: str, is_ours: Callable[[Path], bool]) -> None:
    """Refuse to replace a file that holds anything but an earlier result of the same kind."""
    with suppress(RegistryError):
        if not path.exists() or (path.is_file() and (not path.stat().st_size or is_ours(path))):
            return
    raise InputError(f"{path} exists, and is not {what} that time-vectors wrote. Name a new file.")


def publish(temporary: Path, path: Path) -> None:
    """Rename a finished file into place, so that it survives a power cut."""
    path.parent.mkdir(parents=True, exist_ok=True)
    _sync(temporary)
    temporary.replace(path)
    _sync(path.parent)


@contextmanager
def scratch_file(folder: Path) -> Iterator[Path]:
    """An unused name in `folder`. Whatever has that name afterwards is removed."""
    temporary = _unused(folder)
    try:
        yield temporary
    finally:
        temporary.unlink(missing_ok=True)


@contextmanager
def new_file(path: Path) -> Iterator[Path]:
    """A context with a temporary path, which takes the place of `path` once it is written."""
    with scratch_file(path.parent) as temporary:
        yield temporary
        publish(temporary, path)


@contextmanager
def new_folder(path: Path, marker: str) -> Iterator[Path]:
    """Fill a folder beside `path`, flush it to the disk, then swap it in. Of two at once, the later wins.

    The file `marker` lists what was written. A folder is replaced only if it holds nothing else.
    """
    path = path.resolve()
    temporary = _unused(path.parent)
    old = _unused(path.parent)
    with alone_in(path.parent):
        _check_replaceable(path, marker)
    try:
        temporary.mkdir()
        yield temporary
        (temporary / marker).write_text(json.dumps({"files": _contents(temporary)}))
        for written in (*temporary.rglob("*"), temporary):
            _sync(written)
        with alone_in(path.parent):
            _check_replaceable(path, marker)
            try:
                if path.exists():
                    path.rename(old)
                temporary.rename(path)
            except BaseException:
                if old.exists() and not path.exists():
                    old.rename(path)
                raise
        _sync(path.parent)
    finally:
        for leftover in (temporary, old):
            shutil.rmtree(leftover, ignore_errors=True)


@contextmanager
def alone_in(folder: Path) -> Iterator[None]:
    """A context that no other process is in for this folder."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):  # Network file systems may not lock a folder.
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _check_replaceable(path: Path, marker: str) -> None:
    if not path.exists():
        return
    if not path.is_dir():
        raise InputError(f"{path} is a file. Name a folder that is new or empty.")
    if Path.cwd().is_relative_to(path):
        raise InputError(f"{path} holds the working directory, so it cannot be replaced. Name a new folder.")
    ours = {marker, ".DS_Store"}
    if (path / marker).is_file():
        ours.update(read_json(path / marker).get("files", ()))
    if foreign := [name for name in _contents(path) if name not in ours]:
        raise InputError(
            f"{path} holds {foreign[0]!r}, which time-vectors did not write. Name a folder that is new or empty."
        )


def _contents(folder: Path) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*"))


def _unused(folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    _sweep(folder)
    return folder / f".partial-{uuid.uuid4().hex}"


@lru_cache(maxsize=1024)
def _sweep(folder: Path) -> None:
    """Remove what killed processes left here, once in the life of this one."""
    for path in folder.glob(".partial-" + "[0-9a-f]" * 32 + "*"):
        with suppress(OSError):
            if time.time() - max(part.stat().st_ctime for part in (path, *path.rglob("*"))) > ABANDONED_SECONDS:
                if path.is_dir():
                    shutil.rmtree(path)
                else:
                    path.unlink()


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_all(folder: Path, files: Mapping[str, bytes]) -> None:
    """Write some files into a folder that nobody else sees yet. A name may have a subfolder."""
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
