"""What a classifier said of held-out rows of its own period. Staleness and abstention are judged against that."""

from base64 import b64decode, b64encode
from collections.abc import Mapping, Sequence
from typing import ClassVar, NamedTuple

import numpy as np

from registry.errors import InputError, warn
from registry.tasks.labelled import Labelled, correct, tally
from registry.values.documents import RECORD_LIMIT, Document, Value
from registry.values.labels import LabelMap, same_label
from registry.weights.merge.heads import relabelled
from registry.weights.tensor import Array

_BELOW = 2.0
"""A label that a model lacks gets a logit this far below its lowest, and below zero."""


class Outputs(Value):
    """One model's logits."""

    weights: dict[str, float]
    """The model, as the weight of each period."""
    labels: tuple[str, ...]
    packed: str
    """A row of float32 for each held-out text, then for each unlabelled one, in base 64."""

    @staticmethod
    def of(weights: Mapping[str, float], labels: Sequence[str], logits: Array) -> "Outputs":
        """From an array with a column for each label."""
        packed = b64encode(logits.astype("<f4").tobytes()).decode()
        return Outputs(weights=dict(weights), labels=tuple(labels), packed=packed)

    def logits(self, labels: Sequence[str], changes: LabelMap) -> Array:
        """With a column for each of these labels, which are named as they are after the changes."""
        own = np.frombuffer(b64decode(self.packed), "<f4").reshape(-1, len(self.labels))
        columns = relabelled(own.T, self.labels, changes, constant=True)
        never = own.min(1, initial=0) - _BELOW
        return np.array([columns.get(same_label(label), never) for label in labels]).T


class Reference(Document):
    """A version's held-out rows, without their texts."""

    limit: ClassVar[int] = RECORD_LIMIT
    answers: tuple[tuple[str, ...], ...] = ()
    """The true labels of each."""
    outputs: tuple[Outputs, ...] = ()
    """Of the vector alone, and of the model for the period after it."""
    texts: int
    words: dict[str, int]
    """In how many of the `texts` each of the commoner words occurs, by its hash."""


class HeldOut(NamedTuple):
    """A model's logits for some held-out rows, with their true labels, and its logits for unlabelled ones."""

    logits: Array
    truth: Array
    """A column for each of the model's labels, and one for any other."""
    unlabelled: Array

    @staticmethod
    def of(reference: Reference, weights: Mapping[str, float], labels: Sequence[str], changes: LabelMap) -> "HeldOut":
        """By the outputs of the model that is most like one with these weights."""

        def distance(outputs: Outputs) -> float:
            return sum(abs(weights.get(p, 0) - outputs.weights.get(p, 0)) for p in {*weights, *outputs.weights})

        logits, count = min(reference.outputs, key=distance).logits(labels, changes), len(reference.answers)
        columns, truth = {same_label(x): n for n, x in enumerate(labels)}, np.zeros((count, len(labels) + 1), bool)
        for marks, answer in zip(truth, reference.answers, strict=True):
            marks[[columns.get(same_label(label), -1) for label in changes.present(answer)]] = True
        wanted = np.array([bool(changes.present(answer) or not answer) for answer in reference.answers], bool)
        return HeldOut(logits[:count][wanted], truth[wanted], logits[count:])


def confidence(kind: Labelled, logits: Array) -> Array:
    """For each text, the probability of the answer that is given."""
    return np.asarray(np.exp(kind.log_likelihood(logits, kind.chosen(logits))))


def threshold_for(kind: Labelled, held_out: HeldOut, min_accuracy: float) -> float:
    """The least confidence at which the answers given were right often enough, with a standard error to spare."""
    sure = confidence(kind, held_out.logits)
    order = np.argsort(-sure)
    given = np.arange(1, len(sure) + 1)
    share = np.cumsum(correct(tally(held_out.truth, kind.chosen(held_out.logits)))[order]) / given
    # Wilson's bound, which still doubts a few rows that are all right.
    least = (share + 0.5 / given - np.sqrt(share * (1 - share) / given + 0.25 / given**2)) / (1 + 1 / given)
    if (enough := np.flatnonzero(least >= min_accuracy)).size:
        return float(sure[order[enough[-1]]])
    warn(
        f"No text is answered: {len(sure)} held-out rows show no confidence at which the accuracy is {min_accuracy:g}. "
        f"The most that they show is {least.max(initial=0):.2f}."
    )
    return float("inf")


def check_accuracy(min_accuracy: object) -> float:
    """The accuracy that a user asked for."""
    if not isinstance(min_accuracy, int | float) or not 0 < min_accuracy < 1:
        raise InputError(f"The least accuracy is {min_accuracy!r:.40}. Give a share between 0 and 1, such as 0.95.")
    return min_accuracy
