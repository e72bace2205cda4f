"""Choose the rows that a classifier's head is fitted to after a finetune."""

from collections import Counter
from collections.abc import Sequence

from pipelines.data.samples import Splits
from registry.data.sampling import text_hash
from registry.tasks.base import Kind, Row
from registry.values.display import LEAST_TO_COMPARE
from registry.values.documents import Value
from registry.values.labels import same_label

MOST_PERIODS = 24
"""How many periods back a finetune replays rows, and a baseline learns from them."""
RECENT_PERIODS = 3
"""How many periods back the gate looks for rows, and a label that a period lacks is kept up."""
ROWS_FOR_EACH_LABEL = 20


class HeadRows(Value):
    """The rows of a head's refit."""

    by_period: dict[str, list[dict[str, str]]]
    """The rows to fit, from the newest period back."""
    validation: list[dict[str, str]]
    """The rows on which the fit is checked, and if they are enough, its settings chosen."""

    @property
    def rows(self) -> list[dict[str, str]]:
        """All the rows to fit."""
        return [row for rows in self.by_period.values() for row in rows]

    @property
    def ages(self) -> list[int]:
        """For each of the rows to fit, how many periods it lies before the newest."""
        return [age for age, rows in enumerate(self.by_period.values()) for _ in rows]


def head_rows(kind: Kind, splits: Splits, periods: Sequence[str], labels: Sequence[str], most: int) -> HeadRows:
    """Up to `most` rows of some periods, which are given newest first.

    Up to half are the newest rows of each label. The rest are the newest of all. A text counts once, with its latest
    label.
    """
    candidates: dict[int, tuple[str, Row]] = {}
    validation = _within(kind, splits.rows(periods[0], "validation"), labels)
    held_out = {text_hash(row["text"]) for row in splits.rows(periods[0], "validation", "test")}
    for age, period in enumerate(periods):
        for row in _within(kind, splits.rows(period, *_learnt_splits(splits, period, age)), labels):
            if (key := text_hash(row["text"])) not in held_out:
                candidates.setdefault(key, (period, row))
    quota = min(ROWS_FOR_EACH_LABEL, max(most // (2 * len(labels)), 1))
    counts = Counter[str]()
    chosen: set[int] = set()
    for key, (_, row) in candidates.items():
        own = list(map(same_label, kind.cleaner.labels_in(row["label"])))
        if any(counts[label] < quota for label in own):
            counts.update(own)
            chosen.add(key)
    chosen.update([key for key in candidates if key not in chosen][: max(most - len(chosen), 0)])
    by_period: dict[str, list[dict[str, str]]] = {}
    for key, (period, row) in candidates.items():
        if key in chosen:
            by_period.setdefault(period, []).append(_text_and_label(row))
    return HeadRows(by_period=by_period, validation=list(map(_text_and_label, validation)))


def _learnt_splits(splits: Splits, period: str, age: int) -> tuple[str, ...]:
    """The splits of a period that a head may learn from, so many periods later.

    Its validation rows are free once the gate can do without them. Its test rows never are.
    """
    is_free = age > RECENT_PERIODS or (age > 0 and len(splits.rows(period, "test")) >= LEAST_TO_COMPARE)
    return ("train", "validation") if is_free else ("train",)


def _within(kind: Kind, rows: Sequence[Row], labels: Sequence[str]) -> list[Row]:
    """The rows with only those of their labels that the head has."""
    known = set(map(same_label, labels))
    return kind.relabelled(rows, lambda label: label if same_label(label) in known else None)


def _text_and_label(row: Row) -> dict[str, str]:
    return {"text": row["text"], "label": row["label"]}
