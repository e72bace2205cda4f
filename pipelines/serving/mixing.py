"""A batch in which each row has its own date's model.

A linear layer is linear in its weights too. So with LoRA vectors, `y = x·Wᵀ + Σ weight(row)·(x·Aᵀ)·Bᵀ`: the base is
shared, and each row adds only its own vectors' small updates. Heads mix in the same way.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cache, cached_property, lru_cache, partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch

from pipelines.project.bases import is_encoder
from registry.resolved import merge_of, task_in
from registry.tasks import kind
from registry.tasks.labelled import Labelled
from registry.tasks.model import TaskModel, inferring
from registry.values.manifest import DType
from registry.values.plan import Plan
from registry.weights.merge.export import config_of
from registry.weights.merge.heads import is_softmax, mixed, output_tensors, relabelled
from registry.weights.merge.layout import Merge
from registry.weights.reader import Objects, StoredModel
from registry.weights.tensor import Array

_SETS_KEPT = 64


class VectorSet:
    """The vectors that some plans share, each of which gives them its own weights."""

    def __init__(self, plan: Plan, merge: Merge) -> None:
        self.vectors, lead = [part.model for part in merge.parts], merge.lead.manifest
        self.spec, self.changes, self.softmax = task_in(merge), plan.labels, is_softmax(merge.lead.model)
        self.output = output_tensors(lead)[0].rpartition(".")[0]
        dense = sorted(name for name in lead.weights if name in lead.stored)
        self.inner = sorted({name.rpartition(".")[0] for name in dense} - {self.output})
        """The head's layers before its last."""
        term = next(term for term in plan.terms if term.vector == lead.id).model_copy(
            update={"weight": 1.0, "only": tuple(dense)}
        )
        self.bare = plan.model_copy(update={"terms": (term,)})
        """The base with one of the heads, which the other vectors are added to."""
        settings = lead.settings | {"id2label": None}
        self.family = repr((plan.base, dense, settings, lead.vocabulary, self.spec.model_dump(exclude={"labels"})))
        """Equal for sets that can share a pass."""
        self._on: dict[tuple[str, torch.device], Any] = {}

    def factors(self, layer: str, device: torch.device) -> tuple[torch.Tensor, torch.Tensor, tuple[int, ...]]:
        """A layer's factors side by side, and the rank of each vector there."""
        if (layer, device) not in self._on:
            name = f"{layer}.weight"
            pairs = [
                (lora.scale, *v.factors(name)) if (lora := v.manifest.weights[name].lora) else None
                for v in self.vectors
            ]
            down, up = (
                np.concatenate(side)
                for side in zip(*((r, s * left.T) for s, left, r in filter(None, pairs)), strict=True)
            )
            ranks = tuple(len(pair[2]) if pair else 0 for pair in pairs)
            self._on[layer, device] = (
                torch.from_numpy(down.T.copy()).to(device),
                torch.from_numpy(up).to(device),
                ranks,
            )
        return self._on[layer, device]  # type: ignore[no-any-return]

    def through(self, layer: str, inputs: torch.Tensor) -> list[torch.Tensor]:
        """What one of the head's layers gives in each vector."""
        if (layer, inputs.device) not in self._on:
            self._on[layer, inputs.device] = [
                [_tensor(v, f"{layer}.{leaf}", inputs.device) for leaf in ("weight", "bias")] for v in self.vectors
            ]
        return [torch.nn.functional.linear(inputs, *pair) for pair in self._on[layer, inputs.device]]

    @cached_property
    def adapted(self) -> set[str]:
        """The layers that LoRA changes."""
        return {
            name.removesuffix(".weight")
            for v in self.vectors
            for name, weight in v.manifest.weights.items()
            if weight.lora
        }


class Mixable(NamedTuple):
    """A plan, as a set of vectors and their weights."""

    among: VectorSet
    weights: list[float]


class VectorSets:
    """Finds the plans that need no switch: sums of one encoder's LoRA vectors, with weights that add up to 1."""

    def __init__(self, objects: Objects, dtype: DType | None) -> None:
        self._objects, self._dtype = objects, dtype
        self._set = lru_cache(_SETS_KEPT)(self._new_set)

    def mixable(self, plan: Plan) -> Mixable | None:
        """None if the plan's model has to be built."""
        weights = [term.weight for term in plan.terms]
        if not all(t.weight and t.task == plan.task and not t.only for t in plan.terms) or not math.isclose(
            sum(weights), 1
        ):
            return None
        found = self._set(_Key(tuple(term.vector for term in plan.terms), plan.labels.model_dump_json(), plan))
        return Mixable(found, weights) if found else None

    def _new_set(self, key: "_Key") -> VectorSet | None:
        merge = merge_of(key.plan, self._objects, self._dtype)
        manifests = [part.manifest for part in merge.parts]
        plain = all(
            m.adapter and not m.ties and all(not w.lora or w.lora.module == "linear" for w in m.weights.values())
            for m in manifests
        )
        if not (
            plain and merge.dtype == "F32" and output_tensors(merge.lead.manifest) and is_encoder(config_of(merge))
        ):
            return None
        dense = {frozenset(name for name in m.weights if name in m.stored) for m in manifests}
        layers = {name.rpartition(".")[0] for name in next(iter(dense))}
        only_heads = len(dense) == 1 and all(_is_of_a_head(layer, merge) for layer in layers)
        return VectorSet(key.plan, merge) if only_heads and isinstance(kind(task_in(merge).kind), Labelled) else None


