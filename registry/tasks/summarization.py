"""Summarisation, scored by ROUGE-L."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from registry.tasks.base import Example, Kind, Metric, Row
from registry.weights.tensor import Array

if TYPE_CHECKING:
    from registry.tasks.model import TaskModel


class Summarization(Kind):
    """A summary of each text."""

    name = pipeline = "summarization"
    metric = Metric("rouge_l", higher_is_better=True)
    answer = "summary"
    task_name = "summarize"
    defaults = {"prompt": "summarize: "}
    imported_tokens = 512

    def examples(self, model: "TaskModel", rows: Sequence[Row]) -> list[Example]:
        targets = model.runner.targets(model.spec.prompt, [row["summary"] for row in rows], model.spec.target_tokens)
        return list(map(Example, model.sources([row["text"] for row in rows]), targets))

    def predict(self, model: "TaskModel", texts: Sequence[str]) -> list[str]:
        return model.runner.generate(model.sources(texts), model.spec.target_tokens)

    def measure(self, model: "TaskModel", rows: Sequence[Row]) -> dict[str, Array]:
        """For each row: its ROUGE-L F-measure, and 1."""
        from rouge_score.rouge_scorer import RougeScorer

        scorer = RougeScorer(["rougeL"], use_stemmer=True)
        pairs = zip(rows, self.predict(model, [row["text"] for row in rows]), strict=True)
        return {"counts": np.array([(scorer.score(row["summary"], text)["rougeL"].fmeasure, 1) for row, text in pairs])}

    def score(self, totals: Array) -> Array:
        """The mean, in percent."""
        return np.asarray(100 * totals[..., 0] / totals[..., 1])


KIND = Summarization()
