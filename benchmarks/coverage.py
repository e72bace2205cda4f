"""How often the 95% interval of macro F1 holds the truth, for simulated classifiers whose true score is known."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from registry.tasks import kind
from registry.tasks.bootstrap import Estimate, resampled
from registry.tasks.labelled import tally
from registry.values.display import table

CASES = [
    *((labels, rows, tail, 0.9) for labels, tail in ((2, 0.0), (8, 0.5)) for rows in (20, 100)),
    (3, 100, 0.0, 0.6),
    (8, 400, 0.5, 0.6),
    (20, 400, 1.0, 0.6),
    (77, 400, 0.0, 0.6),
    (77, 400, 0.5, 0.6),
    (77, 400, 1.0, 0.6),
    (109, 400, 1.3, 0.6),
    (77, 2000, 1.0, 0.6),
]
"""Labels, rows, how steeply the labels' shares fall with their rank, and the least mean recall."""
_RUNS = 400


def coverage(work: Path) -> Iterator[str]:
    """Our interval beside the plain percentile bootstrap; then, by the number of rows, the intervals of others."""
    header = ["labels", "rows", "tail", "recall from", "holds, %", "width", "plain bootstrap holds, %", "width"]
    rows = [(*case, *(f"{figure:.1f}" for figure in simulated(*case[:3], _RUNS, case[3]))) for case in CASES]
    yield from table(header, rows).splitlines()
    sizes = [(size, *(f"{share:.1f}" for share in _on_few_rows(size))) for size in (2, 5, 10, 20, 40)]
    yield from table(["rows", "ROUGE-L holds, %", "a gain in macro F1 holds, %"], sizes).splitlines()


def simulated(labels: int, rows: int, tail: float, runs: int, least_recall: float = 0.6) -> list[float]:
    """The share of intervals that held the truth and their mean width: ours, then the plain bootstrap's."""
    random = np.random.default_rng([labels, rows, 1])
    task = kind("classification")
    shares = np.arange(1, labels + 1) ** -tail
    shares /= shares.sum()
    marks = np.eye(labels)
    found = []
    for run in range(runs):
        # Rare labels are recalled less often, and mistakes go to a few common ones.
        mean_recall = random.uniform(least_recall, min(least_recall + 0.3, 0.99))
        by_share = (np.log(shares) - shares @ np.log(shares)) / 8
        recall = (mean_recall + by_share + random.normal(0, (1 - least_recall) / 4, labels)).clip(0.02, 0.99)
        mistakes = (random.dirichlet([0.1] * labels, labels) * shares**0.7 + 1e-12) * (1 - marks)
        joint = shares[:, None] * (np.diag(recall) + mistakes * ((1 - recall) / mistakes.sum(1))[:, None])
        truth = 100 * np.mean(2 * joint.diagonal() / (joint.sum(0) + joint.sum(1)))
        true, said = np.divmod(random.choice(labels**2, rows, p=joint.ravel()), labels)
        counts = tally(marks[true], marks[said])
        plain = task.score(random.multinomial(rows, [1 / rows] * rows, 400) @ counts.astype(float))
        intervals = (Estimate.of(resampled(task, counts, f"{run:016x}")), Estimate.of(plain))
        found.append([figure for i in intervals for figure in (100 * (i.low <= truth <= i.high), i.high - i.low)])
    return list(np.mean(found, 0))


def _on_few_rows(rows: int) -> list[float]:
    """How often the intervals hold for a ROUGE-L of 25, and for the gain of a classifier at 85 over one at 70."""
    random = np.random.default_rng(rows)
    marks = np.eye(2)
    held = []
    for run in range(_RUNS):
        seed = f"{run:016x}"
        rouge = np.column_stack([random.beta(1, 3, rows), np.ones(rows)])
        mean = Estimate.of(resampled(kind("summarization"), rouge, seed))
        true = random.integers(2, size=rows)
        answers = (np.where(random.random(rows) < accuracy, true, 1 - true) for accuracy in (0.85, 0.7))
        better, worse = (resampled(kind("classification"), tally(marks[true], marks[said]), seed) for said in answers)
        gain = Estimate.of(better - worse)
        held.append([mean.low <= 25 <= mean.high, gain.low <= 15 <= gain.high])
    return list(100 * np.mean(held, 0))
