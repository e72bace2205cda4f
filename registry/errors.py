"""One error root with a few causes. A message names the object, the value and the remedy."""

import errno
import os
import re
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_FULL_DISK = (*map(os.strerror, (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)), "disk is full", "disk I/O error")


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
    warnings.warn(printable(message), RegistryWarning, stacklevel=3)


def say(message: object) -> None:
    """Print something that is neither the result nor a doubt."""
    print(printable(message), file=sys.stderr)


def printable(value: object) -> str:
    """A value as text in which control characters, which a terminal would obey, are spelt out."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], str(value))


def some(items: Iterable[object], most: int = 5) -> str:
    """List items for a message, and count those that do not fit."""
    texts = [str(item) for item in items]
    rest = f" and {len(texts) - most} more" if len(texts) > most else ""
    return ", ".join(texts[:most]) + rest


def gist(error: BaseException) -> str:
    """The first line of another library's error."""
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:300]


def not_finite(dtype: object) -> WeightsError:
    """The error for a model whose output is NaN or infinite."""
    name = str(dtype).removeprefix("torch.")
    remedy = "Ask for the dtype float32 or bfloat16." if name == "float16" else "Its weights are unusable."
    return WeightsError(f"The model overflows in {name}: its output is not finite, so it has no answer. {remedy}")


@contextmanager
def explaining_a_full_disk() -> Iterator[None]:
    """Turn any library's error for a full disk into ours. Rust's and MLflow's keep only the system's words for it."""
    try:
        yield
    except Exception as error:
        if isinstance(error, RegistryError) or not any(words in str(error) for words in _FULL_DISK):
            raise
        raise StoreError(
            f"The disk is full, or cannot be written: {gist(error)} Free some space where the registry, TVEC_CACHE and "
            "TMPDIR are, and repeat the command."
        ) from None
