"""Language modelling, scored by perplexity for each token.

An encoder-decoder reads the start of a window and continues it: the paper's LM-adaptation objective.
A decoder-only model predicts the whole window.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from registry.tasks.base import Example, Kind, Metric, Row
from registry.weights.tensor import Array

if TYPE_CHECKING:
    from registry.tasks.model import TaskModel


class LanguageModelling(Kind):
    """The text itself is the answer."""

    name = task_name = "lm"
    metric = Metric("perplexity", higher_is_better=False)
    checked_by = "perplexity"
    reads_the_end = True

    def examples(self, model: "TaskModel", rows: Sequence[Row]) -> list[Example]:
        """Each window of each text."""
        return [example for _, example in _windows(model, rows)]

    def predict(self, model: "TaskModel", texts: Sequence[str]) -> list[str]:
        """A continuation of each text."""
        (runner, spec), prompt = model, _prompt(model)
        ends = runner.tokens([text[-32 * spec.input_tokens :] for text in texts])
        return runner.generate([runner.framed(prompt + ids[-spec.input_tokens :]) for ids in ends], spec.target_tokens)

    def measure(self, model: "TaskModel", rows: Sequence[Row]) -> dict[str, Array]:
        """For each row: its negative log-likelihood, and its tokens."""
        windows, counts = _windows(model, rows), np.zeros((len(rows), 2))

        def work(batch: list[int]) -> None:
            losses = self.losses(model, [windows[number][1] for number in batch])
            for number, loss in zip(batch, losses.tolist(), strict=True):
                row, example = windows[number]
                counts[row] += (loss, len(example.target))

        model.runner.in_passes([example.length for _, example in windows], work)
        return {"counts": counts}

    def score(self, totals: Array) -> Array:
        return np.asarray(np.exp(totals[..., 0] / totals[..., 1]))


def _prompt(model: "TaskModel") -> list[int]:
    return model.runner.tokens([model.spec.prompt.partition("{text}")[0].rstrip()])[0]


def _windows(model: "TaskModel", rows: Sequence[Row]) -> list[tuple[int, Example]]:
    runner, spec = model
    prompt, size, windows = _prompt(model), spec.input_tokens + spec.target_tokens, []
    for row, ids in enumerate(runner.tokens([row["text"] for row in rows])):
        for window in (ids[start : start + size] for start in range(0, len(ids), size)):
            # A short window is divided in the same proportion as a full one.
            given = min(-(-len(window) * spec.input_tokens // size), len(window) - 1) if runner.seq2seq else 0
            if given or not runner.seq2seq:
                windows.append((row, Example(runner.framed(prompt + window[:given]), window[given:])))
    return windows


KIND = LanguageModelling()
