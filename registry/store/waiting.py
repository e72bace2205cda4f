"""Waiting for a store's lock, which is announced and has an end."""

import os
import sys
import time
from collections.abc import Iterator

from registry.errors import StoreError


def attempts(store: object, wait: bool, pause: float) -> Iterator[None]:
    """Yields before each attempt to take the lock, and raises when it is time to give up."""
    start = time.monotonic()
    announced = False
    limit = float(os.environ.get("TVEC_LOCK_SECONDS") or 1800)
    while True:
        yield
        waited = time.monotonic() - start
        if not wait or waited > limit:
            raise StoreError(
                f"Another writer has held the lock of {store} for {waited:.0f} s. Try again when it is done."
            )
        if waited > 2 and not announced:
            print(f"Waiting for another writer to finish with {store}.", file=sys.stderr)
            announced = True
        time.sleep(pause)
