"""A quicker pass through LoRA layers, with the same values and gradients as PEFT's."""

from functools import partial
from typing import Any

import torch


class _Merged(torch.autograd.Function):
    """`x·(W + B·A)ᵀ + bias`. Adding the update to the weight costs far less than adding it to every token."""

    @staticmethod
    def forward(context: Any, *given: Any) -> torch.Tensor:
        inputs, weight, bias, a, b = given
        merged = torch.addmm(weight, b, a)
        context.save_for_backward(inputs, merged, a, b)
        return torch.nn.functional.linear(inputs, merged, bias)

    @staticmethod
    def backward(context: Any, *given: Any) -> tuple[torch.Tensor | None, ...]:
        (slope,) = given
        (inputs, merged, a, b) = context.saved_tensors
        rows = inputs.flatten(0, -2)
        slopes = slope.flatten(0, -2)
        of_inputs = slope @ merged if context.needs_input_grad[0] else None
        return of_inputs, None, None, (slopes @ b).T @ rows, slopes.T @ (rows @ a.T)


def merge_on_the_fly(model: torch.nn.Module) -> None:
    """Give LoRA layers the quicker pass. It needs float32 and no dropout, and copies the weights in each pass."""
    from peft.tuners.lora import Linear

    for layer in model.modules():
        if type(layer) is Linear and type(layer.base_layer) is torch.nn.Linear:
            layer.forward = partial(_forward, layer)


def _forward(layer: Any, inputs: torch.Tensor) -> Any:
    a = layer.lora_A["default"].weight
    b = layer.lora_B["default"].weight * layer.scaling["default"]
    return _Merged.apply(inputs, layer.base_layer.weight, layer.base_layer.bias, a, b)  # type: ignore[no-untyped-call]
