"""What a classifier says of some rows, and how their words differ from other rows'."""

import math
import re
from collections.abc import Mapping, Sequence

import numpy as np
from xxhash import xxh3_64_intdigest

from pipelines.data.samples import Sample
from pipelines.scoring.series import SeriesScorer, Terms
from registry.tasks.base import Row
from registry.tasks.labelled import Labelled, correct, tally
from registry.tasks.readability import UNSPACED
from registry.values.lineage import Profile, calibration_of
from registry.weights.tensor import Array

WORD = re.compile(rf"[{UNSPACED}]|[^\W{UNSPACED}]+")
_BUCKETS = 256
_TEMPERATURES = np.geomspace(0.2, 10, 60)


def profile_of(study: SeriesScorer, terms: Terms, samples: Sequence[Sample], temperature: float = 1) -> Profile:
    """Sum up a classifier on some rows. If they have labels, that includes its accuracy and its own temperature."""
    kind = study.kind
    assert isinstance(kind, Labelled)
    rows = [row for sample in samples for row in sample.rows]
    labels = study.labels(terms)
    logits = np.concatenate([study.logits(terms, sample) for sample in samples])
    chosen = kind.chosen(logits)
    measured = {}
    if "label" in rows[0]:
        truth = kind.truth(labels, rows)
        # One wrong row is assumed beyond those seen. A flawless sample would otherwise make every answer certain.
        blurred = (len(truth) * truth[:, : len(labels)] + 2 / len(labels)) / (len(truth) + 2)
        temperature = max(_TEMPERATURES, key=lambda t: kind.log_likelihood(logits / t, blurred).sum())
        right = correct(tally(truth, chosen))
        measured = {
            "accuracy": 100 * right.mean(),
            "agreement": _agreement(kind.probabilities(logits), truth[:, : len(labels)]),
            "calibration": calibration_of(kind.confidence(logits).tolist(), right.tolist()),
        }
    return Profile(
        rows=len(rows),
        temperature=temperature,
        confidence=100 * kind.confidence(logits / temperature).mean(),
        shares=dict(zip(labels, (100 * chosen.mean(0)).tolist(), strict=True)),
        **measured,
    )


def _agreement(probabilities: Array, truth: Array) -> float:
    """How far the probability of the true labels lies above that of the same labels dealt out at random.

    Times the root of the number of rows, it is the z-score of that permutation test. With two labels it is their
    correlation.
    """
    said = probabilities - probabilities.mean(0)
    true = truth - truth.mean(0)
    return float((said * true).sum() / max(np.sqrt(((said.T @ said) * (true.T @ true)).sum()), 1e-12))


def words_in(text: str) -> list[str]:
    """A text's distinct words."""
    return list(dict.fromkeys(WORD.findall(text[:4000].lower())))


def clear_changes(
    before: Mapping[str, float], earlier: int, after: Mapping[str, float], later: int, errors: float
) -> dict[str, float]:
    """The percentages, of `earlier` and `later` rows, that changed by so many standard errors, the clearest first."""

    def surprise(name: str) -> float:
        mean = (before[name] * earlier + after[name] * later) / (earlier + later)
        return abs(after[name] - before[name]) / math.sqrt((mean * (100 - mean) + 1) * (1 / earlier + 1 / later))

    clear = sorted((name for name in after if surprise(name) > errors), key=surprise, reverse=True)
    return {name: after[name] - before[name] for name in clear}


def text_distance(first: Sequence[Row], second: Sequence[Row]) -> float:
    """How far apart two samples' mean texts are, as a share of how far the first's texts lie from their own mean.

    What two samples of the same text would differ by is taken off, so few rows do not look like movement.
    """
    means = [np.mean([_word_vector(row["text"]) for row in rows], 0) for rows in (first, second)]
    spreads = [(1 - mean @ mean) * n / max(n - 1, 1) for mean, n in zip(means, (len(first), len(second)), strict=True)]
    squared = np.square(means[0] - means[1]).sum() - spreads[0] / len(first) - spreads[1] / len(second)
    return float(np.sqrt(max(squared, 0) / max(spreads[0], 1e-6)))


def _word_vector(text: str) -> Array:
    """The text's distinct words, hashed into a few signed buckets, at length 1."""
    vector = np.zeros(_BUCKETS)
    for word in words_in(text) or [""]:
        code = xxh3_64_intdigest(word.encode())
        vector[code % _BUCKETS] += 1 if code >> 63 else -1
    return np.asarray(vector / (np.linalg.norm(vector) or 1))
