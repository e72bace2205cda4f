"""A model's score on some rows, with what is needed to judge it: an interval, a baseline, and each class."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np

from registry.tasks import summarization
from registry.tasks.base import Kind, Row
from registry.tasks.bootstrap import Estimate, decimals, resampled, score
from registry.tasks.labelled import Labelled, correct, distinct_answers, parts_of
from registry.values.display import TOO_FEW, Result
from registry.values.documents import digest
from registry.weights.tensor import Array


@dataclass(frozen=True, repr=False)
class Score(Result):
    """What `Resolved.score` and `tvec score` measured. Intervals are 95% bootstrap intervals over the rows."""

    metric: str
    score: float
    interval: tuple[float, float] | None
    """The score's 95% interval, or None if there are too few rows to tell."""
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
    """The gain over the other model, paired row by row. Positive is better, whatever the metric."""

    rouge_l: Estimate | None = None
    """The ROUGE-L of the answers that a chat model wrote, if that was asked for."""
    micro_f1: float | None = None
    baseline_name: str = "base model"
    confusions: list[dict[str, Any]] = field(default_factory=list)
    """The commonest mistakes: the true `label`, the `prediction`, and how many `rows` had both."""
    wrong_rows: list[dict[str, str]] = field(default_factory=list)
    """The rows that were answered wrongly. They hold your texts, so they are neither in `to_dict` nor logged."""

    @property
    def errors(self) -> Any:
        """A classifier's wrong rows, as a DataFrame with `text`, `label` and `prediction`."""
        import pandas

        return pandas.DataFrame(self.wrong_rows, columns=["text", "label", "prediction"])

    @property
    def wins(self) -> bool:
        """Whether the model beats its baseline, and beyond noise the model that it was compared with."""
        return not self.flags and (self.gain is None or self.gain.low > 0)

    def with_rouge(self, rows: Sequence[Row], answers: Sequence[str]) -> "Score":
        """The score, with the ROUGE-L of some answers to its rows."""
        draws = resampled(summarization.KIND, summarization.rouge_counts(rows, answers), digest(rows))
        return replace(self, rouge_l=Estimate.of(draws, len(rows)))

    def to_dict(self) -> dict[str, Any]:
        fields = {name: value for name, value in asdict(self).items() if name != "wrong_rows"}
        estimates = {name: value.to_dict() for name, value in vars(self).items() if isinstance(value, Estimate)}
        return fields | estimates | {"wins": self.wins}

    def records(self) -> list[dict[str, Any]]:
        return [{"label": label, **figures} for label, figures in self.classes.items()]

    def notes(self) -> list[str]:
        lines = [
            f"{self.metric} is {Estimate(self.score, *(self.interval or (math.nan, math.nan)))} on {self.rows} rows; "
            f"the {self.baseline_name} scores {decimals(self.baseline)}."
        ]
        if self.gain is not None and self.against is not None:
            verdict = f"it is {self.gain.verdict}" if self.gain.interval else f"there are {TOO_FEW}"
            gain = self.gain if self.gain.interval else decimals(self.gain.value)
            lines.append(f"Against {decimals(self.against)}, {verdict}: a gain of {gain}.")
        if self.rouge_l:
            lines.append(f"The answers that it writes have a ROUGE-L of {self.rouge_l}.")
        if self.confusions:
            mistakes = (
                f"{c['label'] or 'none'} taken for {c['prediction'] or 'none'} ({c['rows']})"
                for c in self.confusions[:5]
            )
            lines.append(f"The commonest confusions: {'; '.join(mistakes)}.")
        return [*lines, *(f"Flagged: {flag}" for flag in self.flags if self.interval)]


def score_of(
    task: Kind,
    counts: Array,
    rows: Sequence[Row],
    labels: Sequence[str],
    base: Callable[[], Array],
    other: Array | None,
) -> Score:
    """A score from the counts of a model, and of any other model, on the same rows.

    `labels` are the model's. A kind without labels has the counts of the `base` model as its baseline.
    """
    sample_id = digest(rows)
    draws = resampled(task, counts, sample_id)
    sign = task.metric.sign
    found = Estimate.of(draws, len(counts))
    rival = None if other is None else resampled(task, other, sample_id)
    floor = float(score(task, (task.baseline_counts(counts) if isinstance(task, Labelled) else base()).sum(0)))
    flags = flags_of(sign * found.value, sign * floor, distinct_answers(counts) if labels else None)
    return Score(
        metric=task.metric.name,
        score=found.value,
        interval=found.interval,
        rows=len(counts),
        baseline=floor,
        flags=flags,
        against=None if rival is None else float(rival[0]),
        gain=None if rival is None else Estimate.of(sign * (draws - rival), len(counts)),
        **(_by_label(task, counts, rows, task.columns(labels, rows)) if isinstance(task, Labelled) else {}),
    )


def _by_label(task: Labelled, counts: Array, rows: Sequence[Row], labels: Sequence[str]) -> dict[str, Any]:
    _, predicted, truth = parts_of(counts)
    wrong = np.flatnonzero(~correct(counts)).tolist()
    answers = (task.answers(labels, marks[wrong]) for marks in (truth, predicted))
    mistakes = list(zip(*answers, strict=True))
    right, said, true = parts_of(counts.sum(0).astype(float))
    columns = {
        "precision": right / said.clip(1),
        "recall": right / true.clip(1),
        "f1": 2 * right / (said + true).clip(1),
    }
    return {
        "confusions": [{"label": a, "prediction": b, "rows": n} for (a, b), n in Counter(mistakes).most_common(10)],
        "wrong_rows": [
            {"text": rows[n]["text"], "label": a, "prediction": b} for n, (a, b) in zip(wrong, mistakes, strict=True)
        ],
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
    if merit > baseline or baseline == 100:  # Rows that all have one label show nothing.
        return ()
    if answers == 1:
        return ("It gives the same answer for every text.",)
    return (f"It does not beat the baseline: {decimals(abs(merit))} against {decimals(abs(baseline))}.",)
