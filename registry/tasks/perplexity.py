"""What the kinds that are scored by perplexity share."""

from abc import abstractmethod
from collections.abc import Sequence

import numpy as np

from registry.tasks.base import Kind, Metric, Row
from registry.tasks.examples import Example
from registry.tasks.prompted import PromptedModel
from registry.weights.tensor import Array


class ScoredByPerplexity(Kind):
    """A kind whose counts are each row's negative log-likelihood and its number of tokens."""

    metric = Metric("perplexity", higher_is_better=False)
    checked_by = "perplexity"

    @abstractmethod
    def examples_of(self, model: PromptedModel, rows: Sequence[Row]) -> list[list[Example]]:
        """The examples of each row."""

    def examples(self, model: PromptedModel, rows: Sequence[Row]) -> list[Example]:
        return [example for own in self.examples_of(model, rows) for example in own]

    def measure(self, model: PromptedModel, rows: Sequence[Row]) -> dict[str, Array]:
        numbered = [(row, example) for row, own in enumerate(self.examples_of(model, rows)) for example in own]
        counts = np.zeros((len(rows), 2))

        def work(batch: list[int]) -> None:
            losses = self.losses(model, [numbered[number][1] for number in batch])
            for number, loss in zip(batch, losses.tolist(), strict=True):
                row, example = numbered[number]
                counts[row] += (loss, len(example.scored))

        model.runner.in_passes([example.length for _, example in numbered], work)
        return {"counts": counts}

    def score(self, totals: Array) -> Array:
        return np.asarray(np.exp(totals[..., 0] / totals[..., 1]))
