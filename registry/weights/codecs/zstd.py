"""The compact codec: the integer difference from the base, split into byte planes, then zstd.

A finetune leaves the sign and exponent of most weights alone, so the upper planes are mostly zero.
"""

from collections.abc import Mapping
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import zstandard

from registry.errors import WeightsError
from registry.values.manifest import Stored
from registry.weights.tensor import CHUNK, NUMPY, Array, Tensor, on_all_cores
from registry.weights.tensorfile import InFile, encode_header

_BATCH = 32
_LARGEST_FRAME = 9 * CHUNK


def write(path: Path, tensors: Mapping[str, Tensor], references: Mapping[str, Tensor]) -> None:
    """Write each tensor as its frames, followed by the offset at which each ends."""
    # Sizes are known only afterwards, so the header gets the room that the longest numbers would need.
    room = len(encode_header(dict.fromkeys(tensors, ("U8", (10**15,), 10**15))))
    sizes = {}
    with path.open("wb") as file:
        file.seek(room)
        for name, tensor in sorted(tensors.items()):
            start = file.tell()
            ends = []
            encode = partial(_encode, tensor, references.get(name))
            for first in tensor.chunks[::_BATCH]:
                for frame in on_all_cores(encode, tensor.chunks[first : first + _BATCH]):
                    file.write(frame)
                    ends.append(file.tell() - start)
            file.write(np.array(ends, "<u8").tobytes())
            sizes[name] = file.tell() - start
        file.seek(0)
        file.write(encode_header({name: ("U8", (size,), size) for name, size in sizes.items()}, room=room))


def read(entry: InFile, stored: Stored, reference: Tensor | None) -> Tensor:
    """A tensor that is unpacked a chunk at a time."""
    return _Packed(entry, stored, reference)


def compressor_for(width: int) -> zstandard.ZstdCompressor:
    """A compressor for elements of this many bytes. Among small counts, short matches cost more than they save."""
    rare_matches = {"min_match": 7, "hash_log": 6} if width == 1 else {}
    return zstandard.ZstdCompressor(
        compression_params=zstandard.ZstdCompressionParameters.from_level(1, **rare_matches)
    )


def _encode(tensor: Tensor, reference: Tensor | None, index: int) -> bytes:
    chunk = tensor.chunk(index)
    width = chunk.itemsize
    difference = chunk.view(f"<i{width}") - _reference_bits(tensor, reference, index)
    # Zigzag, so that small negative differences have zero upper bytes too.
    zigzag = (difference << 1) ^ (difference >> (8 * width - 1))
    compressor = compressor_for(width).compressobj(size=chunk.nbytes)
    # A block for each plane gives each its own entropy table.
    blocks = [
        compressor.compress(plane.tobytes()) + compressor.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK)
        for plane in zigzag.view(np.uint8).reshape(-1, width).T
    ]
    return b"".join(blocks) + compressor.flush()


def _reference_bits(tensor: Tensor, reference: Tensor | None, index: int) -> Array | int:
    if reference is None:
        return 0
    dtype = NUMPY[tensor.dtype]
    with np.errstate(over="ignore"):
        return reference.chunk(index, "reference").astype(dtype, copy=False).view(f"<i{dtype.itemsize}")


class _Packed(Tensor):
    def __init__(self, entry: InFile, stored: Stored, reference: Tensor | None) -> None:
        self.dtype = stored.dtype
        self.shape = stored.shape
        self._entry = entry
        self._reference = reference
        if 8 * len(self.chunks) > entry.nbytes:
            raise WeightsError("it is too short for its shape")

    @cached_property
    def _bounds(self) -> list[int]:
        table = bytearray(8 * len(self.chunks))
        self._entry.read_into(table, self._entry.nbytes - len(table))
        return [0, *np.frombuffer(table, "<u8").tolist()]

    def chunk(self, index: int, slot: str = "read") -> Array:
        chunk = self.buffer(index, slot)
        start, end = self._bounds[index : index + 2]
        if not start < end <= min(start + _LARGEST_FRAME, self._entry.nbytes):
            raise WeightsError("its table of frames is wrong")
        frame = bytearray(end - start)
        self._entry.read_into(frame, start)
        try:
            if zstandard.frame_content_size(frame) != chunk.nbytes:
                raise WeightsError("a frame has the wrong size")
            planes = zstandard.ZstdDecompressor().decompress(frame)
        except zstandard.ZstdError:
            raise WeightsError("a frame cannot be decompressed") from None
        width = chunk.itemsize
        for number, plane in enumerate(np.frombuffer(planes, np.uint8).reshape(width, -1)):
            chunk.view(np.uint8)[number::width] = plane
        zigzag = chunk.view(f"<u{width}")
        bits = chunk.view(f"<i{width}")
        zigzag[:] = (zigzag >> 1) ^ -(zigzag & 1)
        bits += _reference_bits(self, self._reference, index)
        return chunk
