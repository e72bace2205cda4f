"""Language modelling, scored by perplexity for each token.

An encoder-decoder reads the start of a window and continues it: the paper's LM-adaptation objective.
A decoder-only model predicts the whole window.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from registry.tasks import Metric, Row
from registry.values.manifest import TaskSpec
from registry.weights.tensor import Array

if TYPE_CHECKING:
    from registry.tasks.runner import Example, Runner

METRIC = Metric("perplexity", higher_is_better=False)
ANSWER = None


def examples(runner: "Runner", spec: TaskSpec, rows: Sequence[Row]) -> list["Example"]:
    """Each window of each text."""
    return [example for _, example in _windows(runner, spec, rows)]


def predict(runner: "Runner", spec: TaskSpec, texts: Sequence[str]) -> list[str]:
    """A continuation of each text."""
    prompt = _prompt(runner, spec)
    ends = runner.tokens([text[-32 * spec.input_tokens :] for text in texts])
    return runner.generate([runner.framed(prompt + ids[-spec.input_tokens :]) for ids in ends], spec.target_tokens)


def measure(runner: "Runner", spec: TaskSpec, rows: Sequence[Row]) -> Array:
    """For each row: its negative log-likelihood, and its tokens."""
    windows = _windows(runner, spec, rows)
    counts = np.zeros((len(rows), 2))

    def work(batch: list[int]) -> None:
        likelihoods = runner.log_likelihoods([windows[number][1] for number in batch])
        for number, likelihood in zip(batch, likelihoods.tolist(), strict=True):
            row, example = windows[number]
            counts[row] += (-likelihood, len(example.target))

    runner.in_passes([example.length for _, example in windows], work)
    return counts


def score(totals: Array) -> Array:
    """Perplexity, from summed counts."""
    return np.asarray(np.exp(totals[..., 0] / totals[..., 1]))


def _prompt(runner: "Runner", spec: TaskSpec) -> list[int]:
    return runner.tokens([spec.prompt.partition("{text}")[0].rstrip()])[0]


def _windows(runner: "Runner", spec: TaskSpec, rows: Sequence[Row]) -> list[tuple[int, "Example"]]:
    from registry.tasks.runner import Example

    prompt, size, windows = _prompt(runner, spec), spec.input_tokens + spec.target_tokens, []
    for row, ids in enumerate(runner.tokens([row["text"] for row in rows])):
        for window in (ids[start : start + size] for start in range(0, len(ids), size)):
            # A short window is divided in the same proportion as a full one.
            given = min(-(-len(window) * spec.input_tokens // size), len(window) - 1) if runner.seq2seq else 0
            if given or not runner.seq2seq:
                windows.append((row, Example(runner.framed(prompt + window[:given]), window[given:])))
    return windows
