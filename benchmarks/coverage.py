"""How often the 95% interval of macro F1 holds the truth, for simulated classifiers whose true score is known."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from registry.tasks import kind
from registry.tasks.bootstrap import Estimate, resampled
from registry.tasks.labelled import tally
from registry.values.display import table

CASES = [
    (3, 100, 0.0),
    (8, 400, 0.5),
    (20, 400, 1.0),
    (77, 400, 0.0),
    (77, 400, 0.5),
    (77, 400, 1.0),
    (109, 400, 1.3),
    (77, 2000, 1.0),
]
"""Labels, rows, and how steeply the labels' shares fall with their rank."""


def coverage(work: Path) -> Iterator[str]:
    """Our interval beside the plain percentile bootstrap, over 400 classifiers for each case."""
    rows = [(*case, *(f"{figure:.1f}" for figure in simulated(*case, runs=400))) for case in CASES]
    yield from table(
        ["labels", "rows", "tail", "holds, %", "width", "plain bootstrap holds, %", "width"], rows
    ).splitlines()


def simulated(labels: int, rows: int, tail: float, runs: int) -> list[float]:
    """The share of intervals that held the truth and their mean width: ours, then the plain bootstrap's."""
    random, task, found = np.random.default_rng([labels, rows, 1]), kind("classification"), []
    shares, marks = np.arange(1, labels + 1) ** -tail / (np.arange(1, labels + 1) ** -tail).sum(), np.eye(labels)
    for run in range(runs):
        # Rare labels are recalled less often, and mistakes go to a few common ones.
        recall = (
            random.uniform(0.6, 0.9) + (np.log(shares) - shares @ np.log(shares)) / 8 + random.normal(0, 0.1, labels)
        )
        recall, mistakes = (
            recall.clip(0.02, 0.99),
            (random.dirichlet([0.1] * labels, labels) * shares**0.7 + 1e-12) * (1 - marks),
        )
        joint = shares[:, None] * (np.diag(recall) + mistakes * ((1 - recall) / mistakes.sum(1))[:, None])
        truth = 100 * np.mean(2 * joint.diagonal() / (joint.sum(0) + joint.sum(1)))
        true, said = np.divmod(random.choice(labels**2, rows, p=joint.ravel()), labels)
        counts = tally(marks[true], marks[said])
        plain = task.score(random.multinomial(rows, [1 / rows] * rows, 400) @ counts.astype(float))
        intervals = (Estimate.of(resampled(task, counts, f"{run:016x}")), Estimate.of(plain))
        found.append([figure for i in intervals for figure in (100 * (i.low <= truth <= i.high), i.high - i.low)])
    return list(np.mean(found, 0))
