"""What a model saw and said on held-out rows of its own period, to compare later text with."""

import re
from collections.abc import Sequence

import numpy as np
from xxhash import xxh3_64_intdigest

from pipelines.data.samples import Sample
from pipelines.scoring.series import SeriesScorer, Terms
from registry.tasks.labelled import Labelled, correct, tally
from registry.values.lineage import Profile
from registry.weights.tensor import Array

_BUCKETS = 256
_TEMPERATURES = np.geomspace(0.2, 10, 60)


def profile_of(
    study: SeriesScorer, terms: Terms, samples: Sequence[Sample], temperature: float | None = None
) -> Profile:
    """Summarise a model on some rows. With labels, that includes its accuracy, and by default a temperature."""
    rows, kind, labels = [row for sample in samples for row in sample.rows], study.kind, study.spec.labels
    plain = Profile(rows=len(rows), words=np.mean([_word_vector(row["text"]) for row in rows], 0).round(5).tolist())
    if not isinstance(kind, Labelled):
        return plain
    logits = np.concatenate([study.logits(terms, sample) for sample in samples])
    chosen, accuracy = kind.chosen(logits), None
    if "label" in rows[0]:
        truth = kind.truth(labels, rows)
        # One wrong row is assumed beyond those seen. A flawless sample would otherwise make every answer certain.
        blurred = (len(rows) * truth[:, : len(labels)] + 2 / len(labels)) / (len(rows) + 2)
        temperature = temperature or max(_TEMPERATURES, key=lambda t: kind.log_likelihood(logits / t, blurred).sum())
        accuracy = float(100 * correct(tally(truth, chosen)).mean())
    return Profile(
        **plain.model_dump(include={"rows", "words"}),
        accuracy=accuracy,
        temperature=temperature or 1,
        confidence=float(100 * np.exp(kind.log_likelihood(logits / (temperature or 1), chosen)).mean()),
        shares=dict(zip(labels, (100 * chosen.mean(0)).tolist(), strict=True)),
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
