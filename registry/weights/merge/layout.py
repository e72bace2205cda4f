"""Lay out a weighted sum of vectors tensor by tensor, or refuse where it would be a wrong model."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from registry.errors import WeightsError, some
from registry.values.manifest import DType, Manifest
from registry.weights.merge.agreement import disagreement
from registry.weights.merge.heads import Reordered, output_tensors
from registry.weights.merge.sums import Sum, Update
from registry.weights.reader import StoredModel, Verified
from registry.weights.tensor import FLOATS, InMemory, Tensor, widest


@dataclass(frozen=True)
class Part:
    """One vector of a merge, with its weight."""

    model: StoredModel
    weight: float = 1.0
    leads: bool = True
    """Leading parts give the result its architecture, tokenizer and task. The others only move its weights."""
    only: frozenset[str] | None = None
    label: str = "a vector"

    @property
    def manifest(self) -> Manifest:
        """Its vector's manifest."""
        return self.model.manifest

    def own_name(self, name: str, base_name: str | None) -> str | None:
        """This vector's name for a tensor of the result."""
        weights = self.manifest.weights
        if (own := self.manifest.ties.get(name, name)) in weights:
            return own
        # A model with another head may have its body under another prefix.
        alike = (n for n in weights if n.endswith(f".{name}") or name.endswith(f".{n}"))
        return next((n for n in alike if weights[n].base == base_name), None) if base_name else None


