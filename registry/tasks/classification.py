"""Classification: one label for each text.

A model without a classification head gives the label that it finds likeliest. Unlike free generation,
this cannot answer with something that is no label.
"""

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from registry.errors import InputError, some, warn
from registry.tasks.base import Row
from registry.tasks.examples import Example
from registry.tasks.labelled import Labelled
from registry.tasks.prompted import PromptedModel
from registry.weights.tensor import Array

if TYPE_CHECKING:
    import torch

    from registry.tasks.encoded import Encoded


class Classification(Labelled):
    """One label for each text."""

    name = "classification"
    problem_type = "single_label_classification"
    baseline_name = "commonest label"
    card_scores = "numpy.exp(logits - numpy.logaddexp.reduce(logits, 1, keepdims=True))"
    card_answer = 'scores[0]["label"]'

    def examples(self, model: PromptedModel, rows: Sequence[Row]) -> list[Example]:
        """Each text with its label: as tokens, or for a head, as the number of its output."""
        labels = model.spec.labels
        sources = model.sources([row["text"] for row in rows])
        answers = [[number] for number in range(len(labels))] if model.runner.has_classifier else _as_tokens(model)
        return list(map(Example, sources, (answers[n] for n in self.truth(labels, rows).argmax(1))))

    def balanced(self, examples: list[Example], strength: float | bool) -> list[Example]:
        """Weigh the examples. With True, every label counts alike; otherwise a weight is `(rows + 5) ** -strength`.

        The five keep a long tail of labels with a row or two from taking over the loss.
        """
        counts = Counter(tuple(example.target) for example in examples)
        if strength is True:
            return [e._replace(weight=len(examples) / len(counts) / counts[tuple(e.target)]) for e in examples]
        weights = np.array([counts[tuple(example.target)] + 5.0 for example in examples]) ** -strength
        return [e._replace(weight=w) for e, w in zip(examples, (weights / weights.mean()).tolist(), strict=True)]

    def head_losses(self, logits: "torch.Tensor", targets: "torch.Tensor") -> "torch.Tensor":
        from torch.nn.functional import cross_entropy

        return cross_entropy(logits, targets[:, 0], reduction="none")

    def logits(self, model: PromptedModel, texts: "Encoded", prune: bool = False) -> Array:
        """Each label's logit, or without a head its log-likelihood. With `prune`, only the largest is exact."""
        from registry.tasks.label_scoring import likelihoods

        if model.runner.has_classifier:
            return super().logits(model, texts)
        return np.asarray(likelihoods(model.runner, texts.sources, _as_tokens(model), prune).cpu().numpy())

    def predict(self, model: PromptedModel, texts: Sequence[str]) -> list[str]:
        if model.spec.labels:
            return self.answers(model.spec.labels, self.chosen(self.logits(model, model.encoded(texts), prune=True)))
        warn("The vector records no labels, so it answers freely. To choose among some, add it again with --labels.")
        return model.generate(model.sources(texts))

    def measure(self, model: PromptedModel, rows: Sequence[Row], encoded: "Encoded") -> dict[str, Array]:
        found = self.measured(model.spec.labels, rows, self.logits(model, encoded, prune=True))
        return found if model.runner.has_classifier else {"counts": found["counts"]}

    def probabilities(self, logits: Array) -> Array:
        return np.asarray(np.exp(_log_softmax(logits)))

    def chosen(self, logits: Array) -> Array:
        return np.asarray(logits.argmax(1)[:, None] == np.arange(logits.shape[1]))

    def log_likelihood(self, logits: Array, truth: Array) -> Array:
        return np.asarray((truth * _log_softmax(logits)).sum(1))

    def baseline(self, truth: Array) -> Array:
        return np.asarray(self.chosen(truth.sum(0)[None])[0])


def _log_softmax(logits: Array) -> Array:
    return np.asarray(logits - np.logaddexp.reduce(logits.astype(np.float64), axis=1, keepdims=True))


def _as_tokens(model: PromptedModel) -> list[list[int]]:
    if len(labels := model.spec.labels) < 2:
        raise InputError("The vector records no labels. Add it again with --labels A,B.")
    answers = model.targets(labels)
    if alike := [label for label, answer in zip(labels, answers, strict=True) if answers.count(answer) > 1]:
        raise InputError(f"The tokenizer cannot tell the labels {some(alike)} apart. Map them to words that it knows.")
    return answers


KIND = Classification()
