"""A model's score on some rows, with what is needed to judge it: an interval, a baseline, and each class."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from registry.tasks import Kind, classification
from registry.tasks.bootstrap import Estimate, decimals, resampled, score
from registry.values.display import Result
from registry.weights.tensor import Array


@dataclass(frozen=True, repr=False)
class Score(Result):
    """What `Resolved.score` and `tvec score` measured. Intervals are 95% bootstrap intervals over the rows."""

    metric: str
    score: float
    interval: tuple[float, float]
    rows: int
    baseline: float
    """The score of always giving the rows' commonest label; for other kinds of task, that of the base model."""
    accuracy: float | None = None
    classes: dict[str, dict[str, float]] = field(default_factory=dict)
    """For each label: its `rows`, and its `precision`, `recall` and `f1` in percent."""
    flags: tuple[str, ...] = ()
    """Reasons not to use this model."""
    against: float | None = None
    """The score of the model that it was compared with."""
    gain: Estimate | None = None
    """Over that model, paired row by row. Positive is better, whatever the metric."""

    @property
    def wins(self) -> bool:
        """Whether it beats its baseline, and beyond noise the model that it was compared with."""
        return not self.flags and (self.gain is None or self.gain.low > 0)

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"gain": self.gain and self.gain._asdict(), "wins": self.wins}

    def records(self) -> list[dict[str, Any]]:
        return [{"label": label, **figures} for label, figures in self.classes.items()]

    def notes(self) -> list[str]:
        baseline = "always giving the commonest label" if self.classes else "the base model"
        lines = [
            f"{self.metric} is {Estimate(self.score, *self.interval)} on {self.rows} rows; "
            f"{baseline} scores {decimals(self.baseline)}."
        ]
        if self.gain is not None and self.against is not None:
            lines.append(f"Against {decimals(self.against)}, it is {self.gain.verdict}: a gain of {self.gain}.")
        return [*lines, *(f"Flagged: {flag}" for flag in self.flags)]


def score_of(
    task: Kind, counts: Array, baseline: Array, sample_id: str, labels: Sequence[str] = (), other: Array | None = None
) -> Score:
    """From the counts of a model, of its baseline, and of any other model, all on the same rows."""
    draws = resampled(task, counts, sample_id)
    found, floor = Estimate.of(draws), float(score(task, baseline.sum(0)))
    rival = None if other is None else resampled(task, other, sample_id)
    right, said, true = np.split(counts.sum(0).astype(float), 3) if labels else [np.zeros(0)] * 3
    columns = {
        "precision": right / said.clip(1),
        "recall": right / true.clip(1),
        "f1": 2 * right / (said + true).clip(1),
    }
    return Score(
        metric=task.METRIC.name,
        score=found.value,
        interval=(found.low, found.high),
        rows=len(counts),
        baseline=floor,
        accuracy=float(100 * right.sum() / len(counts)) if labels else None,
        classes={
            label: {"rows": int(true[n])} | {name: float(100 * column[n]) for name, column in columns.items()}
            for n, label in enumerate(labels)
            if true[n] or said[n]
        },
        flags=flags_of(
            task.METRIC.sign * found.value, task.METRIC.sign * floor, answers_in(counts) if labels else None
        ),
        against=None if rival is None else float(rival[0]),
        gain=None if rival is None else Estimate.of(task.METRIC.sign * (draws - rival)),
    )


def answers_in(counts: Array) -> int:
    """How many different labels a classifier gave."""
    return int(np.count_nonzero(np.split(counts.sum(0), 3)[1]))


def commonest_score(counts: Array) -> float:
    """The score of always giving the commonest label of a classifier's rows."""
    return float(classification.score(classification.commonest(counts).sum(0)))


def flags_of(merit: float, baseline: float, answers: int | None) -> tuple[str, ...]:
    """What is wrong with a model that has this score, signed so that higher is better, and gave this many labels."""
    if merit > baseline:
        return ()
    if answers == 1:
        return ("It gives the same answer for every text.",)
    return (f"It does not beat the baseline: {decimals(abs(merit))} against {decimals(abs(baseline))}.",)