@dataclass(frozen=True)
class _Key:
    vectors: tuple[str, ...]
    labels: str
    plan: Plan = field(compare=False)


def mixed_logits(model: TaskModel, texts: Sequence[str], plans: Sequence[Mixable]) -> list[Array]:
    """Each text's logits under its own plan. `model` is the bare one of the plans' family."""
    sources, found, buckets = model.sources(texts), dict[int, Array](), defaultdict[object, list[int]](list)
    sizes = Counter(plan.among for plan in plans)
    for number, plan in enumerate(plans):
        buckets[plan.among if sizes[plan.among] >= 32 else None].append(number)

    def work(numbers: list[int], batch: list[int]) -> None:
        rows = sorted((numbers[place] for place in batch), key=lambda number: id(plans[number].among))
        found.update(zip(rows, _one_pass(model, [sources[n] for n in rows], [plans[n] for n in rows]), strict=True))

    with inferring():
        for numbers in buckets.values():
            model.runner.in_passes([len(sources[number]) for number in numbers], partial(work, numbers))
    return [found[number] for number in range(len(texts))]


def _one_pass(model: TaskModel, sources: Sequence[list[int]], plans: Sequence[Mixable]) -> list[Array]:
    network, segments, logits = model.runner.model, list[tuple[VectorSet, slice, torch.Tensor]](), list[Array]()
    for among, group in groupby(plans, lambda plan: plan.among):
        weights, start = (
            torch.tensor([plan.weights for plan in group], device=network.device),
            segments[-1][1].stop if segments else 0,
        )
        segments.append((among, slice(start, start + len(weights)), weights))

    @cache
    def scales(number: int, ranks: tuple[int, ...]) -> torch.Tensor:
        weights = segments[number][2]
        return weights.repeat_interleave(torch.tensor(ranks, device=weights.device), 1)[:, None]

    def update(layer: str, _: object, given: tuple[torch.Tensor], result: torch.Tensor) -> None:
        for number, (among, rows, _weights) in enumerate(segments):
            if layer in among.adapted:
                down, up, ranks = among.factors(layer, result.device)
                small = (given[0][rows].reshape(rows.stop - rows.start, -1, len(down)) @ down).mul_(
                    scales(number, ranks)
                )
                result[rows].view(-1, up.shape[1]).addmm_(small.view(-1, len(up)), up)

    def inner(layer: str, _: object, given: tuple[torch.Tensor], result: torch.Tensor) -> None:
        for among, rows, weights in segments:
            result[rows] = torch.einsum("vr...,rv->r...", torch.stack(among.through(layer, given[0][rows])), weights)

    def output(_: object, given: tuple[torch.Tensor]) -> None:
        for among, rows, weights in segments:
            own = zip(among.through(among.output, given[0][rows]), among.vectors, strict=True)
            heads = [
                relabelled(each.cpu().double().numpy().T, v.manifest.head_labels, among.changes, True)
                for each, v in own
            ]
            logits.extend(mixed(heads, weights.cpu().double().numpy().T, among.spec.labels, among.softmax).T)

    with ExitStack() as hooks:
        first, layers = segments[0][0], dict(network.named_modules())
        for layer in set().union(*(among.adapted for among, _, _ in segments)):
            hooks.enter_context(layers[layer].register_forward_hook(partial(update, layer)))
        for layer in first.inner:
            hooks.enter_context(layers[layer].register_forward_hook(partial(inner, layer)))
        hooks.enter_context(layers[first.output].register_forward_pre_hook(output))
        model.runner.head(sources)
    return logits


def _is_of_a_head(layer: str, merge: Merge) -> bool:
    """A linear layer outside the encoder's blocks, which the vectors store whole."""
    weights, name = merge.lead.manifest.weights, f"{layer}.weight"
    linear = name in weights and len(weights[name].shape) == 2 and "embed" not in layer
    return linear and not any(part.manifest.weights[name].lora for part in merge.parts)


def _tensor(vector: StoredModel, name: str, device: torch.device) -> torch.Tensor | None:
    found = vector.tensor(name) if name in vector.manifest.stored else vector.base_tensor(name)
    return torch.from_numpy(found.whole().astype(np.float32)).to(device) if found else None
