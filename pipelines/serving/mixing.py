"""A pass in torch in which each row has its own date's model."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from functools import lru_cache, partial
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch

from pipelines.serving.vector_sets import Mixture, VectorSet
from registry.tasks.model import TaskModel, inferring
from registry.weights.tensor import Array

_ROWS_FOR_OWN_PASSES = 32


class _Segment(NamedTuple):
    """The rows of a pass that share a set of vectors."""

    rows: slice
    tensors: dict[str, list[torch.Tensor]]
    weights: torch.Tensor
    scales: torch.Tensor


def mixed_features(model: TaskModel, texts: Sequence[str], mixtures: Sequence[Mixture]) -> Array:
    """For each text, the input of the head's last layer under its own mixture. `model` is their family's bare one."""
    sources = model.sources(texts)
    sizes = Counter(mixture.vector_set for mixture in mixtures)
    buckets = defaultdict[object, list[int]](list)
    for number, (vector_set, _) in enumerate(mixtures):
        buckets[vector_set if sizes[vector_set] >= _ROWS_FOR_OWN_PASSES else None].append(number)
    features: dict[int, Array] = {}

    def work(numbers: list[int], places: list[int]) -> None:
        rows = sorted((numbers[place] for place in places), key=lambda number: id(mixtures[number].vector_set))
        found = _one_pass(model, [sources[row] for row in rows], [mixtures[row] for row in rows])
        features.update(zip(rows, found, strict=True))

    with inferring():
        for numbers in buckets.values():
            model.runner.in_passes([len(sources[number]) for number in numbers], partial(work, numbers))
    return np.array([features[number] for number in range(len(texts))])


def through_mixed_layer(
    inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor, row_weights: torch.Tensor
) -> torch.Tensor:
    """A linear layer's outputs, where `weight` and `bias` have an entry for each vector, and each row mixes those."""
    by_vector = inputs @ weight.transpose(1, 2) + bias[:, None]
    return (by_vector * row_weights.T[..., None]).sum(0)


def _one_pass(model: TaskModel, sources: Sequence[list[int]], mixtures: Sequence[Mixture]) -> Array:
    network = model.runner.model
    segments: list[_Segment] = []
    for vector_set, group in groupby(mixtures, lambda mixture: mixture.vector_set):
        weights = np.array([mixture.weights for mixture in group], np.float32)
        start = segments[-1].rows.stop if segments else 0
        per_row = (torch.from_numpy(each).to(network.device) for each in (weights, vector_set.scales(weights)))
        segments.append(_Segment(slice(start, start + len(weights)), _on_device(vector_set, network.device), *per_row))

    def add_lora(layer: str, _: object, inputs: tuple[torch.Tensor], outputs: torch.Tensor) -> None:
        for rows, tensors, _weights, scales in segments:
            down, up = tensors[layer]
            small = (inputs[0][rows].reshape(len(scales), -1, len(down)) @ down).mul_(scales[:, None])
            outputs[rows].view(-1, up.shape[1]).addmm_(small.view(-1, len(up)), up)

    def mix_inner(layer: str, _: object, inputs: tuple[torch.Tensor], outputs: torch.Tensor) -> None:
        for rows, tensors, weights, _scales in segments:
            weight, bias = tensors[layer]
            outputs[rows] = through_mixed_layer(inputs[0][rows], weight, bias, weights)

    features: list[torch.Tensor] = []
    family = mixtures[0].vector_set
    layers = dict(network.named_modules())
    with ExitStack() as hooks:
        for layer in family.lora_layers:
            hooks.enter_context(layers[layer].register_forward_hook(partial(add_lora, layer)))
        for layer in family.inner_layers:
            hooks.enter_context(layers[layer].register_forward_hook(partial(mix_inner, layer)))
        hooks.enter_context(layers[family.output_layer].register_forward_pre_hook(lambda _, x: features.append(x[0])))
        model.runner.head(sources)
    return features[0].cpu().numpy()


@lru_cache(maxsize=64)
def _on_device(vector_set: VectorSet, device: torch.device) -> dict[str, list[torch.Tensor]]:
    arrays = vector_set.factors | vector_set.heads
    return {layer: [torch.from_numpy(array).to(device) for array in pair] for layer, pair in arrays.items()}
