"""Mixed precision: products in bf16, weights and sums in float32."""

import torch

from pipelines.params import Precision
from registry.tasks.loading import best_device


def uses_bf16(precision: Precision) -> bool:
    """`auto` does where the hardware has instructions for it. Emulated, it is slower than float32."""
    if precision != "auto":
        return precision == "bf16"
    if best_device().type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return torch.cpu._is_avx512_bf16_supported()


def autocast(precision: Precision) -> torch.autocast:
    return torch.autocast(best_device().type, torch.bfloat16, enabled=uses_bf16(precision))
