"""Language modelling, scored by perplexity for each token.

An encoder-decoder reads the start of a window and continues it: the paper's LM-adaptation objective.
A decoder-only model predicts the whole window. An encoder fills in some tokens that were masked.
"""

import math
import random
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from registry.tasks.base import Example, Kind, Metric, Row
from registry.weights.tensor import Array

if TYPE_CHECKING:
    from registry.tasks.model import TaskModel
    from registry.tasks.runner import Runner

_MASKED_SHARE = 0.15


class LanguageModelling(Kind):
    """The text itself is the answer."""

    name = task_name = "lm"
    metric = Metric("perplexity", higher_is_better=False)
    checked_by = "perplexity"
    reads_the_end = for_encoders = True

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
    return model.runner.own_tokens([model.spec.prompt.partition("{text}")[0].rstrip()])[0]


def _windows(model: "TaskModel", rows: Sequence[Row]) -> list[tuple[int, Example]]:
    runner, spec = model
    prompt, size, windows = _prompt(model), spec.input_tokens + spec.target_tokens, []
    size = min(size, (runner.head_tokens or 1 << 20) - len(runner.framed(prompt))) if runner.masked else size
    for row, ids in enumerate(runner.tokens([row["text"] for row in rows])):
        for window in (ids[start : start + size] for start in range(0, len(ids), size)):
            # A short window is divided in the same proportion as a full one.
            given = min(-(-len(window) * spec.input_tokens // size), len(window) - 1) if runner.seq2seq else 0
            if runner.masked:
                windows.append((row, _masked(runner, prompt, window)))
            elif given or not runner.seq2seq:
                windows.append((row, Example(runner.framed(prompt + window[:given]), window[given:])))
    return windows


def _masked(runner: "Runner", prompt: list[int], window: list[int]) -> Example:
    """Which tokens are hidden follows from the window, so that every model is asked the same."""
    places = random.Random(str(window)).sample(range(len(window)), math.ceil(_MASKED_SHARE * len(window)))
    shown = prompt + [runner.mask_token if place in places else token for place, token in enumerate(window)]
    hidden = [token for token, seen in zip(prompt + window, shown, strict=True) if seen == runner.mask_token]
    return Example(runner.framed(shown), hidden)


KIND = LanguageModelling()
