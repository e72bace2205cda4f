"""A classifier's pass in torch in which each row has its own date's head."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial

import numpy as np
import torch

from pipelines.serving.vector_sets import Mixture, VectorSet
from registry.tasks.collation import collated
from registry.tasks.examples import Example
from registry.tasks.model import TaskModel, inferring
from registry.weights.tensor import Array

_ROWS_FOR_OWN_PASSES = 32


def mixed_features(model: TaskModel, texts: Sequence[str], mixtures: Sequence[Mixture]) -> Array:
    """For each text, the input of the head's last layer. `model` already gives each its own LoRA terms."""
    sources = model.sources(texts)
    sizes = Counter(mixture.vector_set for mixture in mixtures)
    buckets = defaultdict[object, list[int]](list)
    for number, (vector_set, _) in enumerate(mixtures):
        buckets[vector_set if sizes[vector_set] >= _ROWS_FOR_OWN_PASSES else None].append(number)
    features: dict[int, Array] = {}

    def work(rows: list[int]) -> None:
        found = _one_pass(model, [sources[row] for row in rows], [mixtures[row] for row in rows])
        features.update(zip(rows, found, strict=True))

    with inferring():
        for numbers in buckets.values():
            model.runner.in_passes(list(map(len, sources)), work, among=numbers)
    return np.array([features[number] for number in range(len(texts))])


def through_mixed_layer(
    inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor, row_weights: torch.Tensor
) -> torch.Tensor:
    """A linear layer's outputs, where `weight` and `bias` have an entry for each vector, and each row mixes those."""
    by_vector = inputs @ weight.transpose(1, 2) + bias[:, None]
    return (by_vector * row_weights.T[..., None]).sum(0)


def _one_pass(model: TaskModel, sources: Sequence[list[int]], mixtures: Sequence[Mixture]) -> Array:
    runner = model.runner
    rows_of = defaultdict[VectorSet, list[int]](list)
    for number, mixture in enumerate(mixtures):
        rows_of[mixture.vector_set].append(number)

    def mix_inner(layer: str, _: object, inputs: tuple[torch.Tensor], outputs: torch.Tensor) -> None:
        for vector_set, rows in rows_of.items():
            arrays = (*vector_set.heads[layer], np.array([mixtures[row].weights for row in rows]))
            outputs[rows] = through_mixed_layer(inputs[0][rows], *(torch.from_numpy(a).to(outputs) for a in arrays))

    features: list[torch.Tensor] = []
    family = mixtures[0].vector_set
    with ExitStack() as hooks:
        for layer in family.inner_layers:
            hooks.enter_context(runner.model.get_submodule(layer).register_forward_hook(partial(mix_inner, layer)))
        output_layer = runner.model.get_submodule(family.output_layer)
        hooks.enter_context(output_layer.register_forward_pre_hook(lambda _, inputs: features.append(inputs[0])))
        runner.head(runner.on_device(collated(runner, [Example(source, []) for source in sources])))
    return features[0].float().cpu().numpy()
