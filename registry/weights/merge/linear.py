"""Quicker float32 products for a model that only answers, on CPUs where torch's default is slow."""

from functools import cache
from pathlib import Path

import torch


class OneDnnLinear(torch.nn.Linear):
    """A linear layer that multiplies through oneDNN. It has no gradients."""

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        if torch.is_autocast_enabled("cpu") or not inputs.numel():
            return super().forward(inputs)
        outputs: torch.Tensor = torch.ops.mkldnn._linear_pointwise(inputs, self.weight, self.bias, "none", [], "")
        return outputs


def use_the_quicker_products(model: torch.nn.Module) -> None:
    """Give a model's float32 layers oneDNN's products, where those are twice as fast as MKL's."""
    for layer in model.modules() if _is_amd_with_avx512() else ():
        if type(layer) is torch.nn.Linear and layer.weight.is_cpu and layer.weight.dtype == torch.float32:
            layer.__class__ = OneDnnLinear


@cache
def _is_amd_with_avx512() -> bool:
    """MKL uses AVX-512 only on Intel's CPUs."""
    described = Path("/proc/cpuinfo")
    is_amd = described.exists() and "AuthenticAMD" in described.read_text()
    return is_amd and torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
