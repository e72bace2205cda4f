"""A lock in S3, made of conditional writes. Its holder renews it; that of a dead holder is taken over."""

import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Protocol

from registry.errors import StoreError

RENEW_SECONDS = 3.0
EXPIRE_SECONDS = 30.0
_KEY, _FREE = "lock", b"free "


class Conditional(Protocol):
    """A bucket that can write on condition that a key has not changed."""

    def read_tagged(self, key: str, limit: int) -> tuple[bytes, str] | None: ...

    def write_if(self, key: str, data: bytes, tag: str | None) -> str | None: ...


@contextmanager
def lease(bucket: Conditional) -> Iterator[Callable[[], None]]:
    """Hold a bucket's lock. Gives a function that raises if the lock has since been lost."""
    tag: str | None = _acquire(bucket)
    guard, done = threading.Lock(), threading.Event()

    def renew(state: bytes = b"held ") -> None:
        nonlocal tag
        with guard:
            tag = tag and bucket.write_if(_KEY, state + uuid.uuid4().hex.encode(), tag)
        if not tag:
            raise StoreError(f"Another writer took over the lock of {bucket} during a long pause. Try again.")

    def keep_renewing() -> None:
        while not done.wait(RENEW_SECONDS):
            with suppress(StoreError):
                renew()

    threading.Thread(target=keep_renewing, daemon=True).start()
    try:
        yield renew
    finally:
        done.set()
        with suppress(StoreError):
            renew(_FREE)


def _acquire(bucket: Conditional) -> str:
    # Expiry is timed on this machine's clock alone: machines need not agree on the time.
    watched, since = None, time.monotonic()
    while True:
        state, tag = bucket.read_tagged(_KEY, 100) or (_FREE, None)
        if tag != watched:
            watched, since = tag, time.monotonic()
        vacant = state.startswith(_FREE) or time.monotonic() - since > EXPIRE_SECONDS
        if vacant and (ours := bucket.write_if(_KEY, b"held " + uuid.uuid4().hex.encode(), tag)):
            return ours
        time.sleep(0.2)
