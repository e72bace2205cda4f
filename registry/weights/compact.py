"""A dense vector in a fraction of its size: each change is rounded to a whole number of steps, and then compressed.

A tensor's step follows the typical size of its changes, and one coarseness for all is set by the size that is asked
for. Small counts are the commonest, so the compression spends few bits on them and keeps the rare large ones.
"""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from registry.errors import InputError, WeightsError
from registry.weights.architecture import Architecture
from registry.weights.codecs.zstd import compressor_for
from registry.weights.ingest.draft import Draft
from registry.weights.ingest.identity import scan
from registry.weights.ingest.source import Checkpoint
from registry.weights.reader import StoredModel
from registry.weights.tensor import FLOATS, NUMPY, Array, Tensor, on_all_cores

CODEC = "zstd"
_SMALL = 4096
"""A tensor with fewer elements, such as a norm or a bias, is kept as it is."""
_MOST_STEPS = 127
_SAMPLE = 1 << 14
_MARGIN = 0.97


class _Change:
    """One tensor's difference from the base."""

    def __init__(self, own: Tensor, base: Tensor) -> None:
        self.own = own
        self.base = base
        squares = 0.0
        self.largest = 0.0
        samples = []
        for index in own.chunks:
            delta = self.delta(index)
            squares += float(np.square(delta, dtype=np.float64).sum())
            self.largest = max(self.largest, float(np.abs(delta).max()))
            samples.append(delta[: max(_SAMPLE // len(own.chunks), 512)].copy())
        self.typical = (squares / own.count) ** 0.5
        self.sample = np.concatenate(samples)

    def delta(self, index: int) -> Array:
        return np.asarray(
            self.own.chunk(index).astype(np.float32) - self.base.chunk(index, "reference").astype(np.float32)
        )

    def step(self, coarseness: float) -> float:
        return max(coarseness * self.typical, self.largest / _MOST_STEPS) or 1.0

    def size(self, coarseness: float) -> float:
        """The change's compressed size, judged by the sample."""
        counts = np.rint(self.sample / np.float32(self.step(coarseness))).astype(np.int8)
        return len(compressor_for(1).compress(counts.tobytes())) * self.own.count / len(counts)

    def stored_step(self, coarseness: float) -> float:
        """Changes thin out away from zero, so those with one count lie closer to zero than its middle, on average."""
        step = self.step(coarseness)
        counts = np.rint(self.sample / np.float32(step))
        total = float(np.square(counts).sum())
        return float(np.float32(float((counts * self.sample).sum()) / total if total > 100 else step))


class _Counts(Tensor):
    def __init__(self, change: _Change, step: float) -> None:
        self.dtype = "I8"
        self.shape = change.own.shape
        self._change = change
        self._step = np.float32(step)

    def chunk(self, index: int, slot: str = "read") -> Array:
        return np.rint(self._change.delta(index) / self._step).clip(-_MOST_STEPS, _MOST_STEPS).astype(np.int8)


def is_dense(vector: StoredModel) -> bool:
    """Whether a vector is one that can be made compact."""
    manifest = vector.manifest
    return not manifest.adapter and all(weight.step is None for weight in manifest.weights.values())


def compacted(vector: StoredModel, share: float) -> Draft:
    """The most faithful form of a dense vector that takes this share of its tensors' bytes."""
    if not 0 < share < 1:
        raise InputError(f"The size {share:g} is no share of a vector. Give a number between 0 and 1, such as 0.1.")
    manifest = vector.manifest
    tensors: dict[str, Tensor] = {name: vector.tensor(name) for name in manifest.stored}
    large = {
        n: base for n, t in tensors.items() if t.dtype in FLOATS and t.count >= _SMALL and (base := vector.reference(n))
    }
    changes = dict(zip(large, on_all_cores(lambda name: _Change(tensors[name], large[name]), large), strict=True))
    whole = sum(stored.count * NUMPY[stored.dtype].itemsize for stored in manifest.stored.values())
    room = (
        _MARGIN * share * whole
        - sum(t.nbytes for name, t in tensors.items() if name not in changes)
        - 200 * len(tensors)
    )
    if not changes or room <= 0:
        raise WeightsError(f"Its small and new tensors alone take more than {share:g} of its size.")
    coarseness = _coarseness(changes, room)
    tensors |= {name: _Counts(change, change.step(coarseness)) for name, change in changes.items()}
    scans = on_all_cores(lambda name: scan(tensors[name], None, name).stored, tensors)
    steps = {n: manifest.weights[n].model_copy(update={"step": c.stored_step(coarseness)}) for n, c in changes.items()}
    fields = {"weights": manifest.weights | steps, "stored": dict(zip(tensors, scans, strict=True)), "blob": None}
    files = {name: vector.file(name) for name in manifest.files}
    described = type(manifest).model_validate(manifest.model_dump() | fields)
    return Draft(described, Checkpoint(Path("The vector"), Architecture(), files, {}), tensors, vector.base)


def _coarseness(changes: Mapping[str, _Change], room: float) -> float:
    """The finest that fits, by bisection."""
    fine = 0.01
    coarse = 16.0
    for _ in range(12):
        middle = (fine * coarse) ** 0.5
        fits = sum(change.size(middle) for change in changes.values()) <= room
        fine, coarse = (fine, middle) if fits else (middle, coarse)
    return coarse
