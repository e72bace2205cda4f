"""Mixed precision: products in bf16, weights and sums in float32."""

import torch

from pipelines.project.params import Precision
from registry.tasks.loading import best_device


def uses_bf16(precision: Precision) -> bool:
    """Whether a precision means bf16 here.

    `auto` does where the hardware has instructions for it. Emulated, it is slower than float32.
    """
    if precision != "auto":
        return precision == "bf16"
    if best_device().type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return torch.cpu._is_avx512_bf16_supported()


def actual(precision: Precision) -> Precision:
    """What `auto` comes to on this machine."""
    return "bf16" if uses_bf16(precision) else "fp32"


def autocast(precision: Precision) -> torch.autocast:
    """A context in which products have this precision."""
    return torch.autocast(best_device().type, torch.bfloat16, enabled=uses_bf16(precision))
