"""Tensors that are read a chunk at a time, so that memory does not grow with the model."""

import math
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from typing import Any, TypeAlias, TypeVar

import numpy as np
import xxhash
from numpy.typing import NDArray

from registry.values.manifest import DType

Array: TypeAlias = NDArray[Any]
Job = TypeVar("Job")
Result = TypeVar("Result")

CHUNK = 1 << 18
"""Elements. Part of the stored format; 1 MiB of float32, which stays in a core's cache."""

DTYPES: dict[str, DType] = {
    "float64": "F64",
    "float32": "F32",
    "float16": "F16",
    "bfloat16": "BF16",
    "bool": "BOOL",
    "int64": "I64",
    "int32": "I32",
    "int16": "I16",
    "int8": "I8",
    "uint64": "U64",
    "uint32": "U32",
    "uint16": "U16",
    "uint8": "U8",
}
"""The stored type for each name that numpy and torch use."""


class _NumpyTypes(dict[DType, np.dtype[Any]]):
    """Each stored type as numpy's. bfloat16 comes from a library that takes most of a second to import."""

    def __missing__(self, dtype: DType) -> np.dtype[Any]:
        if dtype == "BF16":
            import_module("ml_dtypes")
        return self.setdefault(dtype, np.dtype(next(name for name in DTYPES if DTYPES[name] == dtype)))


NUMPY = _NumpyTypes()
FLOATS = ("F64", "F32", "F16", "BF16")

_thread = threading.local()


class Tensor(ABC):
    """Values of one type and shape, which are read a chunk at a time."""

    dtype: DType
    shape: tuple[int, ...]

    @abstractmethod
    def chunk(self, index: int, slot: str = "read") -> Array:
        """Flat elements. They last until this thread uses `slot` again, and must not be modified."""

    @property
    def count(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The size in bytes."""
        return self.count * NUMPY[self.dtype].itemsize

    @property
    def chunks(self) -> range:
        """The numbers of the tensor's chunks."""
        return range(-(-self.count // CHUNK))

    def extent(self, index: int) -> slice:
        """The flat elements in a chunk."""
        return slice(index * CHUNK, min(self.count, (index + 1) * CHUNK))

    def buffer(self, index: int, slot: str, dtype: np.dtype[Any] | None = None) -> Array:
        """Reused memory for one chunk. Fresh memory would cost a page fault every 4 KiB."""
        if slot not in vars(_thread):
            setattr(_thread, slot, np.empty(8 * CHUNK, np.uint8))
        memory: Array = getattr(_thread, slot)
        return memory.view(NUMPY[self.dtype] if dtype is None else dtype)[: min(CHUNK, self.count - index * CHUNK)]

    def whole(self) -> Array:
        """The whole tensor, in new memory."""
        flat = np.empty(self.count, NUMPY[self.dtype])

        def fill(index: int) -> None:
            flat[self.extent(index)] = self.chunk(index)

        on_all_cores(fill, self.chunks)
        return flat.reshape(self.shape)


class InMemory(Tensor):
    """A tensor that is an array."""

    def __init__(self, array: Array) -> None:
        self.dtype = DTYPES[array.dtype.name]
        self.shape = array.shape
        self._flat = array.reshape(-1)

    def chunk(self, index: int, slot: str = "read") -> Array:
        return self._flat[self.extent(index)]


def raw(chunk: Array) -> memoryview:
    """A chunk's bytes, without a copy."""
    return chunk.view(np.uint8).data


def chunk_check(chunk: Array, index: int) -> int:
    """A chunk's checksum.

    A tensor's check is the sum of these modulo 2^64, so its chunks can be read in any order.
    """
    return xxhash.xxh3_64_intdigest(raw(chunk), seed=index)


def widest(dtypes: Iterable[DType]) -> DType:
    """The narrowest float type that holds all of these."""
    distinct = set(dtypes)
    return distinct.pop() if len(distinct) == 1 else "F64" if "F64" in distinct else "F32"


def on_all_cores(work: Callable[[Job], Result], jobs: Iterable[Job]) -> list[Result]:
    """`map` on threads. File reads, hashes and numpy all release the GIL."""
    todo = list(jobs)
    if len(todo) < 2:
        return [work(job) for job in todo]
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with ThreadPoolExecutor(min(cores, 16)) as pool:
        return list(pool.map(work, todo))


def product_chunk(left: Array, right: Array, extent: slice) -> Array:
    """Some flat elements of `left @ right`, from just the rows that hold them."""
    columns = right.shape[1]
    first = extent.start // columns
    last = -(-extent.stop // columns)
    flat: Array = (left[first:last] @ right).reshape(-1)
    return flat[extent.start - first * columns : extent.stop - first * columns]
