"""One error root with a few causes. A message names the object, the value and the remedy."""

import errno
import os
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class RegistryError(Exception):
    """Something that the user can put right."""

    exit_status = 1


class InputError(RegistryError, ValueError):
    """An argument, a setting or a data file cannot be understood."""


class NoRowsError(InputError):
    """A table is empty."""


class ResolveError(RegistryError, LookupError):
    """The registry has no answer to a query, or more than one."""


class WeightsError(RegistryError, ValueError):
    """Tensors cannot be read, or cannot be combined into a correct model."""


class StoreError(RegistryError):
    """A store or a catalog cannot be reached, or lacks what was asked for."""


class DamagedError(StoreError):
    """Stored bytes are missing or are not the ones that were written."""


class RefusedError(StoreError):
    """A catalog does not take a value, however often it is sent."""


class ConflictError(RegistryError):
    """Two registries changed the same period."""


class GateError(RegistryError):
    """A candidate did not beat the current model."""


class HeldError(GateError):
    """A batch of rows was held before training."""

    exit_status = 4


class RegistryWarning(UserWarning):
    """The result is what was asked for, but may not be what was wanted."""


def warn(message: str) -> None:
    """Give a `RegistryWarning`."""
    warnings.warn(message, RegistryWarning, stacklevel=3)


def say(message: object) -> None:
    """Print something that is neither the result nor a doubt."""
    print(message, file=sys.stderr)


def some(items: Iterable[object], most: int = 5) -> str:
    """List items for a message, and count those that do not fit."""
    texts = [str(item) for item in items]
    rest = f" and {len(texts) - most} more" if len(texts) > most else ""
    return ", ".join(texts[:most]) + rest


def gist(error: BaseException) -> str:
    """The first line of another library's error."""
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:300]


@contextmanager
def explaining_a_full_disk() -> Iterator[None]:
    """Each library has its own error for that. Those of Rust and of MLflow keep only the system's words for it."""
    try:
        yield
    except Exception as error:
        words = [
            *map(os.strerror, (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)),
            "database or disk is full",
            "disk I/O error",
        ]
        if isinstance(error, RegistryError) or not any(own in str(error) for own in words):
            raise
        raise StoreError(
            f"The disk is full, or cannot be written: {gist(error)} Free some space where the registry, TVEC_CACHE and "
            "TMPDIR are, and repeat the command."
        ) from None
