"""The device that a model runs on: which one it is, what it computes quickly, and how much memory it has left."""

import gc
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import psutil
import torch

from registry.errors import InputError, gist
from registry.weights.tensor import Array


def best_device() -> torch.device:
    """The device that `TVEC_DEVICE` names, or the GPU if there is one, or else the CPU."""
    if name := os.environ.get("TVEC_DEVICE"):
        return device_named(name)
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("mps", 0) if torch.backends.mps.is_available() else torch.device("cpu")


def device_named(name: Any) -> torch.device:
    """The device that a user named, or without a name the best."""
    try:
        return torch.empty(0, device=best_device() if name is None else name).device
    except (RuntimeError, TypeError, AssertionError) as error:
        raise InputError(f"The device {name!r:.40} cannot be used: {gist(error)}") from None


def is_gpu_with_bf16(device: torch.device) -> bool:
    """Whether a device is a GPU that has instructions for bfloat16. Emulated, it is slower than float32."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


def free_bytes(device: torch.device) -> int:
    """The memory that this process can still take, with what torch has reserved and is not using."""
    if device.type != "cuda":
        return int(psutil.virtual_memory().available)
    free, total = torch.cuda.mem_get_info(device)
    allowed = total * torch.cuda.get_per_process_memory_fraction(device)
    return int(min(free + torch.cuda.memory_reserved(device), allowed)) - torch.cuda.memory_allocated(device)


def fits_in_float32(parameters: int, device: torch.device, replaced_bytes: int = 0) -> bool:
    """Whether so many weights, in the place of `replaced_bytes`, leave a GPU room to work. A CPU always has room."""
    return device.type == "cpu" or 4 * parameters < 0.7 * (free_bytes(device) + replaced_bytes)


def free_unused_memory(device: torch.device) -> None:
    """Give a GPU's unused memory back. A model has cycles of references, so it outlives its last use."""
    if device.type == "cuda":
        gc.collect()
        torch.cuda.empty_cache()


def to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A CPU tensor on a device. Only CUDA has read the source when a copy that does not block returns."""
    return tensor.to(device, non_blocking=device.type == "cuda")


def to_torch(array: Array) -> torch.Tensor:
    """A tensor on the array's own memory."""
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view("<i2")).view(torch.bfloat16)
    return torch.from_numpy(array)


@contextmanager
def explaining_memory(remedy: str) -> Iterator[None]:
    """Turn a device's running out of memory into an error that names the setting which helps."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise InputError(f"The device ran out of memory. {remedy} ({gist(error)})") from None


def name_of(device: torch.device) -> str:
    """A device as a methods section names it."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    threads = f" ({torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads)"
    return f"{platform.machine()} {device.type.upper()}{threads if device.type == 'cpu' else ''}"
