"""Lay out a weighted sum of vectors tensor by tensor, or refuse where it would be a wrong model."""

import copy
import math
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from registry.errors import WeightsError, some
from registry.values.labels import LabelMap
from registry.values.manifest import DType, Manifest, TaskSpec
from registry.weights.merge.agreement import disagreement
from registry.weights.merge.heads import HeadTerm, MixedHead, labels_of, output_tensors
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
        """The manifest of the part's vector."""
        return self.model.manifest

    def name_in_sum(self, name: str, base_name: str | None) -> str | None:
        """This vector's name for a tensor of the result, if it takes part in that tensor's sum."""
        weights = self.manifest.weights
        own: str | None = self.manifest.ties.get(name, name)
        if own not in weights:
            # A model with another head may have its body under another prefix.
            alike = (n for n in weights if n.endswith(f".{name}") or name.endswith(f".{n}"))
            own = next((n for n in alike if weights[n].base == base_name), None) if base_name else None
        return own if self.only is None or own in self.only else None


class Merge:
    """A weighted sum of vectors, with the sum for each tensor laid out but not yet computed."""

    def __init__(self, parts: Sequence[Part], dtype: DType | None = None, changes: LabelMap | None = None) -> None:
        self._asked = dtype
        self._relabel = changes or LabelMap()
        leads = [part for part in parts if part.leads]
        if not leads:
            raise WeightsError("No term of the plan belongs to the plan's task.")
        self._leads = [part for part in leads if part.weight] or leads[:1]
        self.parts = [part for part in parts if part.weight]
        self.lead = min(self._leads, key=lambda part: (len(part.manifest.ties), not part.manifest.vocabulary))
        for part in self._leads:
            if problem := disagreement(self.lead.manifest, part.manifest, self._relabel):
                raise WeightsError(f"{self.lead.label} and {part.label} cannot be mixed: {problem}")
        own = [labels_of(part.manifest) for part in (self.lead, *self._leads)]
        plain = len(set(own)) == 1 and not self._relabel
        self.labels = own[0] if plain else tuple(self._relabel.present(label for labels in own for label in labels))
        """What the sum can answer: every label of any term, as it is called now."""
        self._outputs = self._to_match_by_name() if set(own) - {self.labels, ()} else []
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
            if tensor.dtype in FLOATS:
                sizes[tensor.dtype] += tensor.count
        return sizes.most_common(1)[0][0]

    @property
    def task(self) -> TaskSpec | None:
        """The task that the vectors record, with the sum's labels."""
        task = self.lead.manifest.task
        changed = task and task.labels and self.labels != labels_of(self.lead.manifest)
        return task.model_copy(update={"labels": self.labels}) if task and changed else task

    @property
    def leads(self) -> list[Part]:
        """The parts that belong to the plan's own task."""
        return self._leads

    def without_updates(self, names: Collection[str]) -> "Merge":
        """The same sum, but for the LoRA updates of these tensors."""
        rest = copy.copy(self)
        rest.tensors = {
            name: Sum(name, total.dtype, total.pivot, total.dense) if name in names else total
            for name, total in self.tensors.items()
        }
        return rest

    def as_in_the_base(self) -> dict[str, str]:
        """The base's name for each tensor that is the base's own."""
        unchanged = (name for name, total in self.tensors.items() if not (total.dense or total.updates))
        weights = self.lead.manifest.weights
        return {
            name: str(weights[self.lead.manifest.ties.get(name, name)].base)
            for name in unchanged
            if self.tensors[name].pivot is self._base(name)
        }

    def changed_densely(self) -> set[str]:
        """The tensors that any term changes other than by LoRA."""
        return {name for name in self.tensors if self._changes(name)[0]}

    def deltas(self) -> dict[str, Tensor]:
        """`θ − θ_base` for the tensors that change. Where the base has no value, it counts as zero."""
        deltas: dict[str, Tensor] = {}
        for name, total in self.tensors.items():
            base = self._base(name)
            (dense, updates) = self._changes(name)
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
        if name in self._outputs:
            terms = [HeadTerm(1, start, part.model) for start, part in zip(starts, self._leads, strict=True) if start]
            return MixedHead(terms, self.labels, self._relabel) if len(terms) == len(starts) else None
        return starts[0] if len({start and start.stored for start in starts}) == 1 else None

    def _changes(self, name: str) -> tuple[list[tuple[float, Verified]], list[Update]]:
        """The terms of one tensor. Equal terms are combined first, so that opposite ones cancel exactly."""
        if name in self._outputs:
            return self._mixed_head(name), []
        wanted = self.lead.manifest.weights[self.lead.manifest.ties.get(name, name)]
        dense: dict[object, tuple[float, Verified]] = {}
        updates: dict[object, Update] = {}
        for part in self.parts:
            if (own := part.name_in_sum(name, wanted.base)) is None:
                continue
            weight = part.manifest.weights[own]
            if weight.shape != wanted.shape:
                raise WeightsError(
                    f"The tensor {name!r} has the shape {wanted.shape} in {self.lead.label} and {weight.shape} in "
                    f"{part.label}. Vectors with different vocabularies or labels cannot be mixed."
                )
            if own in part.manifest.stored:
                tensor = part.model.tensor(own)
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

    def _to_match_by_name(self) -> list[str]:
        """The output tensors of terms whose labels differ from the sum's. A model that writes its labels has none."""
        outputs = output_tensors(self.lead.manifest)
        for manifest, label in ((part.manifest, part.label) for part in self._leads):
            has_head = outputs or not (manifest.task and manifest.task.labels)
            if has_head and (not outputs or any(n not in manifest.stored or manifest.weights[n].lora for n in outputs)):
                raise WeightsError(
                    f"The labels of {label} are not those of the sum, and its head cannot be matched by name."
                )
        if len(self.labels) < 2:
            raise WeightsError(f"Fewer than two labels of {self.lead.label} are left. Restore some with `tvec labels`.")
        return outputs

    def _mixed_head(self, name: str) -> list[tuple[float, Verified]]:
        having = [p for p in self._leads if p.weight and (p.only is None or name in p.only)]
        if not having:
            return []
        if not (total := math.fsum(part.weight for part in having)) or len(having) < len(self._leads):
            raise WeightsError(
                f"The heads' labels differ, so every term needs a share of {name!r}, and their sum may not be 0."
            )
        terms = [HeadTerm(part.weight, part.model.tensor(name), part.model) for part in having]
        return [(total, MixedHead(terms, self.labels, self._relabel))]

    def _is_resized(self, name: str, tensor: Tensor) -> bool:
        base = self._base(name)
        return base is not None and base.shape != tensor.shape

    def _sum(self, name: str) -> Sum:
        described = [part.manifest.weights[part.manifest.ties.get(name, name)] for part in self._leads]
        others = [p.manifest.weights[name] for p in self.parts if not p.leads and name in p.manifest.weights]
        dense, updates = self._changes(name)
        total = math.fsum(weight for weight, _ in dense)
        dtype = described[0].dtype
        whole = math.isclose(total, 1, abs_tol=1e-9)
        if dtype in FLOATS:
            dtype = self._asked or widest(weight.dtype for weight in (*described, *others))
        elif len(dense) > whole:
            raise WeightsError(f"The tensor {name!r} holds integers that differ among the terms, so it has no sum.")
        if whole:
            return Sum(name, dtype, dense[0][1], dense[1:], updates)
        base = self._start(name) or (None if name in self._outputs else self._base(name))
        if base is None or (base.shape != described[0].shape and name not in self._outputs):
            raise WeightsError(
                f"The base has no tensor {name!r} of this shape (a new head, or added tokens), so its weights must "
                f"sum to 1; they sum to {total:.6g}."
            )
        return Sum(name, dtype, base, dense, updates)
