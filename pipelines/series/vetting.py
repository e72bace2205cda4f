"""The check before training: whether a batch can be trusted. The served model has never seen it."""

from dataclasses import replace

import numpy as np
from pandas import DataFrame

from pipelines.data.samples import Sample
from pipelines.data.split import Summary
from pipelines.data.table import is_revision
from pipelines.project.readability import why_unreadable
from pipelines.series.gate import objection_to_labels
from pipelines.series.opened import OpenSeries
from registry.errors import some
from registry.rows.sampling import is_held_out
from registry.values.display import LEAST_TO_COMPARE
from registry.values.labels import same_label
from registry.values.period import Period
from registry.weights.tensor import Array

_MOST_SCORED = 1000
_ANSWERS_SCORED = 32
_ROWS_FOR_A_PERIOD = 100
"""A period with this many rows in a batch is checked on its own."""


def reason_to_hold(series: OpenSeries, changes: DataFrame, before: DataFrame, command: str) -> str | None:
    """What is suspect about some changes to the rows that were kept `before`, if anything is."""
    rows = changes[~changes["deleted"]]
    if len(rows) >= LEAST_TO_COMPARE and (reason := why_unreadable(series.task, rows, lambda: series.base_folder)):
        return reason
    if not series.state.has_trained:
        return None
    if reason := _too_many_deletions(changes, before, command):
        return reason
    if reason := _reused_ids(rows, before):
        return reason
    if not (series.kind.answer and series.current):
        return None
    if series.kind.answer != "label":
        return _unrelated_answers(series, rows, before)
    rows = rows.assign(label=series.kind.cleaner.renamed_column(rows["label"], series.rows().label_key))
    rows = rows[rows["label"] != ""]
    # A few corrections are of the model's own mistakes, and often all to one label, so only many are judged.
    if rows["known"].sum() < before["period"].isin(rows["period"]).sum() / 10:
        rows = rows[~rows["known"]]
    if len(rows) < LEAST_TO_COMPARE:
        return None
    return _odd_labels(series, rows, before) or _wrong_labels(series, rows)


def known_labels(series: OpenSeries, before: DataFrame) -> set[str]:
    """The labels that a series has had, by `same_label`, under their names now and their former ones."""
    kept = Summary.of(before, series.kind.cleaner).labels
    names = (*kept, *series.head_labels(), *series.task.labels, *series.changes.names)
    return {same_label(name) for label in names for name in (label, series.changes.name(label))}


def _too_many_deletions(changes: DataFrame, before: DataFrame, command: str) -> str | None:
    """`train` may put other rows in the place of a period's. A project's table is under version control."""
    deleted = changes[changes["deleted"]].groupby("period").size()
    kept = before.groupby("period").size()
    if command == "train":
        lost = deleted.sub(changes[~changes["known"]].groupby("period").size(), fill_value=0)
        kept = kept[kept.index.isin(lost.index[lost > kept.reindex(lost.index) / 2])]
        deleted = deleted[deleted.index.isin(kept.index)]
    if command == "project" or deleted.sum() <= kept.sum() / 2:
        return None
    return f"It deletes {deleted.sum()} of {kept.sum()} rows. Check that the table is complete."


def _reused_ids(rows: DataFrame, before: DataFrame) -> str | None:
    """An export that numbers its rows from the start would overwrite the kept ones."""
    pairs = rows[rows["id"] != ""].merge(before[["key", "text", "date"]], on="key", suffixes=("", "_before"))
    pairs = pairs[pairs["date"] != pairs["date_before"]]
    replaced = len(pairs) - sum(map(is_revision, pairs["text"], pairs["text_before"]))
    if replaced < max(5, len(rows) / 2):
        return None
    return f"{replaced} of its rows have the id of a kept row, with another date and text. Check that ids are unique."


def _odd_labels(series: OpenSeries, rows: DataFrame, before: DataFrame) -> str | None:
    cleaner = series.kind.cleaner
    known = known_labels(series, before)
    counts = rows["label"].value_counts()
    unknown = counts[[not known.issuperset(map(same_label, cleaner.labels_in(answer))) for answer in counts.index]]
    if unknown.sum() > len(rows) / 2:
        return (
            f"{unknown.sum()} of its {len(rows)} rows have a label that the series has never had, such as "
            f"{some(map(repr, unknown.index), 3):.200}. Check the column, or declare a rename with `tvec labels`."
        )
    usual = (before["answer"] == counts.index[0]).mean() if len(before) else 1 / 2
    if len(counts) == 1 and usual ** len(rows) < 1e-4:
        return f"All of its {len(rows)} rows have the label {counts.index[0]!r:.80}."
    return None


def _wrong_labels(series: OpenSeries, rows: DataFrame) -> str | None:
    study = series.served_scorer()
    planner = series.backend.planner(series.history.index)
    is_large = rows.groupby("period")["period"].transform("size") >= _ROWS_FOR_A_PERIOD
    for _, own in rows.groupby(rows["period"].where(is_large, "")):
        served = planner.plan(replace(series.query, period=Period.parse(own["period"].mode()[0])))
        sample = Sample(own.sort_values("text_hash")[["text", "label"]][:_MOST_SCORED].to_dict("records"))
        if doubt := objection_to_labels(study, served, [sample]):
            return f"{doubt} Check that each label of {served.period} is on its own row."
    return None


def _unrelated_answers(series: OpenSeries, rows: DataFrame, before: DataFrame) -> str | None:
    """Written answers fit their own texts better than other rows'. Those of a bad join fit both alike."""
    kept = before[np.array(list(map(is_held_out, before["text"])), bool)].nlargest(_ANSWERS_SCORED, "day")
    if min(len(rows), len(kept)) < LEAST_TO_COMPARE:
        return None
    study = series.served_scorer()
    served = series.backend.planner(series.history.index).plan(replace(series.query, latest=True))

    def advantages(some_rows: DataFrame) -> Array:
        own = some_rows.nsmallest(_ANSWERS_SCORED, "text_hash")[["text", "summary"]]
        moved = own.assign(text=np.roll(own["text"].to_numpy(), len(own) // 2))
        right, wrong = study.counts((served.terms, Sample(each.to_dict("records"))) for each in (own, moved))
        return np.asarray(study.metric.sign * (right - wrong)[:, 0] / right[:, 1])

    new = advantages(rows)
    if new.mean() > 3 * new.std() / np.sqrt(len(new)):
        return None
    usual = advantages(kept)
    error = np.sqrt(new.var() / len(new) + usual.var() / len(usual))
    if new.mean() > min(usual.mean() / 3, usual.mean() - 3 * error):
        return None
    return "Its answers fit other rows' texts about as well as their own. Check that each is on its own row."
