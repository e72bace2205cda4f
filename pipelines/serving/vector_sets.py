"""Classifiers' plans that share one loaded encoder, whatever their dates. None of this needs torch.

A linear layer is linear in its weights too, so each row mixes the outputs of its own vectors' LoRA factors and heads.
"""

import math
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from pipelines.project.bases import is_encoder
from registry.resolved import merge_of, task_in
from registry.tasks import kind
from registry.tasks.labelled import Labelled
from registry.values.documents import digest
from registry.values.manifest import DType
from registry.values.plan import Plan
from registry.weights.merge.export import config_of
from registry.weights.merge.heads import is_softmax, mixed, output_tensors, relabelled
from registry.weights.merge.layout import Merge
from registry.weights.reader import Objects, StoredModel
from registry.weights.tensor import Array

_SETS_KEPT = 64


class VectorSet:
    """The vectors that some plans share. Each plan gives them its own weights."""

    def __init__(self, plan: Plan, merge: Merge) -> None:
        lead = merge.lead.manifest
        self.merge = merge
        self.vectors = [part.model for part in merge.parts]
        self.spec = task_in(merge)
        self.output_layer = _layer_of(output_tensors(lead)[0])
        dense = sorted(_dense_tensors(merge.lead.model))
        fixed = _fixed_tensors(merge.lead.model)
        self.inner_layers = sorted(set(map(_layer_of, set(dense) - fixed.keys())) - {self.output_layer})
        """The head's trained layers before its last."""
        self.lora_weights = sorted({name for vector in self.vectors for name in _lora_tensors(vector)})
        self.lora_layers = list(map(_layer_of, self.lora_weights))
        term = next(term for term in plan.terms if term.vector == lead.id)
        head_only = term.model_copy(update={"weight": 1.0, "only": tuple(dense)})
        self.bare_plan = plan.model_copy(update={"terms": (head_only,)})
        """The base with one of the heads, which the vectors are added to."""
        files = {name: file.meaning for name, file in lead.files.items() if name != "config.json"}
        reading = self.spec.model_dump(exclude={"labels"})
        settings = lead.settings | {"id2label": None}
        self.family = digest([plan.base, dense, fixed, self.lora_layers, settings, files, reading])
        """A hash that is equal for sets that can share a loaded model."""
        self._label_changes = plan.labels
        self._is_softmax = is_softmax(merge.lead.model)
        self._ranks = [
            max((vector.manifest.stored[f"{name}/A"].shape[0] for name in _lora_tensors(vector)), default=0)
            for vector in self.vectors
        ]

    @cached_property
    def factors(self) -> dict[str, tuple[Array, Array]]:
        """For each LoRA layer, all vectors' `Aᵀ` side by side, and their scaled `Bᵀ` one above the other."""
        return {layer: self._factors_of(f"{layer}.weight") for layer in self.lora_layers}

    @cached_property
    def heads(self) -> dict[str, tuple[Array, Array]]:
        """For each inner layer of the head, all vectors' weights, and their biases."""
        layers = {layer: [_linear(vector, layer) for vector in self.vectors] for layer in self.inner_layers}
        return {
            layer: (np.stack([weight for weight, _ in pairs]), np.stack([bias for _, bias in pairs]))
            for layer, pairs in layers.items()
        }

    def scales(self, weights: Array) -> Array:
        """Each row's weight for each column of the factors, from its weight for each vector."""
        return np.repeat(weights, self._ranks, axis=1).astype(np.float32)

    def logits(self, features: Array, weights: Array) -> Array:
        """Each row's logits, from the input of the head's last layer, and the row's weight for each vector."""
        heads = [
            relabelled((features @ weight.T + bias).T, vector.manifest.head_labels, self._label_changes, True)
            for vector, (weight, bias) in zip(self.vectors, self._outputs, strict=True)
        ]
        return mixed(heads, weights.T, self.spec.labels, self._is_softmax).T

    @cached_property
    def _outputs(self) -> list[tuple[Array, Array]]:
        return [_linear(vector, self.output_layer) for vector in self.vectors]

    def _factors_of(self, name: str) -> tuple[Array, Array]:
        """A vector has the same columns in every layer. Where its rank is lower, the rest are zero."""
        outputs, inputs = self.vectors[0].manifest.weights[name].shape
        down = np.zeros((inputs, sum(self._ranks)), np.float32)
        up = np.zeros((sum(self._ranks), outputs), np.float32)
        for vector, start in zip(self.vectors, np.cumsum([0, *self._ranks]), strict=False):
            if lora := vector.manifest.weights[name].lora:
                left, right = vector.factors(name)
                down[:, start : start + len(right)] = right.T
                up[start : start + len(right)] = lora.scale * left.T
        return down, up


