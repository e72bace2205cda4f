"""What a model saw and said on held-out rows of its own period, to compare later text with."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from pipelines.data.samples import Sample
from pipelines.scoring.series import SeriesScorer, Terms
from registry.tasks.labelled import Labelled, correct, tally
from registry.tasks.reference import Outputs, Reference, confidence
from registry.values.lineage import Profile
from registry.weights.tensor import Array

_BUCKETS, _WORDS = 256, 3000
_TEMPERATURES = np.geomspace(0.2, 10, 60)


def profile_of(
    study: SeriesScorer, terms: Terms, samples: Sequence[Sample], temperature: float | None = None
) -> Profile:
    """Summarise a model on some rows. With labels, that includes its accuracy, and by default a temperature."""
    rows, kind = [row for sample in samples for row in sample.rows], study.kind
    plain = Profile(rows=len(rows), words=np.mean([_word_vector(row["text"]) for row in rows], 0).round(5).tolist())
    if not isinstance(kind, Labelled):
        return plain
    logits, labels = np.concatenate([study.logits(terms, sample) for sample in samples]), study.labels(terms)
    truth = kind.truth(labels, rows) if "label" in rows[0] else None
    return plain.model_copy(update=answers_of(kind, labels, logits, truth, temperature))


def answers_of(
    kind: Labelled, labels: Sequence[str], logits: Array, truth: Array | None, temperature: float | None = None
) -> dict[str, Any]:
    """The fields of a profile that a classifier's logits give."""
    chosen, accuracy = kind.chosen(logits), None
    if truth is not None:
        # One wrong row is assumed beyond those seen. A flawless sample would otherwise make every answer certain.
        blurred = (len(truth) * truth[:, : len(labels)] + 2 / len(labels)) / (len(truth) + 2)
        temperature = temperature or max(_TEMPERATURES, key=lambda t: kind.log_likelihood(logits / t, blurred).sum())
        accuracy = float(100 * correct(tally(truth, chosen)).mean())
    return {
        "accuracy": accuracy,
        "temperature": float(temperature or 1),
        "confidence": float(100 * confidence(kind, logits / (temperature or 1)).mean()),
        "shares": dict(zip(labels, (100 * chosen.mean(0)).tolist(), strict=True)),
    }


def reference_of(study: SeriesScorer, models: Sequence[Terms], held_out: Sequence[Sample], raw: Sample) -> Reference:
    """What some models say of held-out rows and of `raw` ones, and which words those have."""
    kind, rows, samples = study.kind, [row for s in held_out for row in s.rows], [*held_out, *[raw] * bool(raw.rows)]
    texts = raw.rows or rows
    counts = Counter(word for row in texts for word in words_in(row["text"]))
    words = {word_key(word): count for word, count in counts.most_common(_WORDS) if count > 2}
    outputs = [
        Outputs.of(
            {t.period: t.weight for t in terms},
            study.labels(terms),
            np.concatenate([study.logits(terms, s) for s in samples]),
        )
        for terms in models
        if isinstance(kind, Labelled)
    ]
    answers = [tuple(kind.cleaner.labels_in(row["label"])) for row in rows if outputs]
    return Reference(
        answers=tuple(answers), outputs=tuple(outputs), texts=len(texts), words=dict(sorted(words.items()))
    )


def words_in(text: str) -> list[str]:
    """A text's distinct words."""
    return list(dict.fromkeys(re.findall(r"\w+", text[:4000].lower())))


def word_key(word: str) -> str:
    """What a reference knows a word by."""
    return f"{xxh3_64_intdigest(word.encode()) >> 32:08x}"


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
    for word in words_in(text) or [""]:
        code = xxh3_64_intdigest(word.encode())
        vector[code % _BUCKETS] += 1 if code >> 63 else -1
    return np.asarray(vector / (np.linalg.norm(vector) or 1))
