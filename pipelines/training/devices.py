"""Where a finetune runs: one device, or one for each of several processes."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import distributed

from pipelines.project.params import Training


class Devices:
    """This process's part in a finetune. Every process has a copy of the model, or with `shard`, a piece of it."""

    def __init__(self, training: Training, device: torch.device) -> None:
        self.training = training
        self.device = device
        is_joint = training.processes > 1 and distributed.is_initialized()
        self.count = distributed.get_world_size() if is_joint else 1
        self.number = distributed.get_rank() if is_joint else 0
        self._copies: Any = None

    @property
    def is_remote(self) -> bool:
        """Whether reading a result makes the host wait for a device."""
        return self.device.type != "cpu"

    @property
    def takes_shortcuts(self) -> bool:
        """Whether passes may be captured or compiled."""
        return self.device.type == "cuda" and self.count == 1

    def prepare(self, model: Any) -> Any:
        """Put a model on the device, and return what to call for a forward pass."""
        if self.count == 1:
            return model.to(self.device)
        if not self.training.shard:
            # A model may not use every weight in every pass, as with experts.
            self._copies = torch.nn.parallel.DistributedDataParallel(
                model.to(self.device), find_unused_parameters=True, broadcast_buffers=False
            )
            return self._copies
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        mesh = init_device_mesh(self.device.type, (self.count,))
        for module in (*blocks_of(model)[::-1], model):
            fully_shard(module, mesh=mesh, reshard_after_forward=True)
        return model

    def accumulating(self, last: bool) -> AbstractContextManager[object]:
        """A context for one pass of a step. Copies exchange their gradients only after the last."""
        return self._copies.no_sync() if self._copies and not last else nullcontext()

    def from_all(self, tensor: torch.Tensor) -> torch.Tensor:
        """Every process's value of a tensor, in their order, on the CPU."""
        if self.count == 1:
            return tensor[None].cpu()
        values = [torch.empty_like(tensor, device=self.device) for _ in range(self.count)]
        distributed.all_gather(values, tensor.to(self.device))
        return torch.stack(values).cpu()

    def totals(self, values: Sequence[torch.Tensor]) -> list[float]:
        """The sum of each number over all processes."""
        return self.from_all(torch.stack(list(values))).sum(0).tolist()

    def least(self, value: int) -> int:
        """The least of all processes' values."""
        return int(self.from_all(torch.tensor([value])).min())

    def as_the_first_says(self, verdict: bool) -> bool:
        """The first process's verdict. Processes have their own clocks, and must still act together."""
        return bool(self.from_all(torch.tensor([int(verdict)]))[0])

    def for_the_first(self, tensor: torch.Tensor) -> torch.Tensor:
        """A whole tensor on the CPU, for the process that writes. The others take part, and keep nothing."""
        whole = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
        return torch.empty(0) if self.number else gathered(whole)

    @contextmanager
    def first_writes(self) -> Iterator[bool]:
        """A context that says whether this process is the one that writes. All processes go on once it has."""
        yield not self.number
        if self.count > 1:
            distributed.barrier()


def blocks_of(model: Any) -> list[Any]:
    """A transformer's repeated layers."""
    return [module for module in model.modules() if type(module).__name__ in (model._no_split_modules or ())]


def random_state(device: torch.device) -> dict[str, torch.Tensor]:
    """The state of the CPU's generator and of one device's, by the type of each."""
    own = {} if device.type == "cpu" else {device.type: torch.get_device_module(device).get_rng_state(device)}
    return {"cpu": torch.get_rng_state(), **own}


def set_random_state(device: torch.device, state: dict[str, torch.Tensor]) -> None:
    """Put back as much of a `random_state` as is for the CPU or this type of device."""
    if "cpu" in state:
        torch.set_rng_state(state["cpu"])
    if device.type != "cpu" and device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type], device)


@contextmanager
def keeping_random_state(device: torch.device) -> Iterator[None]:
    """A context after which the generators are as they were. No other GPU is touched."""
    state = random_state(device)
    try:
        yield
    finally:
        set_random_state(device, state)


def gathered(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor in one piece, on the CPU. If it is sharded, every process has to ask."""
    whole: torch.Tensor = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
    return whole.detach().cpu().contiguous()


def placed_like(parameter: Any, value: torch.Tensor) -> torch.Tensor:
    """A whole tensor, on a parameter's device and divided as that is."""
    if not value.dim() or not hasattr(parameter, "full_tensor"):
        return value.to(parameter.device, copy=True)
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(value, parameter.device_mesh, parameter.placements)
