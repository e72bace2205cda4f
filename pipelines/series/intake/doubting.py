"""Whether a batch's answers belong to its texts, by what the served model says of them. It has never seen them."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile
from typing import NamedTuple

import numpy as np
import pandas
from pandas import DataFrame

from pipelines.series.gate.comparing import ROWS_FOR_USUAL_AGREEMENT, objection_to_labels
from pipelines.series.intake.arrivals import sample_of, scored, usable
from pipelines.series.intake.vetting import known_labels
from pipelines.series.journal.entries import Batch
from pipelines.series.journal.state import Arrival
from pipelines.series.opened import OpenSeries
from registry.errors import some
from registry.values.display import LEAST_TO_COMPARE
from registry.values.labels import same_label
from registry.values.period import Period
from registry.values.plan import Plan
from registry.weights.tensor import Array

_ANSWERS_SCORED = 32
_LARGE = 100
"""A period with this many rows in a batch is checked on its own. Fewer are checked with the batches before them."""
_ROWS_ON_ARRIVAL = 1000
_CLEAR = math.log(100)
"""The evidence at which a small batch is held. A run of several needs half as much again."""


class Doubt(NamedTuple):
    """Why a batch is held."""

    cause: str
    earlier: Sequence[Arrival] = ()
    """The accepted batches that are part of the evidence."""


def doubt_of_answers(series: OpenSeries, changes: DataFrame, before: DataFrame) -> Doubt | None:
    """What is suspect about the answers of some scored changes, if anything is."""
    if not (series.state.has_trained and series.kind.answer and series.current):
        return None
    rows = usable(series, changes[~changes["deleted"]])
    if series.kind.answer != "label":
        cause = _refused(rows) or _unrelated_answers(series, rows[rows["weight"] != 0])
        return Doubt(cause) if cause else None
    # A few corrections are of the model's own mistakes, and often all to one label, so only many are judged.
    if rows["known"].sum() < max(before["period"].isin(rows["period"]).sum() / 10, LEAST_TO_COMPARE):
        rows = rows[~rows["known"]]
    if rows.empty:
        return None
    if cause := _odd_labels(series, rows, before) or _wrong_labels(series, rows):
        return Doubt(cause)
    return _few_wrong_labels(series, scored(series, rows)) if len(rows) < _LARGE else None


def evidence_of_a_bad_join(labels: "pandas.Series", answers: "pandas.Series", usual: float) -> float:
    """The logarithm of the odds that some labels were dealt out at random, and do not agree as well as is `usual`.

    Only the rows that could have agreed beyond chance count. So a night on one subject, of which the model gets every
    row wrong in the same way, shows nothing.
    """
    right, by_chance, most = _agreeing(labels, answers)
    if (chance := by_chance / max(most, 1)) >= 1:
        return 0
    chance = max(chance, 1 / (len(labels) + 1))
    good = chance + usual * (1 - chance)
    return float(right * math.log(chance / good) + (most - right) * math.log((1 - chance) / (1 - good)))


def _agreeing(labels: "pandas.Series", answers: "pandas.Series") -> tuple[int, float, int]:
    """How many rows agree, how many would by chance, and how many could, given each side's counts."""
    true, said = labels.value_counts().align(answers.value_counts(), fill_value=0)
    return (labels == answers).sum(), (true * said).sum() / len(labels), np.minimum(true, said).sum()


def _odd_labels(series: OpenSeries, rows: DataFrame, before: DataFrame) -> str | None:
    cleaner = series.kind.cleaner
    known = known_labels(series, before)
    counts = rows["label"].value_counts()
    unknown = counts[[not known.issuperset(map(same_label, cleaner.labels_in(answer))) for answer in counts.index]]
    if unknown.sum() > max(len(rows), LEAST_TO_COMPARE) / 2:
        return (
            f"{unknown.sum()} of its {len(rows)} rows have a label that the series has never had, such as "
            f"{some(map(repr, unknown.index), 3):.200}. Check the column, or declare a rename with `tvec labels`."
        )
    usual = (before["answer"] == counts.index[0]).mean() if len(before) else 1 / 2
    answers = rows.loc[rows["scored_at"] > 0, "served"].value_counts()
    # A night on one subject has one label too, but then the model gives most of its rows one answer.
    is_mixed = len(rows) >= _LARGE or answers.sum() - answers.max() >= max(len(rows) / 3, 8)
    if len(counts) == 1 and usual ** len(rows) < 1e-4 and is_mixed:
        return f"All of its {len(rows)} rows have the label {counts.index[0]!r:.80}."
    return None


def _wrong_labels(series: OpenSeries, rows: DataFrame) -> str | None:
    is_large = rows.groupby("period")["period"].transform("size") >= _LARGE
    for _, own in rows.groupby(rows["period"].where(is_large, "")):
        if len(own) >= (LEAST_TO_COMPARE if len(rows) >= _LARGE or not own["scored_at"].all() else _LARGE):
            served = _served_for(series, own)
            if doubt := objection_to_labels(series.served_scorer(), served, [sample_of(series, own)]):
                return f"{doubt} Check that each label of {served.period} is on its own row."
    return None


