"""What a model saw and said on held-out rows of its own period, to compare later text with."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from xxhash import xxh3_64_intdigest

from registry.interface import Array, quietly
from registry.tasks import Row, classification
from registry.values.documents import Value
from registry.values.manifest import TaskSpec

if TYPE_CHECKING:
    from registry.tasks.runner import Runner

ROWS = 600
_BUCKETS = 256
_TEMPERATURES = np.geomspace(0.2, 10, 60)


class Profile(Value):
    """A summary of some rows, from which no text can be read back."""

    rows: int
    words: tuple[float, ...]
    """The mean of the texts' word vectors."""
    accuracy: float | None = None
    """In percent. This and the rest are for classifiers."""
    temperature: float = 1
    """What the logits are divided by, so that confidence matches accuracy."""
    confidence: float = 0
    """The mean probability of the chosen label at that temperature, in percent."""
    shares: dict[str, float] = {}  # noqa: RUF012
    """How often each label was chosen, in percent."""


def profile_of(runner: "Runner", spec: TaskSpec, rows: Sequence[Row], temperature: float | None = None) -> Profile:
    """Summarise a model on some rows.

    With labels, that includes its accuracy, and a temperature unless one is given.
    """
    import torch

    texts = [row["text"] for row in rows]
    words = np.array(list(map(_word_vector, texts))).mean(0).round(5)
    plain = Profile(rows=len(rows), words=tuple(words.tolist()))
    if spec.kind != "classification":
        return plain
    with torch.no_grad(), quietly():
        logs = classification.log_probabilities(runner, spec, texts)
    labels, chosen, accuracy = classification.labels_of(runner, spec), logs.argmax(1), None
    if "label" in rows[0]:
        gold = classification.numbered(labels, rows)
        # One wrong row is assumed beyond those seen. A flawless sample would otherwise make every answer certain.
        truth = (len(gold) * np.eye(len(labels))[gold] + 2 / len(labels)) / (len(gold) + 2)
        temperature = temperature or float(max(_TEMPERATURES, key=lambda t: (truth * _tempered(logs, t)).sum()))
        accuracy = float(100 * np.mean(chosen == gold))
    return Profile(
        **plain.model_dump(include={"rows", "words"}),
        accuracy=accuracy,
        temperature=temperature or 1,
        confidence=float(100 * np.exp(_tempered(logs, temperature or 1).max(1)).mean()),
        shares={label: float(100 * np.mean(chosen == number)) for number, label in enumerate(labels)},
    )


def text_distance(first: Profile, second: Profile) -> float:
    """How far apart the two mean texts are, as a share of how far the first's texts lie from their own mean.

    What two samples of the same text would differ by is taken off, so few rows do not look like movement.
    """
    spreads = [(1 - float(np.dot(p.words, p.words))) * p.rows / max(p.rows - 1, 1) for p in (first, second)]
    squared = (
        np.square(np.subtract(first.words, second.words)).sum() - spreads[0] / first.rows - spreads[1] / second.rows
    )
    return float(np.sqrt(max(squared, 0) / max(spreads[0], 1e-6)))


def _word_vector(text: str) -> Array:
    """The text's distinct words, hashed into a few signed buckets, at length 1."""
    vector = np.zeros(_BUCKETS)
    for word in set(re.findall(r"\w+", text[:4000].lower())) or {""}:
        code = xxh3_64_intdigest(word.encode())
        vector[code % _BUCKETS] += 1 if code >> 63 else -1
    return np.asarray(vector / (np.linalg.norm(vector) or 1))


def _tempered(logs: Array, temperature: float) -> Array:
    return np.asarray(logs / temperature - np.logaddexp.reduce(logs / temperature, axis=1, keepdims=True))
