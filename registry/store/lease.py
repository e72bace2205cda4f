"""A lock in S3, made of conditional writes. Its holder renews it; that of a dead holder is taken over."""

import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Protocol

from registry.errors import StoreError
from registry.store.waiting import attempts

RENEW_SECONDS = 3.0
EXPIRE_SECONDS = 30.0
_KEY = "lock"
_FREE = b"free "


class Conditional(Protocol):
    """A bucket that can write on condition that a key has not changed."""

    def read_tagged(self, key: str, limit: int) -> tuple[bytes, str] | None: ...

    def write_if(self, key: str, data: bytes, tag: str | None) -> str | None: ...


@contextmanager
def lease(bucket: Conditional, wait: bool = True) -> Iterator[Callable[[], None]]:
    """Hold a bucket's lock. Gives a function that raises if the lock has since been lost."""
    tag: str | None = _acquire(bucket, wait)
    guard = threading.Lock()
    done = threading.Event()
    renewed = time.time()

    def renew(state: bytes = b"held ") -> None:
        nonlocal tag, renewed
        with guard:
            started = time.time()
            tag = tag and bucket.write_if(_KEY, state + uuid.uuid4().hex.encode(), tag)
            renewed = started
        if not tag:
            raise StoreError(f"Another writer took over the lock of {bucket} during a long pause. Try again.")

    def check() -> None:
        """Nobody takes over a lock that was just renewed, and some services allow a key one write a second."""
        if not tag or not 0 <= time.time() - renewed < EXPIRE_SECONDS / 3:
            renew()

    def keep_renewing() -> None:
        while not done.wait(RENEW_SECONDS):
            with suppress(StoreError):
                renew()

    threading.Thread(target=keep_renewing, daemon=True).start()
    try:
        yield check
    finally:
        done.set()
        with suppress(StoreError):
            renew(_FREE)


def is_held(bucket: Conditional) -> bool:
    """Whether someone holds a bucket's lock, or died with it."""
    said, _ = bucket.read_tagged(_KEY, 100) or (_FREE, None)
    return not said.startswith(_FREE)


def _acquire(bucket: Conditional, wait: bool) -> str:
    # Expiry is timed on this machine's clock alone: machines need not agree on the time.
    watched = None
    since = time.monotonic()
    for _ in attempts(bucket, wait, 0.2):
        said, tag = bucket.read_tagged(_KEY, 100) or (_FREE, None)
        if tag != watched:
            watched = tag
            since = time.monotonic()
        vacant = said.startswith(_FREE) or time.monotonic() - since > EXPIRE_SECONDS
        if vacant and (ours := bucket.write_if(_KEY, b"held " + uuid.uuid4().hex.encode(), tag)):
            return ours
    raise AssertionError("The attempts end by raising.")