def _few_wrong_labels(series: OpenSeries, rows: DataFrame) -> Doubt | None:
    """A small batch is judged alone, and then as one with more and more of the batches before it."""
    if rows.empty:
        return None
    of_possible, usual = np.clip(_usual_agreement(series, rows), 0, 0.9)

    def evidence(*parts: DataFrame) -> float:
        pooled = pandas.concat(parts, ignore_index=True)
        return evidence_of_a_bad_join(pooled["label"], pooled["served"], usual)

    if evidence_of_a_bad_join(rows["label"], rows["served"], of_possible) > _CLEAR:
        return Doubt(_shuffled(rows, ""))
    # A mistake about a run holds many batches, so a run is measured against the lower figure.
    if evidence(rows) < -1 or _accuracy(rows) > (1 + usual) / 2 or not (earlier := _latest_small_batches(series)):
        return None
    parts = [rows, *(own for _, own in earlier)]
    most, count = max((evidence(*parts[:count]), count) for count in range(2, len(parts) + 1))
    run = parts[:count]
    # One bad batch is not to take its neighbours with it.
    if most < 1.5 * _CLEAR or evidence(*sorted(run, key=evidence)[:-1]) < _CLEAR / 2:
        return None
    batches = [arrival for arrival, _ in earlier[: count - 1]]
    return Doubt(_shuffled(pandas.concat(run), f", from batch {batches[-1].batch} on,"), batches)


def _usual_agreement(series: OpenSeries, rows: DataFrame) -> tuple[float, float]:
    """The agreement beyond chance before the batches in doubt: as a share of the rows that could agree, and of all.

    Held-out rows are of the weeks that the model has learnt, and flatter it. They serve until enough have arrived.
    """
    arrived = scored(series)[:-_LARGE].tail(_ROWS_ON_ARRIVAL)
    if len(arrived) >= ROWS_FOR_USUAL_AGREEMENT:
        right, by_chance, most = _agreeing(arrived["label"], arrived["served"])
        return (right - by_chance) / max(most - by_chance, 1), (right - by_chance) / max(len(arrived) - by_chance, 1)
    past = series.history.profiles(_served_for(series, rows), ROWS_FOR_USUAL_AGREEMENT)
    usual = float(np.average([p.beyond_chance for p in past], weights=[p.rows for p in past])) if past else 0.4
    return usual, usual


def _shuffled(rows: DataFrame, which: str) -> str:
    return (
        f"The served model gets {100 * _accuracy(rows):.0f}% of {len(rows)} labels{which} right, and agrees with them "
        "about as much as with labels that were dealt out at random. Check that each label is on its own row."
    )


def _accuracy(rows: DataFrame) -> float:
    return float((rows["label"] == rows["served"]).mean())


def _latest_small_batches(series: OpenSeries) -> list[tuple[Arrival, DataFrame]]:
    """The accepted ones with their scores, the newest first, as far back as nobody has decided on one."""
    found = {}
    count = 0
    for arrival in reversed(series.state.arrivals):
        entry = arrival.entry
        if not isinstance(entry, Batch) or entry.corrected or entry.deleted or entry.held or arrival.statuses[1:]:
            break
        if (count := count + entry.new) >= _LARGE:
            break
        found[entry.id] = arrival
    log = series.kept.log
    rows = dict(list(scored(series, log[log["batch"].isin(found)])[["batch", "label", "served"]].groupby("batch")))
    return [(found[batch], rows[batch]) for batch in takewhile(rows.__contains__, found)]


def _served_for(series: OpenSeries, rows: DataFrame) -> Plan:
    period = Period.parse(rows["period"].mode()[0])
    return series.backend.planner(series.history.index).plan(replace(series.query, period=period))


def _refused(rows: DataFrame) -> str | None:
    """A conversation that the template refuses has no token that could be scored."""
    if (count := int((rows["weight"] == 0).sum())) <= len(rows) / 2:
        return None
    return f"The model's chat template refuses {count} of its {len(rows)} conversations."


def _unrelated_answers(series: OpenSeries, rows: DataFrame) -> str | None:
    """Written answers fit their own texts better than other rows'. Those of a bad join fit both alike."""
    used = series.rows().used
    kept = used[used["split"] != "train"].nlargest(_ANSWERS_SCORED, "day")
    if rows["text_hash"].nunique() < 2 or len(kept) < LEAST_TO_COMPARE:
        return None
    study = series.served_scorer()
    served = series.backend.planner(series.history.index).plan(replace(series.query, latest=True))

    def advantages(some_rows: DataFrame) -> Array:
        own = some_rows.drop_duplicates("text_hash").nsmallest(_ANSWERS_SCORED, "text_hash")
        moved = own.assign(text=np.roll(own["text"].to_numpy(), len(own) // 2))
        right, wrong = study.counts((served.terms, sample_of(series, each)) for each in (own, moved))
        gains = right[:, 0] / right[:, 1].clip(1) - wrong[:, 0] / wrong[:, 1].clip(1)
        return np.asarray(study.metric.sign * gains[(right[:, 1] > 0) & (wrong[:, 1] > 0)])

    new = advantages(rows)
    if not len(new) or new.mean() > 3 * new.std() / np.sqrt(len(new)):
        return None
    usual = advantages(kept)
    spread = new.var() if len(new) >= LEAST_TO_COMPARE else max(new.var(), usual.var())
    error = np.sqrt(spread / len(new) + usual.var() / len(usual))
    if new.mean() >= min(usual.mean() / 3, usual.mean() - 3 * error):
        return None
    return "Its answers fit other rows' texts about as well as their own. Check that each is on its own row."
