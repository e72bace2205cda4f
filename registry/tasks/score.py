"""A model's score on some rows, with what is needed to judge it: an interval, a baseline, and each class."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from registry.tasks.base import Kind
from registry.tasks.bootstrap import Estimate, decimals, resampled, score
from registry.tasks.labelled import Labelled, correct, distinct_answers, parts_of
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
    """The share of rows, in percent, whose whole answer is right."""
    classes: dict[str, dict[str, float]] = field(default_factory=dict)
    """For each label: its `rows`, and its `precision`, `recall` and `f1` in percent."""
    flags: tuple[str, ...] = ()
    """Reasons not to use this model."""
    against: float | None = None
    """The score of the model that it was compared with."""
    gain: Estimate | None = None
    """Over that model, paired row by row. Positive is better, whatever the metric."""

    micro_f1: float | None = None
    baseline_name: str = "base model"

    @property
    def wins(self) -> bool:
        """Whether it beats its baseline, and beyond noise the model that it was compared with."""
        return not self.flags and (self.gain is None or self.gain.low > 0)

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"gain": self.gain and self.gain._asdict(), "wins": self.wins}

    def records(self) -> list[dict[str, Any]]:
        return [{"label": label, **figures} for label, figures in self.classes.items()]

    def notes(self) -> list[str]:
        lines = [
            f"{self.metric} is {Estimate(self.score, *self.interval)} on {self.rows} rows; "
            f"the {self.baseline_name} scores {decimals(self.baseline)}."
        ]
        if self.gain is not None and self.against is not None:
            lines.append(f"Against {decimals(self.against)}, it is {self.gain.verdict}: a gain of {self.gain}.")
        return [*lines, *(f"Flagged: {flag}" for flag in self.flags)]


def score_of(
    task: Kind, counts: Array, sample_id: str, labels: Sequence[str], base: Callable[[], Array], other: Array | None
) -> Score:
    """From the counts of a model, and of any other model, on the same rows.

    `labels` name a tally's columns. A kind without labels has the counts of the `base` model as its baseline.
    """
    draws, sign = resampled(task, counts, sample_id), task.metric.sign
    found, rival = Estimate.of(draws), None if other is None else resampled(task, other, sample_id)
    floor = float(score(task, (task.baseline_counts(counts) if isinstance(task, Labelled) else base()).sum(0)))
    return Score(
        metric=task.metric.name,
        score=found.value,
        interval=(found.low, found.high),
        rows=len(counts),
        baseline=floor,
        flags=flags_of(sign * found.value, sign * floor, distinct_answers(counts) if labels else None),
        against=None if rival is None else float(rival[0]),
        gain=None if rival is None else Estimate.of(sign * (draws - rival)),
        **(_by_label(task, counts, labels) if isinstance(task, Labelled) else {}),
    )


def _by_label(task: Labelled, counts: Array, labels: Sequence[str]) -> dict[str, Any]:
    right, said, true = parts_of(counts.sum(0).astype(float))
    columns = {
        "precision": right / said.clip(1),
        "recall": right / true.clip(1),
        "f1": 2 * right / (said + true).clip(1),
    }
    return {
        "baseline_name": task.baseline_name,
        "accuracy": float(100 * correct(counts).mean()),
        "micro_f1": float(200 * right.sum() / max((said + true).sum(), 1)),
        "classes": {
            label: {"rows": int(true[n])} | {name: float(100 * column[n]) for name, column in columns.items()}
            for n, label in enumerate(labels)
            if true[n] or said[n]
        },
    }


def flags_of(merit: float, baseline: float, answers: int | None) -> tuple[str, ...]:
    """What is wrong with a model that has this score, signed so that higher is better, and gave this many labels."""
    if merit > baseline:
        return ()
    if answers == 1:
        return ("It gives the same answer for every text.",)
    return (f"It does not beat the baseline: {decimals(abs(merit))} against {decimals(abs(baseline))}.",)
