"""Safetensors files, streamed. The library's own reader and writer hold whole tensors in memory."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from registry.errors import InputError, WeightsError
from registry.values.documents import MIB, canonical, parse_json
from registry.values.manifest import DType
from registry.weights.tensor import CHUNK, DTYPES, NUMPY, Array, Tensor, on_all_cores, raw

HEADER_LIMIT = 32 * MIB
_FLUSHED = 8 * MIB


class InFile(Tensor):
    """A tensor that lies in a file."""

    def __init__(self, path: Path, offset: int, dtype: DType, shape: tuple[int, ...]) -> None:
        self.path = path
        self.offset = offset
        self.dtype = dtype
        self.shape = shape

    def chunk(self, index: int, slot: str = "read") -> Array:
        chunk = self.buffer(index, slot)
        self.read_into(raw(chunk), index * CHUNK * chunk.itemsize)
        return chunk

    def read_into(self, memory: memoryview | bytearray, start: int) -> None:
        """Fill some memory from a place in the tensor's bytes."""
        # Opened for each read, so that a soup of a thousand vectors does not run out of descriptors.
        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            if os.preadv(descriptor, [memory], self.offset + start) != len(memory):
                raise WeightsError(f"{self.path} is truncated. Copy or download it again.")
        finally:
            os.close(descriptor)


def read_header(path: Path) -> tuple[dict[str, Any], int]:
    """The header, and where the data starts."""
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        try:
            if length > HEADER_LIMIT:
                raise InputError("too long")
            return parse_json(file.read(length), path, HEADER_LIMIT), 8 + length
        except InputError:
            raise WeightsError(
                f"{path} is truncated or is not a safetensors file (a Git LFS pointer, perhaps). "
                "Copy or download it again."
            ) from None


def read_tensors(path: Path) -> dict[str, InFile]:
    """The tensors of a safetensors file. Only its header is read."""
    header, start = read_header(path)
    header.pop("__metadata__", None)
    size = path.stat().st_size
    tensors = {}
    for name, entry in header.items():
        try:
            dtype = entry["dtype"]
            shape = tuple(entry["shape"])
            (begin, end) = entry["data_offsets"]
            if dtype not in DTYPES.values():
                raise quantised(f"The tensor {name!r} of {path} has the type {dtype!s:.20}")
            if len(shape) > 8 or not all(type(n) is int and 0 <= n < 1 << 48 for n in (*shape, begin, end)):
                raise TypeError
            tensors[name] = InFile(path, start + begin, dtype, shape)
            if end - begin != tensors[name].nbytes:
                raise TypeError
        except WeightsError:
            raise
        except (KeyError, TypeError, ValueError):
            raise WeightsError(f"{path} describes the tensor {name!r:.200} wrongly. Save it again.") from None
        if start + end > size:
            raise WeightsError(f"{path} is truncated: it ends before the tensor {name!r}. Copy or download it again.")
    return tensors


def write_tensors(path: Path, tensors: Mapping[str, Tensor], metadata: Mapping[str, str] | None = None) -> None:
    """Write a safetensors file, on all cores."""
    # Wider types come first, so that every tensor is aligned.
    names = sorted(tensors, key=lambda name: (-NUMPY[tensors[name].dtype].itemsize, name))
    header = encode_header({n: (tensors[n].dtype, tensors[n].shape, tensors[n].nbytes) for n in names}, metadata)
    jobs: list[tuple[Tensor, int, int]] = []
    offset = len(header)
    for tensor in (tensors[name] for name in names):
        jobs += [(tensor, index, offset + index * CHUNK * NUMPY[tensor.dtype].itemsize) for index in tensor.chunks]
        offset += tensor.nbytes
    with path.open("wb", buffering=0) as file:

        def write(data: memoryview, position: int) -> None:
            start = position
            while data:
                written = os.pwrite(file.fileno(), data, position)
                data = data[written:]
                position = position + written
            if hasattr(os, "posix_fadvise") and position // _FLUSHED > start // _FLUSHED > 0:
                # This starts the disk on what lies behind, so that the final flush has little left to wait for.
                os.posix_fadvise(file.fileno(), (start // _FLUSHED - 1) * _FLUSHED, _FLUSHED, os.POSIX_FADV_DONTNEED)

        write(memoryview(header), 0)
        on_all_cores(lambda job: write(raw(job[0].chunk(job[1])), job[2]), jobs)


def encode_header(
    layout: Mapping[str, tuple[DType, tuple[int, ...], int]],
    metadata: Mapping[str, str] | None = None,
    room: int = 0,
) -> bytes:
    """The start of a file whose tensors (type, shape, bytes) follow in this order, padded to `room` bytes."""
    header: dict[str, Any] = {"__metadata__": {"format": "pt", **(metadata or {})}}
    offset = 0
    for name, (dtype, shape, size) in layout.items():
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [offset, offset + size]}
        offset += size
    text = canonical(header)
    text = text.ljust(max(room - 8, len(text) + -len(text) % 8))
    return len(text).to_bytes(8, "little") + text


def quantised(finding: str) -> WeightsError:
    """The error for weights that are quantised."""
    return WeightsError(f"{finding}: quantised weights cannot be summed. Add the model in float32, bf16 or fp16.")
