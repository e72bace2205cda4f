"""The gradients of a step, in passes that fit the device."""

from collections.abc import Sequence
from typing import Any

import torch

from pipelines.project.params import FloatName, Training
from pipelines.project.precision import autocast
from pipelines.training import graphs
from pipelines.training.devices import Devices, blocks_of, random_state, set_random_state
from pipelines.training.models import with_checkpointing
from pipelines.training.shortcuts import Compiled, Eager, Replayed, Shortcut, ShortcutError
from registry.errors import gist, say
from registry.tasks.collation import collated, cost
from registry.tasks.cutting import TOKENS_PER_PASS, batches
from registry.tasks.examples import Example
from registry.tasks.model import TaskModel
from registry.tasks.runner import LOGITS_AT_ONCE, Batch
from registry.weights.device import free_bytes, free_unused_memory

_PADDING_ON_CPU = 64
"""More tokens of padding than this cost a CPU more than another pass does."""
_BYTES_FOR_A_FEATURE = 5
"""What a token's activations take, for each input and output of a linear layer in 16 bits."""
_SAVED_BY_CHECKPOINTING = 8
_LARGE_MODEL = 3e9
"""From this many parameters on, a GPU no longer waits for Python, and graphs gain little."""
_WORK_THAT_REPAYS_COMPILING = 1.1e16
"""Parameters times tokens. Compiling a 7B model takes a minute, and 800 steps of 2,000 tokens win that back."""
_FIRST_LOSS_SCALE = 1024


