"""Export the ONNX graph that serves every date of a series: its base, with vectors and their weights as inputs."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import torch

from pipelines.serving.heads import through_mixed_layer
from pipelines.serving.vector_sets import VectorSet
from registry.export.onnx_model import write_graph
from registry.tasks.model import TaskModel
from registry.weights.tensor import Array


def write_shared_graph(
    model: TaskModel, vector_set: VectorSet, examples: dict[str, Array], folder: Path, int8: bool
) -> None:
    """Write the graph of a family's bare model. It gives the input of the head's last layer.

    `examples` has a value for each input other than the tokens.
    """

    def features(ids: torch.Tensor, mask: torch.Tensor, more: Sequence[torch.Tensor]) -> torch.Tensor:
        given = dict(zip(examples, more, strict=True))
        scales = given["scales"][:, None]
        found: list[torch.Tensor] = []

        def add_lora(layer: str, _: object, inputs: tuple[torch.Tensor], outputs: torch.Tensor) -> torch.Tensor:
            small = inputs[0] @ given[f"{layer}/0"]
            return outputs + (small * (scales if small.dim() == 3 else given["scales"])) @ given[f"{layer}/1"]

        def mix_inner(layer: str, _: object, inputs: tuple[torch.Tensor], __: torch.Tensor) -> torch.Tensor:
            return through_mixed_layer(inputs[0], given[f"{layer}/0"], given[f"{layer}/1"], given["weights"])

        layers = dict(model.runner.model.named_modules())
        with ExitStack() as hooks:
            for layer in vector_set.lora_layers:
                hooks.enter_context(layers[layer].register_forward_hook(partial(add_lora, layer)))
            for layer in vector_set.inner_layers:
                hooks.enter_context(layers[layer].register_forward_hook(partial(mix_inner, layer)))
            output_layer = layers[vector_set.output_layer]
            hooks.enter_context(output_layer.register_forward_pre_hook(lambda _, inputs: found.append(inputs[0])))
            model.runner.model(input_ids=ids, attention_mask=mask)
        return found[0]

    axes = {"weights": {0: "texts", 1: "vectors"}, "scales": {0: "texts", 1: "rank"}}
    for layer in vector_set.lora_layers:
        axes |= {f"{layer}/0": {1: "rank"}, f"{layer}/1": {0: "rank"}}
    for layer in vector_set.inner_layers:
        axes |= {f"{layer}/0": {0: "vectors"}, f"{layer}/1": {0: "vectors"}}
    write_graph(model, folder, int8, features, "features", {name: (examples[name], axes[name]) for name in examples})
