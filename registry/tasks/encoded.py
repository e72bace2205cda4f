"""Rows as a model's tokens. They are made once, however many models meet them."""

from array import array
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from registry.tasks.collation import collated, cost
from registry.tasks.examples import Example
from registry.tasks.runner import Batch, Runner
from registry.weights.device import free_bytes
from registry.weights.tensor import Array

_RESERVED_BYTES = 4 << 30
"""Batches stay on a device while it has this much free."""


class Encoded:
    """Some rows' examples, and their batches on the device for as long as there is room."""

    def __init__(self, examples: Sequence[Example], rows: Sequence[int] = ()) -> None:
        self.examples = [example._replace(**_compact(example)) for example in examples]
        self.rows = rows
        """The row of each example, where a row may have several."""
        self._batches: dict[tuple[int, int], Batch] = {}

    @staticmethod
    def of(sources: Sequence[list[int]]) -> "Encoded":
        """Texts that have no targets."""
        return Encoded([Example(source, []) for source in sources])

    @property
    def sources(self) -> list[list[int]]:
        """What the model reads of each example."""
        return [list(example.source) for example in self.examples]

    @property
    def tokens(self) -> int:
        """The number of tokens in all."""
        return sum(example.length for example in self.examples)

    def outputs(self, runner: Runner, compute: Callable[[Batch], torch.Tensor], share: float = 1) -> Array:
        """What `compute` gives for each example, in float32. The host waits for the device only at the end."""
        order: list[int] = []
        found: list[torch.Tensor] = []

        def work(group: list[int]) -> None:
            key = (group[0], len(group))  # Groups are runs of one order.
            try:
                if not (batch := self._batches.get(key)):
                    batch = runner.on_device(collated(runner, [self.examples[number] for number in group]))
                    if free_bytes(runner.model.device) > _RESERVED_BYTES:
                        self._batches[key] = batch
                found.append(compute(batch))
            except torch.OutOfMemoryError:
                self._batches.clear()
                raise
            order.extend(group)

        runner.in_passes([cost(runner, example) for example in self.examples], work, share)
        return torch.cat(found).float().cpu().numpy()[np.argsort(order)] if found else np.zeros(0, np.float32)

    def logits(self, runner: Runner) -> Array:
        """The logits of a classification head, with a row for each example."""
        # A decoder's head finds the last token by the padding, so without a padding token it takes one text at a time.
        padded = getattr(runner.model.config.get_text_config(), "pad_token_id", None) is not None
        logits = self.outputs(runner, runner.head, share=padded).reshape(-1, runner.model.config.num_labels)
        runner.check_finite(np.isfinite(logits).all())
        return logits


def _compact(example: Example) -> dict[str, Any]:
    """A list takes nine times the memory of an array."""
    return {"source": array("i", example.source), "target": array("i", example.target)}
