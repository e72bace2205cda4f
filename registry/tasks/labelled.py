"""What the kinds that answer with labels share. They are scored by macro F1."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from registry.errors import InputError
from registry.tasks.base import Kind, Metric, Row
from registry.tasks.examples import Example
from registry.tasks.prompted import PromptedModel
from registry.values.labels import same_label
from registry.weights.tensor import Array

if TYPE_CHECKING:
    import torch

    from registry.tasks.encoded import Encoded
    from registry.tasks.runner import Batch, Runner


class Labelled(Kind):
    """A kind whose model gives a logit for each label.

    Its counts are a *tally*: for each row and label, whether that was rightly predicted, predicted, and true.
    """

    metric = Metric("macro_f1", higher_is_better=True)
    answer = "label"
    for_encoders = True
    checked_by = "accuracy"
    task_name = "classify"
    default_base = "ibm-granite/granite-embedding-small-english-r2"
    multilingual_base = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
    baseline_name: str
    """What a model has to beat, in a few words."""

    def check_labels(self, labels: Sequence[str]) -> None:
        if len(labels) == 1 or "" in labels or len({label.lower() for label in labels}) < len(labels):
            raise InputError(f"The labels {list(labels)!r:.200} are not two or more different words, as in left,right.")

    def logits(self, model: PromptedModel, texts: "Encoded") -> Array:
        """For each text, a row with each label's logit."""
        return texts.logits(model.runner)

    @abstractmethod
    def probabilities(self, logits: Array) -> Array:
        """What transformers' `pipeline` gives for these logits."""

    @abstractmethod
    def chosen(self, logits: Array) -> Array:
        """For each text and label, whether the label is given."""

    @abstractmethod
    def log_likelihood(self, logits: Array, truth: Array) -> Array:
        """For each text, the logarithm of the probability of that whole answer."""

    def confidence(self, logits: Array) -> Array:
        """For each text, the probability of the answer that is given."""
        return np.asarray(np.exp(self.log_likelihood(logits, self.chosen(logits))))

    @abstractmethod
    def baseline(self, truth: Array) -> Array:
        """The labels that one would give every text, knowing only these rows' true ones."""

    @abstractmethod
    def balanced(self, examples: list[Example], strength: float | bool) -> list[Example]:
        """The examples, weighted so that rare labels count for more. True is the greatest strength."""

    @abstractmethod
    def head_losses(self, logits: "torch.Tensor", targets: "torch.Tensor") -> "torch.Tensor":
        """Each example's loss, from a head's logits and a row with its target."""

    def losses(self, runner: "Runner", batch: "Batch") -> "torch.Tensor":
        if not runner.has_classifier:
            return super().losses(runner, batch)
        return self.head_losses(runner.head(batch).float(), batch["targets"])

    def predict(self, model: PromptedModel, texts: Sequence[str]) -> list[Any]:
        return self.predictions(model.spec.labels, self.chosen(self.logits(model, model.encoded(texts))))

    def predictions(self, labels: Sequence[str], marks: Array) -> list[Any]:
        """Each row's marked labels, as `predict` gives them."""
        return self.answers(labels, marks)

    def probabilities_for(self, model: PromptedModel, texts: Sequence[str]) -> Array:
        return self.probabilities(self.logits(model, model.encoded(texts)))

    def answers(self, labels: Sequence[str], marks: Array) -> list[str]:
        """Each row's marked labels, as text."""
        return [", ".join(sorted(labels[number] for number in np.flatnonzero(row).tolist())) for row in marks]

    def columns(self, labels: Sequence[str], rows: Sequence[Row]) -> list[str]:
        """The labels of a tally: the model's, then those that only the rows have."""
        known = set(map(same_label, labels))
        found = {row["label"] for row in rows}
        others = {same_label(label): label for answer in sorted(found) for label in self.cleaner.labels_in(answer)}
        return [*labels, *(label for key, label in others.items() if key not in known)]

    def truth(self, labels: Sequence[str], rows: Sequence[Row]) -> Array:
        """For each row and each of its `columns`, whether the row has that label."""
        columns = self.columns(labels, rows)
        numbers = {same_label(label): number for number, label in enumerate(columns)}
        marks = np.zeros((len(rows), len(columns)), bool)
        for mark, row in zip(marks, rows, strict=True):
            mark[[numbers[same_label(label)] for label in self.cleaner.labels_in(row["label"])]] = True
        return marks

    def measure(self, model: PromptedModel, rows: Sequence[Row], encoded: "Encoded") -> dict[str, Array]:
        return self.measured(model.spec.labels, rows, self.logits(model, encoded))

    def measured(self, labels: Sequence[str], rows: Sequence[Row], logits: Array) -> dict[str, Array]:
        """The `counts` that some `logits` give, and those logits."""
        return {"counts": tally(self.truth(labels, rows), self.chosen(logits)), "logits": logits}

    def score(self, totals: Array) -> Array:
        """Macro F1 in percent, over the labels that are true or predicted at least once."""
        right, said, true = np.split(totals, 3, axis=-1)
        return np.asarray(100 * (2 * right / np.maximum(said + true, 1)).sum(-1) / (said + true > 0).sum(-1))

    def corrected(self, draws: Array, counts: Array, random: np.random.Generator) -> Array:
        """Correct the draws for bias. With few rows a label, each resampling lowers macro F1.

        So the draws are centred on the score, then raised by an uncertain part of that bias. Labels with a single row
        add to it, since no resample shows what they hide. Each draw also has one more right and one more wrong row, at
        random weights, or a flawless sample would leave no doubt. `make bench ONLY=coverage` checks the constants.
        """
        true = parts_of(counts)[2].sum(0)
        labels = int(np.count_nonzero(true)) or 1
        own = draws[0]
        others = draws[1:]
        bias = own - others.mean() + 17 * np.count_nonzero(true == 1) / labels
        spread = (others - others.mean()) * (1 + min(labels / len(counts), 0.1))
        shift = bias * random.normal(0.8, 0.5, len(others))
        right, wrong = random.exponential(size=(2, len(others))) / len(counts)
        return np.append(own, (own + spread + shift + right * (100 - own) - wrong * own).clip(0, 100))

    def baseline_counts(self, counts: Array) -> Array:
        """The tally of the baseline on the rows of another tally."""
        truth = parts_of(counts)[2]
        return tally(truth, np.tile(self.baseline(truth), (len(truth), 1)))


def tally(truth: Array, said: Array) -> Array:
    """The counts of some answers. Labels beyond the width of either are never true, or never said."""
    width = max(truth.shape[1], said.shape[1])
    truth, said = (np.pad(marks, ((0, 0), (0, width - marks.shape[1]))).astype(np.uint8) for marks in (truth, said))
    return np.hstack([truth * said, said, truth])


def parts_of(counts: Array) -> list[Array]:
    """What a tally holds: the right, the predicted and the true labels."""
    return np.split(counts, 3, axis=-1)


def correct(counts: Array) -> Array:
    """For each row of a tally, whether its whole answer was right."""
    _, said, true = parts_of(counts)
    return np.asarray((said == true).all(1))


def distinct_answers(counts: Array) -> int:
    """How many different answers a tally has."""
    return len({row.tobytes() for row in parts_of(counts)[1]})