class Merge:
    """A weighted sum of vectors, with the sum for each tensor laid out but not yet computed."""

    def __init__(self, parts: Sequence[Part], dtype: DType | None = None) -> None:
        self._asked = dtype
        leads = [part for part in parts if part.leads]
        if not leads:
            raise WeightsError("No term of the plan belongs to the plan's task.")
        self._leads = [part for part in leads if part.weight] or leads[:1]
        self.parts = [part for part in parts if part.weight]
        self.lead = min(self._leads, key=lambda part: (len(part.manifest.ties), not part.manifest.vocabulary))
        for part in self._leads:
            if problem := disagreement(self.lead.manifest, part.manifest):
                raise WeightsError(f"{self.lead.label} and {part.label} cannot be mixed: {problem}")
        self._orders = {part.manifest.id: order for part in self._leads if (order := self._label_order(part))}
        self._outputs = output_tensors(self.lead.manifest) if self._orders else []
        for part in self.parts:
            if unknown := [name for name in part.only or () if name not in part.manifest.weights]:
                raise WeightsError(f"{part.label} has no tensor {some(sorted(unknown))}.")
        self.ties = {
            alias: source
            for alias, source in self.lead.manifest.ties.items()
            if all(alias not in part.manifest.weights for part in self.parts)
        }
        names = {*self.lead.manifest.weights, *self.lead.manifest.ties} - self.ties.keys()
        self.tensors = {name: self._sum(name) for name in sorted(names)}

    @property
    def dtype(self) -> DType:
        """The type of most of its weights."""
        sizes: Counter[DType] = Counter({"F32": 0})
        for tensor in self.tensors.values():
            sizes[tensor.dtype] += tensor.count * (tensor.dtype in FLOATS)
        return sizes.most_common(1)[0][0]

    @property
    def leads(self) -> list[Part]:
        """The parts that belong to the plan's own task."""
        return self._leads

    def changed_densely(self) -> set[str]:
        """The tensors that any term changes other than by LoRA."""
        return {name for name in self.tensors if self._changes(name)[0]}

    def deltas(self) -> dict[str, Tensor]:
        """`θ − θ_base` for the tensors that change. Where the base has no value, it counts as zero."""
        deltas: dict[str, Tensor] = {}
        for name, total in self.tensors.items():
            base, (dense, updates) = self._base(name), self._changes(name)
            if total.dtype not in FLOATS or not (dense or updates):
                continue
            dtype = widest([total.dtype, "F32"])
            if base and base.shape == total.shape:
                deltas[name] = Sum(name, dtype, base, dense, updates, with_pivot=False)
                continue
            values = Sum(name, dtype, total.pivot, total.dense, total.updates).whole()
            if base:
                shared = tuple(map(slice, np.minimum(base.shape, total.shape)))
                values[shared] -= base.whole()[shared].astype(values.dtype)
            deltas[name] = InMemory(values)
        return deltas

    def _base(self, name: str) -> Verified | None:
        return self.lead.model.base_tensor(self.lead.manifest.ties.get(name, name))

    def _start(self, name: str) -> Verified | None:
        """Where the heads of all the terms started, if they started alike. It stands in for the base."""
        starts = [part.model.start(name) for part in self._leads]
        return starts[0] if len({start and start.stored for start in starts}) == 1 else None

    def _changes(self, name: str) -> tuple[list[tuple[float, Verified]], list[Update]]:
        """The terms of one tensor. Equal terms are combined first, so that opposite ones cancel exactly."""
        wanted = self.lead.manifest.weights[self.lead.manifest.ties.get(name, name)]
        dense: dict[object, tuple[float, Verified]] = {}
        updates: dict[object, Update] = {}
        for part in self.parts:
            own = part.own_name(name, wanted.base)
            if own is None or (part.only is not None and own not in part.only):
                continue
            weight = part.manifest.weights[own]
            if weight.shape != wanted.shape:
                raise WeightsError(
                    f"The tensor {name!r} has the shape {wanted.shape} in {self.lead.label} and {weight.shape} in "
                    f"{part.label}. Vectors with different vocabularies or labels cannot be mixed."
                )
            if own in part.manifest.stored:
                tensor = part.model.tensor(own)
                if name in self._outputs and part.manifest.id in self._orders:
                    tensor = Reordered(tensor, self._orders[part.manifest.id])
                if part.manifest.vocabulary != self.lead.manifest.vocabulary and self._is_resized(name, tensor):
                    raise WeightsError(
                        f"The added rows of {name!r} stand for other tokens in {part.label} than in "
                        f"{self.lead.label}. Vectors with different vocabularies cannot be mixed."
                    )
                so_far, _ = dense.get(tensor.stored, (0.0, None))
                dense[tensor.stored] = (so_far + part.weight, tensor)
            if weight.lora:
                so_far, *_ = updates.get(part.manifest.id, (0.0,))
                updates[part.manifest.id] = Update(so_far + part.weight * weight.lora.scale, part.model, own)
        return [term for term in dense.values() if term[0]], [update for update in updates.values() if update.weight]

    def _label_order(self, part: Part) -> list[int] | None:
        """Where each of the leading head's labels is in another head, if that has another order."""
        wanted, own = self.lead.manifest.head_labels, part.manifest.head_labels
        if wanted == own or sorted(wanted) != sorted(own):
            return None
        outputs = output_tensors(part.manifest)
        if not outputs and own == (part.manifest.task.labels if part.manifest.task else None):
            return None  # There is no head: the labels are words that the model writes.
        if not outputs or any(n not in part.manifest.stored or part.manifest.weights[n].lora for n in outputs):
            raise WeightsError(
                f"{self.lead.label} and {part.label} cannot be mixed: their labels are in different orders, and the "
                "head is not one that can be reordered."
            )
        return [own.index(label) for label in wanted]

    def _is_resized(self, name: str, tensor: Tensor) -> bool:
        base = self._base(name)
        return base is not None and base.shape != tensor.shape

    def _sum(self, name: str) -> Sum:
        described = [part.manifest.weights[part.manifest.ties.get(name, name)] for part in self._leads]
        others = [p.manifest.weights[name] for p in self.parts if not p.leads and name in p.manifest.weights]
        dense, updates = self._changes(name)
        total, dtype = math.fsum(weight for weight, _ in dense), described[0].dtype
        whole = math.isclose(total, 1, abs_tol=1e-9)
        if dtype in FLOATS:
            dtype = self._asked or widest(weight.dtype for weight in (*described, *others))
        elif len(dense) > whole:
            raise WeightsError(f"The tensor {name!r} holds integers that differ among the terms, so it has no sum.")
        if whole:
            return Sum(name, dtype, dense[0][1], dense[1:], updates)
        if name in self._outputs:
            raise WeightsError(
                f"The heads have their labels in different orders, so {name!r} needs weights that sum to 1."
            )
        base = self._start(name) or self._base(name)
        if base is None or base.shape != described[0].shape:
            raise WeightsError(
                f"The base has no tensor {name!r} of this shape (a new head, or added tokens), so its weights must "
                f"sum to 1; they sum to {total:.6g}."
            )
        return Sum(name, dtype, base, dense, updates)
