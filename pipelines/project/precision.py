"""Mixed precision: the type that products are computed in, and the type that a base's weights are kept in."""

import math

import torch

from pipelines.project.params import FloatName, Precision
from registry.values.manifest import DType, Manifest
from registry.weights.device import fits_in_float32, is_gpu_with_bf16
from registry.weights.merge.resident import Resident
from registry.weights.tensor import FLOATS, widest

TORCH_TYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
STORED_TYPES: dict[FloatName, DType] = {"fp32": "F32", "bf16": "BF16", "fp16": "F16"}


def for_training(precision: Precision, device: torch.device) -> FloatName:
    """What a precision means on a device. `auto` is a 16-bit type that it has instructions for, or else float32."""
    if precision != "auto":
        return precision
    if is_gpu_with_bf16(device) or (device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()):
        return "bf16"
    return "fp16" if device.type == "cuda" and torch.cuda.get_device_capability(device) >= (7, 0) else "fp32"


def for_scoring(precision: Precision | None, base: Manifest, resident: Resident) -> tuple[FloatName, FloatName]:
    """The types of the weights and of the products. A base that has no room in float32 is scored in 16 bits."""
    device = resident.device
    fastest = for_training("auto", device)
    if precision is None:
        precision = "auto" if is_gpu_with_bf16(device) or _stored_type(base) == "BF16" else "fp32"
    # float16 can overflow, and nothing would notice, so it is used only if it is named or nothing else fits.
    products = precision if precision != "auto" else "bf16" if fastest == "bf16" else "fp32"
    if products == "fp32" and not _has_room(base, resident):
        products = "bf16" if fastest == "bf16" else "fp16"
    return of_frozen_weights(products, base, resident), products


def of_frozen_weights(products: FloatName, base: Manifest, resident: Resident) -> FloatName:
    """The type for frozen weights: that of the products if that loses nothing, or saves needed room."""
    return products if _stored_type(base) == STORED_TYPES[products] or not _has_room(base, resident) else "fp32"


def autocast(products: FloatName, device: torch.device) -> torch.autocast:
    """A context in which products have this type. A cache of cast weights would not survive in a CUDA graph."""
    dtype = None if products == "fp32" else TORCH_TYPES[products]
    return torch.autocast(device.type, dtype, enabled=dtype is not None, cache_enabled=False)


def _stored_type(base: Manifest) -> DType:
    """The type of a base's matrices."""
    return widest(weight.dtype for weight in base.weights.values() if weight.dtype in FLOATS and weight.shape[1:])


def _has_room(base: Manifest, resident: Resident) -> bool:
    parameters = sum(math.prod(weight.shape) for weight in base.weights.values())
    return fits_in_float32(parameters, resident.device, resident.nbytes)
