"""What the kinds that are scored by perplexity share."""

from abc import abstractmethod
from collections.abc import Sequence
from itertools import chain
from typing import TYPE_CHECKING

import numpy as np

from registry.tasks.base import Kind, Metric, Row
from registry.tasks.examples import Example
from registry.tasks.prompted import PromptedModel
from registry.weights.tensor import Array

if TYPE_CHECKING:
    from registry.tasks.encoded import Encoded


class ScoredByPerplexity(Kind):
    """A kind whose counts are each row's negative log-likelihood and its number of tokens."""

    metric = Metric("perplexity", higher_is_better=False)
    checked_by = "perplexity"

    @abstractmethod
    def examples_of(self, model: PromptedModel, rows: Sequence[Row]) -> list[list[Example]]:
        """The examples of each row."""

    def examples(self, model: PromptedModel, rows: Sequence[Row]) -> list[Example]:
        return [example for own in self.examples_of(model, rows) for example in own]

    def encoded(self, model: PromptedModel, rows: Sequence[Row]) -> "Encoded":
        from registry.tasks.encoded import Encoded

        examples = self.examples_of(model, rows)
        return Encoded(list(chain(*examples)), [row for row, own in enumerate(examples) for _ in own])

    def measure(self, model: PromptedModel, rows: Sequence[Row], encoded: "Encoded") -> dict[str, Array]:
        losses = encoded.outputs(model.runner, model.runner.losses)
        # In a wider type only a ruined sum overflows, and a sweep may try one.
        model.runner.check_finite(np.isfinite(losses).all() or str(model.runner.model.dtype) != "torch.float16")
        tokens = [example.scored_count for example in encoded.examples]
        counts = np.zeros((len(rows), 2))
        np.add.at(counts, np.array(encoded.rows, int), np.column_stack([losses, tokens]))
        return {"counts": counts}

    def score(self, totals: Array) -> Array:
        return np.asarray(np.exp(totals[..., 0] / totals[..., 1]))
