"""Summarisation, scored by ROUGE-L."""

import re
import unicodedata
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from registry.tasks.base import Kind, Metric, Row
from registry.tasks.examples import Example
from registry.tasks.prompted import PromptedModel
from registry.tasks.readability import UNSPACED
from registry.weights.tensor import Array

if TYPE_CHECKING:
    from registry.tasks.encoded import Encoded


class Summarization(Kind):
    """A summary of each text."""

    name = pipeline = "summarization"
    metric = Metric("rouge_l", higher_is_better=True)
    answer = "summary"
    task_name = "summarize"
    defaults = {"prompt": "summarize: "}
    imported = {"input_tokens": 512}

    def examples(self, model: PromptedModel, rows: Sequence[Row]) -> list[Example]:
        targets = model.targets([row["summary"] for row in rows], model.spec.target_tokens)
        return list(map(Example, model.sources([row["text"] for row in rows]), targets))

    def predict(self, model: PromptedModel, texts: Sequence[str]) -> list[str]:
        return model.generate(model.sources(texts))

    def measure(self, model: PromptedModel, rows: Sequence[Row], encoded: "Encoded") -> dict[str, Array]:
        return {"counts": rouge_counts(rows, model.generate(encoded.sources))}

    def score(self, totals: Array) -> Array:
        """The mean, in percent."""
        return np.asarray(100 * totals[..., 0] / totals[..., 1])


def rouge_counts(rows: Sequence[Row], answers: Sequence[str]) -> Array:
    """For each row: the ROUGE-L F-measure of its answer, and 1."""
    from rouge_score.rouge_scorer import RougeScorer

    scorer = RougeScorer(["rougeL"], tokenizer=_Words())
    pairs = zip(rows, answers, strict=True)
    return np.array([(scorer.score(row["summary"], answer)["rougeL"].fmeasure, 1) for row, answer in pairs])


class _Words:
    """The library's own words, stemmed, for a to z. It drops all other letters, which are kept here."""

    def __init__(self) -> None:
        from rouge_score.tokenizers import DefaultTokenizer

        self._plain = DefaultTokenizer(use_stemmer=True)

    def tokenize(self, text: str) -> list[str]:
        """A text's words. In scripts that are written without spaces, each character is a word."""
        folded = unicodedata.normalize("NFKC", text).casefold()
        spaced = re.sub(
            f"[{UNSPACED}]", r" \g<0> ", "".join(c if unicodedata.category(c)[0] in "LMN" else " " for c in folded)
        )
        return [
            token for word in spaced.split() for token in (self._plain.tokenize(word) if word.isascii() else [word])
        ]


KIND = Summarization()
