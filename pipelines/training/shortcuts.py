"""Quicker ways through a training pass. Each is compared with an eager pass before it is trusted."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from pipelines.training.devices import blocks_of, keeping_random_state
from pipelines.training.graphs import Work
from registry.tasks.runner import Batch
from registry.weights.device import to_device

Loss = Callable[[Batch], torch.Tensor]
_TOLERANCE = 0.1
"""The share by which gradients may differ. 16 bits move them by a few percent, and a fault by all that they are."""
_MOST_GRAPHS = 64


class Eager:
    """Adds a batch's gradients to those of the parameters, and returns its loss."""

    def __init__(self, loss: Loss, parameters: Sequence[torch.Tensor]) -> None:
        self.loss = loss
        self.parameters = list(parameters)
        self.device = self.parameters[0].device

    def __call__(self, batch: Batch) -> torch.Tensor:
        return self.eagerly(self.on_device(batch))

    def eagerly(self, inputs: Batch) -> torch.Tensor:
        """The pass, with no shortcut."""
        loss = self.loss(inputs)
        loss.backward()
        return loss.detach()

    def on_device(self, batch: Batch) -> Batch:
        """A batch on the parameters' device."""
        return {name: to_device(tensor, self.device) for name, tensor in batch.items()}

    def close(self) -> None:
        """Give the shortcut up, and free what it holds."""


class Shortcut(Eager):
    """A quicker pass. The parameters' gradients keep their addresses for as long as it is in use."""

    name: str

    def __init__(self, loss: Loss, parameters: Sequence[torch.Tensor]) -> None:
        super().__init__(loss, parameters)
        for parameter in self.parameters:
            parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        self.gradients: list[Any] = [parameter.grad for parameter in self.parameters]

    def checked(self, inputs: Batch, prepare: Callable[[], Work]) -> Work:
        """What `prepare` gives, if its loss and gradients are an eager pass's. It then leaves no trace in training."""
        before = [gradient.clone() for gradient in self.gradients]
        wanted = self._alone(partial(self.eagerly, inputs))
        try:
            with keeping_random_state(self.device):
                work = prepare()
            found = self._alone(work)
        except Exception as error:  # Capturing and compiling fail in many ways.
            raise ShortcutError(f"{type(error).__name__}: {error}") from None
        torch._foreach_copy_(self.gradients, before)
        norm = torch.nn.utils.get_total_norm
        for part in (slice(1), slice(1, None)):
            if not norm(torch._foreach_sub(found[part], wanted[part])) <= _TOLERANCE * norm(wanted[part]):
                raise ShortcutError("its result differs from an eager pass's")
        return work

    def _alone(self, work: Work) -> list[torch.Tensor]:
        """The loss of some work, and then its gradients."""
        torch._foreach_zero_(self.gradients)
        with keeping_random_state(self.device):
            return [work(), *(gradient.clone() for gradient in self.gradients)]


class ShortcutError(Exception):
    """A shortcut that failed or was wrong. Its step has to be taken again."""


class Replayed(Shortcut):
    """A graph for each shape, from its second pass on. A small model otherwise waits for Python."""

    name = "CUDA graphs"

    def __init__(self, loss: Loss, parameters: Sequence[torch.Tensor], record: Callable[[Work], Work]) -> None:
        super().__init__(loss, parameters)
        self._record = record
        self._seen: set[object] = set()
        self._graphs: dict[object, tuple[Batch, Work]] = {}

    def __call__(self, batch: Batch) -> torch.Tensor:
        shape = tuple(tensor.shape for tensor in batch.values())
        if shape not in self._graphs:
            if shape not in self._seen or len(self._graphs) == _MOST_GRAPHS:
                self._seen.add(shape)
                return super().__call__(batch)
            inputs = {name: tensor.to(self.device, copy=True) for name, tensor in batch.items()}
            self._graphs[shape] = (inputs, self.checked(inputs, lambda: self._record(partial(self._pass, inputs))))
        inputs, replay = self._graphs[shape]
        for name, tensor in batch.items():
            inputs[name].copy_(tensor, non_blocking=True)
        return replay()

    def _pass(self, inputs: Batch) -> torch.Tensor:
        loss = self.loss(inputs)
        found = torch.autograd.grad(loss, self.parameters, allow_unused=True, materialize_grads=True)
        torch._foreach_add_(self.gradients, found)
        return loss.detach()

    def close(self) -> None:
        self._graphs.clear()


class Compiled(Shortcut):
    """Compiled blocks. A large model otherwise waits for many small kernels."""

    name = "compiled blocks"

    def __init__(self, loss: Loss, parameters: Sequence[torch.Tensor], model: Any) -> None:
        super().__init__(loss, parameters)
        self._blocks = blocks_of(model)
        self._is_checked = False

    def __call__(self, batch: Batch) -> torch.Tensor:
        inputs = self.on_device(batch)
        if not self._is_checked:
            self.checked(inputs, partial(self._compile, inputs))
            self._is_checked = True
        try:
            return self.eagerly(inputs)
        except torch._dynamo.exc.TorchDynamoException as error:  # A later shape may be compiled anew.
            raise ShortcutError(str(error)) from None

    def _compile(self, inputs: Batch) -> Work:
        for block in self._blocks:
            block.compile(dynamic=True, options={"fallback_random": True})  # Dropout draws what it would eagerly.
        return partial(self.eagerly, inputs)

    def close(self) -> None:
        for block in self._blocks:
            block._compiled_call_impl = None