class Passes:
    """Takes gradients. Running out of memory halves the passes, and then turns on checkpointing."""

    def __init__(self, model: TaskModel, training: Training, precision: FloatName, devices: Devices) -> None:
        self.model = model
        self.training = training
        self.precision = precision
        self.devices = devices
        self.scaler = torch.amp.GradScaler(devices.device.type, _FIRST_LOSS_SCALE, enabled=precision == "fp16")
        self._network = model.runner.model
        self._parameters = [parameter for parameter in self._network.parameters() if parameter.requires_grad]
        self._is_checkpointing = training.gradient_checkpointing
        self._takes_shortcuts = devices.takes_shortcuts
        self._expected_tokens = 0
        self.most_tokens = self._tokens_that_fit()
        self._take: Eager | None = None

    def expect(self, tokens: int) -> None:
        """Take note of how long the run is, before its first step."""
        self._expected_tokens = tokens

    def __call__(self, examples: Sequence[Example]) -> torch.Tensor:
        """Set the gradients to those of the examples' mean loss, times the scaler's scale.

        Returns this process's part of that loss, still on the device.
        """
        state = random_state(self.devices.device)
        while True:
            self._take = take = self._take or self._quickest()
            passes = self._own_passes(examples)
            try:
                return self._gradients(take, passes, sum(e.weight * e.scored_count for e in examples))
            except ShortcutError as error:
                assert isinstance(take, Shortcut)
                say(f"Training goes on without {take.name}: {gist(error)}")
                self._takes_shortcuts = False
                ran_out = False
            except torch.OutOfMemoryError:
                if not self._can_use_less_memory(passes):
                    raise
                ran_out = True
            self.close()
            free_unused_memory(self.devices.device)
            set_random_state(self.devices.device, state)
            if ran_out:
                self._use_less_memory(passes)

    def close(self) -> None:
        """Free the gradients and the graphs."""
        if self._take:
            self._take.close()
        self._take = None
        self._network.zero_grad()

    def batch(self, examples: Sequence[Example], total_weight: float) -> Batch:
        """A pass's tensors, with each example's share of the step's loss."""
        shares = torch.tensor([example.weight * self.devices.count / total_weight for example in examples])
        return collated(self.model.runner, examples, fixed=self.model.runner.never_waits) | {"shares": shares}

    def _gradients(self, take: Eager, passes: list[list[Example]], total_weight: float) -> torch.Tensor:
        if self._network.training != (mode := self.training.dropout or self._is_checkpointing):
            self._network.train(mode)
        if isinstance(take, Shortcut):
            torch._foreach_zero_(take.gradients)
        else:
            for parameter in self._parameters:
                parameter.grad = None
        losses = []
        for number, examples in enumerate(passes, 1):
            with self.devices.accumulating(last=number == len(passes)):
                losses.append(take(self.batch(examples, total_weight)))
        # Gradients are averaged over the processes, so each one's loss was multiplied by their number.
        total = torch.stack(losses).sum() / self.devices.count
        return total / self.scaler.scale(total.new_ones(())) if self.scaler.is_enabled() else total

    def _loss(self, batch: Batch) -> torch.Tensor:
        with autocast(self.precision, self.devices.device):
            loss = (batch["shares"] * self.model.kind.losses(self.model.runner, batch)).sum()
        return self.scaler.scale(loss)

    def _quickest(self) -> Eager:
        given = (self._loss, self._parameters)
        if not self._takes_shortcuts:
            return Eager(*given)
        if (size := self._network.num_parameters()) < _LARGE_MODEL:
            return Eager(*given) if self._is_checkpointing else Replayed(*given, graphs.Recorder())
        is_long = size * self._expected_tokens >= _WORK_THAT_REPAYS_COMPILING
        return Compiled(*given, self._network) if is_long else Eager(*given)

    def _can_use_less_memory(self, passes: list[list[Example]]) -> bool:
        """Whether another attempt can be smaller. Several processes would fall out of step."""
        can_checkpoint = self._network.supports_gradient_checkpointing and not self._is_checkpointing
        return self.devices.count == 1 and (can_checkpoint or max(map(len, passes)) > 1)

    def _use_less_memory(self, passes: list[list[Example]]) -> None:
        if sizes := [len(own) * max(map(self._cost, own)) for own in passes if len(own) > 1]:
            self.most_tokens = max(sizes) // 2
            say(f"The device ran out of memory, so a pass now has up to {self.most_tokens} tokens.")
            return
        say("The device ran out of memory, so activations are now computed again instead of kept.")
        with_checkpointing(self._network, self.training.dropout)
        self._is_checkpointing = True
        self.most_tokens = self._tokens_that_fit()

    def _tokens_that_fit(self) -> int:
        """The size of a pass. A user's setting is a ceiling, and on a CPU larger passes gain nothing."""
        ceiling = self.training.tokens_per_pass
        if self.devices.device.type == "cpu":
            return ceiling or TOKENS_PER_PASS
        optimiser = 16 * sum(parameter.numel() for parameter in self._parameters)
        free = free_bytes(self.devices.device) - optimiser // (self.devices.count if self.training.shard else 1)
        token = _BYTES_FOR_A_FEATURE * _features(self._network) * (2 if self.precision == "fp32" else 1)
        token //= _SAVED_BY_CHECKPOINTING if self._is_checkpointing else 1
        fitting = max((free - 16 * LOGITS_AT_ONCE) // token, 1)
        return self.devices.least(min(fitting, ceiling or fitting))

    def _cost(self, example: Example) -> int:
        return cost(self.model.runner, example, fixed=self.model.runner.never_waits)

    def _own_passes(self, examples: Sequence[Example]) -> list[list[Example]]:
        """This process's passes. All processes make as many, if need be on an example that counts for nothing."""
        shares = [self._passes(examples[number :: self.devices.count]) for number in range(self.devices.count)]
        own = shares[self.devices.number]
        return own + [[examples[0]._replace(weight=0)]] * (max(map(len, shares)) - len(own))

    def _passes(self, examples: Sequence[Example]) -> list[list[Example]]:
        """Accumulation exists to save memory, so a step's batches are joined for as long as they fit in one pass."""
        padding = None if self.model.runner.never_waits else _PADDING_ON_CPU
        groups = batches(list(map(self._cost, examples)), self.most_tokens, padding)
        return [[examples[number] for number in group] for group in groups]


def _features(model: Any) -> int:
    """The inputs and outputs of all the matrices in a model's blocks."""
    matrices = (p for block in blocks_of(model) or [model] for p in block.parameters() if p.dim() > 1)
    return sum(sum(matrix.shape[-2:]) for matrix in matrices if min(matrix.shape[-2:]) > 64) or 1
