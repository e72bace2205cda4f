"""The user's cache of downloads and scores, which has a limit on its size."""

import os
import shutil
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from registry.errors import InputError
from registry.store.files import cache_folder
from registry.store.objects import manifest_ids

DEFAULT_GIGABYTES = 50


def make_room(incoming: int, in_use: Collection[Path]) -> None:
    """Delete the least recently used files until some more bytes fit. What one model needs stays, whatever its size."""
    try:
        limit = float(os.environ.get("TVEC_CACHE_GB") or DEFAULT_GIGABYTES) * 1e9
    except ValueError:
        raise InputError("TVEC_CACHE_GB is not a number. Set it to the cache's size in gigabytes, as in 20.") from None
    files = []
    for path in (*cache_folder().glob("store/blobs/*"), *cache_folder().glob("scores/*")):
        with suppress(FileNotFoundError):
            found = path.stat()
            files.append((found.st_mtime, found.st_size, path))
    excess = incoming + sum(size for _, size, _ in files) - limit
    for _, size, path in sorted(files):
        if excess > 0 and path not in in_use:
            path.unlink(missing_ok=True)
            excess -= size


def drop_copies(keys: Collection[str]) -> None:
    """Delete the downloads of some collected keys, and the adapters and graphs that were made of those vectors."""
    cache = cache_folder()
    vectors = manifest_ids(keys)
    for key in keys:
        with suppress(OSError):  # The cache may be read-only.
            (cache / "store" / key).unlink()
    for plan in (*cache.glob("adapters/*/plan.json"), *cache.glob("onnx/*/plan.json")):
        with suppress(OSError):
            if any(map(plan.read_text().__contains__, vectors)):
                shutil.rmtree(plan.parent)
