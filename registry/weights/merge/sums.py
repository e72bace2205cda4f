"""The executor: one tensor of `base + Σ weight·vector`, computed a chunk at a time."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from registry.errors import WeightsError
from registry.values.manifest import DType
from registry.weights.reader import StoredModel, Verified
from registry.weights.tensor import NUMPY, Array, Tensor, product_chunk


class Update(NamedTuple):
    """A LoRA update. The weight includes the adapter's scale."""

    weight: float
    model: StoredModel
    name: str


class Sum(Tensor):
    """`pivot + Σ weight·(tensor − pivot) + Σ weight·left·right`, in float32 and rounded once.

    The pivot is the base, unless the dense weights sum to 1. Then the base cancels and the first term
    is the pivot, which is what makes one vector at weight 1 bit-identical to its checkpoint.
    """

    def __init__(
        self,
        name: str,
        dtype: DType,
        pivot: Verified,
        dense: Sequence[tuple[float, Verified]] = (),
        updates: Sequence[Update] = (),
        with_pivot: bool = True,
    ) -> None:
        self.name = name
        self.dtype = dtype
        self.shape = pivot.shape
        self.pivot = pivot
        self.dense = dense
        self.updates = updates
        self.with_pivot = with_pivot

    @cached_property
    def recipe(self) -> object:
        """What decides the sum's values: equal recipes give equal values."""
        return (
            self.dtype,
            self.pivot.stored.sha256,
            [(weight, tensor.stored.sha256) for weight, tensor in self.dense],
            [(update.weight, update.model.manifest.id, update.name) for update in self.updates],
        )

    def factors(self) -> tuple[Array, Array]:
        """Factors side by side: their product is the sum of the products."""
        pairs = [(update.weight, *update.model.factors(update.name)) for update in self.updates]
        return (
            np.concatenate([np.float32(weight) * left for weight, left, _ in pairs], axis=1),
            np.concatenate([right for _, _, right in pairs]),
        )

    @cached_property
    def _factors(self) -> tuple[Array, Array]:
        return self.factors()

    def chunk(self, index: int, slot: str = "read") -> Array:
        try:
            with np.errstate(over="raise", invalid="ignore"):
                return self._chunk(index, slot)
        except FloatingPointError:
            for tensor in (self.pivot, *(tensor for _, tensor in self.dense)):
                tensor.check_hash()  # Damage can overflow before its checksum is complete.
            raise overflow(self.name, self.dtype) from None

    def _chunk(self, index: int, slot: str) -> Array:
        if self.with_pivot and not self.dense and not self.updates:
            return self.pivot.chunk(index, slot).astype(NUMPY[self.dtype], copy=False)
        # First, because reading the factors uses this thread's buffers.
        product = product_chunk(*self._factors, self.extent(index)) if self.updates else None
        working = NUMPY["F64" if self.dtype == "F64" else "F32"]
        pivot = self.pivot.chunk(index, "pivot").astype(working, copy=False)
        total = self.buffer(index, slot, working)
        if not self.dense:
            total.fill(0)
        for number, (weight, tensor) in enumerate(self.dense):
            change = self.buffer(index, "change", working) if number else total
            np.subtract(tensor.chunk(index, "term").astype(working, copy=False), pivot, out=change)
            change *= weight
            if number:
                total += change
        if product is not None:
            total += product
        if self.with_pivot:
            total += pivot
        return total.astype(NUMPY[self.dtype], copy=False)


def overflow(name: str, dtype: DType) -> WeightsError:
    """The error for a sum that its type cannot hold."""
    return WeightsError(f"The tensor {name!r} overflows {dtype}. Use smaller weights.")
