"""Summarisation, scored by ROUGE-L."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from registry.tasks import Metric, Row
from registry.values.manifest import TaskSpec
from registry.weights.tensor import Array

if TYPE_CHECKING:
    from registry.tasks.runner import Example, Runner

METRIC = Metric("rouge_l", higher_is_better=True)
ANSWER = "summary"


def examples(runner: "Runner", spec: TaskSpec, rows: Sequence[Row]) -> list["Example"]:
    """Each text with its summary."""
    from registry.tasks.runner import Example

    sources = runner.sources(spec.prompt, [row["text"] for row in rows], spec.input_tokens)
    targets = runner.targets(spec.prompt, [row["summary"] for row in rows], spec.target_tokens)
    return list(map(Example, sources, targets))


def predict(runner: "Runner", spec: TaskSpec, texts: Sequence[str]) -> list[str]:
    """A summary of each text."""
    return runner.generate(runner.sources(spec.prompt, texts, spec.input_tokens), spec.target_tokens)


def measure(runner: "Runner", spec: TaskSpec, rows: Sequence[Row]) -> Array:
    """For each row: its ROUGE-L F-measure, and 1."""
    from rouge_score.rouge_scorer import RougeScorer

    scorer = RougeScorer(["rougeL"], use_stemmer=True)
    pairs = zip(rows, predict(runner, spec, [row["text"] for row in rows]), strict=True)
    return np.array([(scorer.score(row["summary"], summary)["rougeL"].fmeasure, 1) for row, summary in pairs])


def score(totals: Array) -> Array:
    """The mean, in percent."""
    return np.asarray(100 * totals[..., 0] / totals[..., 1])
