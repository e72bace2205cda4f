"""Multi-label classification: any number of labels for each text, each given if its probability is over one half."""

import ast
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import compress
from typing import TYPE_CHECKING, Any

import numpy as np

from registry.data.tables.fields import Cleaner, is_null, items_in, text_in
from registry.tasks.base import Row
from registry.tasks.examples import Example
from registry.tasks.labelled import Labelled
from registry.tasks.prompted import PromptedModel
from registry.weights.tensor import Array

if TYPE_CHECKING:
    import torch


_FLAGS = dict.fromkeys(("1", "1.0", "true", "yes", "y", "x"), True) | dict.fromkeys(
    ("0", "0.0", "false", "no", "n", ""), False
)
_SEPARATORS = (r"[;|]", r"(?<=\w)#(?=\w)", ",")
"""A cell is split at the first of these that it holds."""


class LabelSets(Cleaner):
    """Reads a row's labels from a list, a delimited cell, or a column for each, and keeps them as a JSON array."""

    @staticmethod
    def labels_in(answer: str) -> list[str]:
        return list(json.loads(answer)) if answer else []

    @staticmethod
    def joined(labels: Iterable[str]) -> str:
        return json.dumps(sorted(set(labels)), ensure_ascii=False)

    def label_texts(self, cells: list[Any]) -> Sequence[str | None]:
        return [found if not isinstance(found, list) else json.dumps(found) for found in map(_labels_of, cells)]

    def spellings(self, text: str) -> list[str]:
        return [Cleaner.spellings(self, label)[0] for label in json.loads(text)]

    def answer(self, text: str) -> str:
        """A label that is not the task's is left out, and its row is kept."""
        return self.joined(filter(None, map(self.word, self.spellings(text))))


def _labels_of(cell: Any) -> list[str] | str | None:
    """A cell's labels. It is an empty string if the cell is blank, and None if it cannot be read."""
    if isinstance(cell, dict):
        texts = {str(name).strip(): text_in(flag) for name, flag in cell.items()}
        flags = {name: _FLAGS.get(str(text).lower()) for name, text in texts.items()}
        return None if None in flags.values() else [n for n in flags if flags[n]] if any(texts.values()) else ""
    if (items := items_in(cell)) is None:
        if not (text := text_in(cell)) or is_null(text):
            return text and ""
        if text.startswith("["):  # As pandas writes a list, or an array, into a CSV.
            with suppress(ValueError, SyntaxError, MemoryError, RecursionError):
                return _labels_of(list(ast.literal_eval(re.sub(r"'\s+'", "', '", text))))
        items = next((parts for mark in _SEPARATORS if len(parts := re.split(mark, text)) > 1), [text])
    labels = list(map(text_in, items))
    return None if None in labels else list(filter(None, labels))


class MultiLabel(Labelled):
    """Any number of labels for each text. A target has, for each label, 0 or how much its presence counts."""

    name = "multilabel"
    cleaner = LabelSets
    problem_type = "multi_label_classification"
    generative = False
    answers_with_lists = True
    baseline_name = "choice of every label"
    card_scores = "1 / (1 + numpy.exp(-logits))"
    card_answer = 'sorted(s["label"] for s in scores if s["score"] > 0.5)'

    def suits(self, cells: Mapping[str, Sequence[Any]]) -> bool:
        return any(isinstance(cell, dict) or len(items_in(cell) or ()) > 1 for cell in cells["label"])

    def examples(self, model: PromptedModel, rows: Sequence[Row]) -> list[Example]:
        targets = self.truth(model.spec.labels, rows).astype(int).tolist()
        return list(map(Example, model.sources([row["text"] for row in rows]), targets))

    def balanced(self, examples: list[Example], strength: float | bool) -> list[Example]:
        """A label's presence counts by the root of its odds against, so that a rare one can reach one half."""
        targets = np.array([example.target for example in examples])
        present = targets.sum(0)
        counts = np.sqrt((len(targets) - present) / np.maximum(present, 1)).round().clip(1).astype(int)
        return [e._replace(target=row) for e, row in zip(examples, (targets * counts).tolist(), strict=True)]

    def head_losses(self, logits: "torch.Tensor", targets: "torch.Tensor") -> "torch.Tensor":
        from torch.nn.functional import binary_cross_entropy_with_logits

        counts = targets.to(logits.dtype)
        return binary_cross_entropy_with_logits(logits, counts.clip(max=1), counts.clip(min=1), reduction="none").sum(1)

    def predictions(self, labels: Sequence[str], marks: Array) -> list[list[str]]:
        return [sorted(compress(labels, row)) for row in marks]

    def probabilities(self, logits: Array) -> Array:
        return np.asarray(np.exp(-np.logaddexp(0, -logits.astype(np.float64))))

    def chosen(self, logits: Array) -> Array:
        return logits > 0

    def log_likelihood(self, logits: Array, truth: Array) -> Array:
        return np.asarray((truth * logits - np.logaddexp(0, logits)).sum(1))

    def baseline(self, truth: Array) -> Array:
        """No other fixed answer has a higher macro F1."""
        return np.asarray(truth.any(0))


KIND = MultiLabel()
