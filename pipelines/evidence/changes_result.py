"""What `changes` found, as it is printed."""

import json
from dataclasses import dataclass
from typing import Any

from pandas import DataFrame, isna

from registry.values.display import Result, table
from registry.values.plan import Plan

_SHOWN_WORDS = 10
_SHOWN_LABELS = 10
_SHOWN_TEXTS = 5
_TEXT_WIDTH = 80
Shown = tuple[list[str], list[list[str]]]
"""A table's header and rows."""


@dataclass(frozen=True, repr=False, eq=False)
class Changes(Result):
    """What changed between two dates. In its tables, `before` is the first date and `after` the second."""

    plans: tuple[Plan, Plan]
    rows: int
    """How many texts both models judged."""
    disagreement: float | None
    """The share of those that they answer differently. Models that are scored by perplexity have none."""
    noise: float | None
    """The same between two seeds of one date, if the variant `reseeded` exists."""
    texts: DataFrame
    """The texts with different answers, the surest first; or all texts, by how far their perplexity moved."""
    labels: DataFrame
    """Each label's share of the answers and its F1, and the label that most of its lost texts `went_to`."""
    words: DataFrame
    """Each `word` with its `change`: in points of the texts that have it, or for `lm`, in log-likelihood."""
    word_unit: str

    @property
    def summary(self) -> str:
        """The finding in a sentence or two."""
        first, second = self.plans
        models = f"The models for {first.period} and {second.period}"
        if first.model_id == second.model_id:
            return f"{models} are the same one: {first.formula}."
        if self.disagreement is None:
            likelier = (self.texts["after"] < self.texts["before"]).sum()
            return f"Of {len(self.texts)} texts, {likelier} are likelier to {second.period} than to {first.period}."
        sentence = f"{models} answer {self.disagreement:.0%} of {self.rows} texts differently."
        if self.noise is None:
            return f"{sentence} Training is random, so part of that is noise; the variant `reseeded` shows how much."
        return f"{sentence} Two seeds of one date differ on {self.noise:.0%}."

    def leading_words(self) -> tuple[DataFrame, DataFrame]:
        """The words that rose most clearly, and those that fell."""
        change = self.words["change"]
        return self.words[change > 0].head(_SHOWN_WORDS), self.words[change < 0].head(_SHOWN_WORDS)

    def tables(self, with_texts: bool = True) -> list[Shown]:
        """The top of the labels, the words and the texts, as text."""
        first, second = (plan.period for plan in self.plans)
        labels = [
            [
                row.label,
                _from_to(row.share_before, row.share_after),
                _from_to(row.f1_before, row.f1_after),
                f"{row.went} to {row.went_to}" if row.went else "",
            ]
            for row in self.labels.head(_SHOWN_LABELS).itertuples()
        ]
        risen, fallen = (
            [[row.word, _from_to(row.before, row.after)] for row in side.itertuples()] for side in self.leading_words()
        )
        blank = [["", ""]] * _SHOWN_WORDS
        words = [[*up, *down] for up, down in zip(risen + blank, fallen + blank, strict=False) if up[0] or down[0]]
        texts = [
            [_cell(row.before), _cell(row.after), _cell(row.text)] for row in self.texts.head(_SHOWN_TEXTS).itertuples()
        ]
        shown = [
            (["label", "% of answers", "F1", "texts that went"], labels),
            (["rose", self.word_unit, "fell", self.word_unit], words),
            ([first, second, "text"], texts if with_texts else []),
        ]
        return [(header, rows) for header, rows in shown if rows]

    def to_dict(self) -> dict[str, Any]:
        frames = {"texts": self.texts, "labels": self.labels, "words": self.words}
        return {
            "plans": [plan.to_dict() for plan in self.plans],
            "rows": self.rows,
            "disagreement": self.disagreement,
            "noise": self.noise,
            **{name: json.loads(frame.to_json(orient="records")) for name, frame in frames.items()},
        }

    def records(self) -> list[dict[str, Any]]:
        return list(self.to_dict()["texts"])

    def notes(self) -> list[str]:
        return [self.summary]

    def _tables(self, form: str) -> list[str]:
        return [f"{table(header, rows, form)}\n" for header, rows in self.tables()]


def _from_to(before: float, after: float) -> str:
    return " → ".join("-" if isna(value) else f"{value:.1f}" for value in (before, after))


def _cell(value: object) -> str:
    text = f"{value:.1f}" if isinstance(value, float) else " ".join(str(value).split())
    return text if len(text) <= _TEXT_WIDTH else f"{text[: _TEXT_WIDTH - 1]}…"