class Mixture(NamedTuple):
    """A plan, as a set of vectors and their weights."""

    vector_set: VectorSet
    weights: list[float]


class VectorSets:
    """Finds the plans that need no switch: sums of one encoder's LoRA vectors, with weights that add up to 1."""

    def __init__(self, objects: Objects, dtype: DType | None) -> None:
        self._objects = objects
        self._dtype = dtype
        self._set_for = lru_cache(_SETS_KEPT)(self._new_set)

    def mixture(self, plan: Plan) -> Mixture | None:
        """A plan as a mixture, or None if its model has to be built."""
        weights = [term.weight for term in plan.terms]
        whole_terms = all(term.weight and term.task == plan.task and not term.only for term in plan.terms)
        if not (whole_terms and math.isclose(sum(weights), 1)):
            return None
        self._objects.prefetch({plan.base, *(term.vector for term in plan.terms)})
        vectors = tuple(self._objects.open(term.vector) for term in plan.terms)
        found = self._set_for(_Key(vectors, plan.labels.model_dump_json(), plan))
        return Mixture(found, weights) if found else None

    def _new_set(self, key: "_Key") -> VectorSet | None:
        merge = merge_of(key.plan, self._objects, self._dtype or "F32")
        return VectorSet(key.plan, merge) if _can_share_a_base(merge) else None


@dataclass(frozen=True)
class _Key:
    vectors: tuple[StoredModel, ...]
    """One that is freed and stored again is another object."""
    labels: str
    plan: Plan = field(compare=False)


def _can_share_a_base(merge: Merge) -> bool:
    """Whether a sum is of float32 classifiers that differ from one encoder only by linear LoRA and the same head."""
    for manifest in (part.manifest for part in merge.parts):
        modules = {weight.lora.module for weight in manifest.weights.values() if weight.lora}
        if not manifest.adapter or manifest.ties or modules - {"linear"}:
            return False
    if not (merge.dtype == "F32" and output_tensors(merge.lead.manifest) and is_encoder(config_of(merge))):
        return False
    dense = _dense_tensors(merge.lead.model)
    fixed = _fixed_tensors(merge.lead.model)
    if any((_dense_tensors(part.model), _fixed_tensors(part.model)) != (dense, fixed) for part in merge.parts):
        return False
    in_the_head = all(_is_of_a_head(_layer_of(name), merge) for name in dense - fixed.keys())
    return in_the_head and isinstance(kind(task_in(merge).kind), Labelled)


def _is_of_a_head(layer: str, merge: Merge) -> bool:
    """Whether a layer that the vectors store whole is a linear one outside the encoder's blocks."""
    name = f"{layer}.weight"
    weight = merge.lead.manifest.weights.get(name)
    if not weight or len(weight.shape) != 2 or "embed" in layer or any(map(str.isdigit, layer.split("."))):
        return False
    return not any(part.manifest.weights[name].lora for part in merge.parts)


def _layer_of(tensor: str) -> str:
    return tensor.rpartition(".")[0]


def _dense_tensors(vector: StoredModel) -> set[str]:
    return vector.manifest.weights.keys() & vector.manifest.stored.keys()


def _fixed_tensors(vector: StoredModel) -> dict[str, str]:
    """The hashes of a head's inner tensors that training left as they started, such as an identity pooler's."""
    manifest = vector.manifest
    inner = _dense_tensors(vector) - set(output_tensors(manifest))
    return {name: manifest.stored[name].sha256 for name in inner if manifest.is_as_it_started(name)}


def _lora_tensors(vector: StoredModel) -> list[str]:
    return [name for name, weight in vector.manifest.weights.items() if weight.lora]


def _linear(vector: StoredModel, layer: str) -> tuple[Array, Array]:
    """A linear layer's weight and bias, as a vector has them."""

    def values(name: str) -> Array | None:
        found = vector.tensor(name) if name in vector.manifest.stored else vector.base_tensor(name)
        return found.whole().astype(np.float32) if found else None

    weight = values(f"{layer}.weight")
    bias = values(f"{layer}.bias")
    assert weight is not None
    return weight, np.zeros(len(weight), np.float32) if bias is None else bias
