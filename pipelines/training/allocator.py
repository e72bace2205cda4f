"""Make the C library keep the memory that training frees."""

import ctypes
import os
import platform

_TRIM_THRESHOLD = -1
_MMAP_THRESHOLD = -3
"""These two are glibc's numbers for the settings."""


def reuse_freed_memory() -> None:
    """Keep freed blocks of up to 32 MiB for the next step, unless the user has tuned glibc's allocator.

    By default glibc gives a step's activations back to the system, and the next step takes a fault for every page.
    """
    is_tuned = any(name.startswith("MALLOC_") or name == "GLIBC_TUNABLES" for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not is_tuned:
        libc = ctypes.CDLL(None)
        libc.mallopt(_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_TRIM_THRESHOLD, 1 << 30)
