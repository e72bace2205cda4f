"""Where a finetune runs: one device, or one for each of several processes, through accelerate."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs
from accelerate.state import AcceleratorState, GradientState, PartialState

from pipelines.project.params import Training
from pipelines.training.precision import uses_bf16


class Devices:
    """This process's part in a finetune. Every process has a copy of the model, or with `shard`, a piece of it."""

    def __init__(self, training: Training) -> None:
        self.training = training
        # A model may not use every weight in every pass, as with experts.
        copies = DistributedDataParallelKwargs(find_unused_parameters=True, broadcast_buffers=False)
        AcceleratorState._reset_state()  # It would keep the precision of an earlier learner.
        self.accelerator = Accelerator(
            mixed_precision="bf16" if uses_bf16(training.precision) else "no",
            cpu=not torch.cuda.is_available(),
            kwargs_handlers=[copies],
        )
        self.device = torch.device("cpu") if self.accelerator.device.type == "cpu" else self.accelerator.device
        self.count = self.accelerator.num_processes
        self.number = self.accelerator.process_index

    def prepare(self, model: Any) -> Any:
        """Put a model on the device, and return what to call for a forward pass."""
        if self.count == 1:
            return model.to(self.device)
        if not self.training.shard:
            return self.accelerator.prepare_model(model)
        # accelerate's own plugin calls the same function, but only for GPUs, where it could not be tested.
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        mesh = init_device_mesh(self.device.type, (self.count,))
        blocks = [module for module in model.modules() if type(module).__name__ in (model._no_split_modules or ())]
        for module in (*blocks[::-1], model):
            fully_shard(module, mesh=mesh, reshard_after_forward=True)
        return model

    def accumulating(self, forward: Any, last: bool) -> AbstractContextManager[object]:
        """A context for one pass of a step. Copies exchange their gradients only after the last."""
        return nullcontext() if last or self.training.shard else self.accelerator.no_sync(forward)

    def totals(self, values: Sequence[torch.Tensor]) -> list[float]:
        """The sum of each number over all processes."""
        return list(self.accelerator.reduce(torch.stack(list(values)), "sum").tolist())

    def for_the_first(self, tensor: torch.Tensor) -> torch.Tensor:
        """A whole tensor on the CPU, for the process that writes. The others take part, and keep nothing."""
        whole = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
        return torch.empty(0) if self.number else gathered(whole)

    def as_the_first_says(self, verdict: bool) -> bool:
        """The first process's verdict. Processes have their own clocks, and must still act together."""
        if self.count == 1:
            return verdict
        vote = int(verdict and self.number == 0)
        return self.totals([torch.tensor(vote, device=self.device)])[0] > 0

    @contextmanager
    def first_writes(self) -> Iterator[bool]:
        """A context that says whether this process is the one that writes. All processes go on once it has."""
        yield not self.number
        self.accelerator.wait_for_everyone()


@contextmanager
def own_accelerator_state() -> Iterator[None]:
    """A context with fresh settings for accelerate, which are global. A caller's, as in a notebook, are put back."""
    shared = [cls._shared_state for cls in (AcceleratorState, PartialState, GradientState)]
    before = [dict(state) for state in shared]
    for state in shared:
        state.clear()
    try:
        yield
    finally:
        for state, old in zip(shared, before, strict=True):
            state.clear()
            state.update(old)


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
