"""Scores on arrival: what the served model said of each row before anything had learnt from it."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import compress

import numpy as np
import pandas
from pandas import DataFrame

from pipelines.data.samples import Sample
from pipelines.scoring.series import Terms
from pipelines.series.kept import UNSCORED
from pipelines.series.opened import OpenSeries
from registry.tasks.labelled import Labelled, tally
from registry.values.period import Period
from registry.weights.tensor import Array

_LEAST_CAP = 1000


def with_scores(series: OpenSeries, changes: DataFrame, whole: Collection[str]) -> DataFrame:
    """Some changes, of which each new row has the answer of the model for its date.

    In a `whole` period whose vector's rows were not in hand, that vector may have learnt from any of them.
    """
    state = series.state
    live = {period: own.live for period, own in state.periods.items() if own.live}
    unknown = [period for period in whole if period in live and state.lacks_rows(live[period])]
    rows = usable(series, changes[~(changes["known"] | changes["deleted"] | changes["period"].isin(unknown))])
    if rows.empty or not series.current:
        return changes
    study = series.served_scorer()
    task = study.kind
    changes = changes.copy()
    for terms, own in _by_model(series, rows):
        if isinstance(task, Labelled):
            logits = study.logits(terms, sample_of(series, own))
            labels = study.labels(terms)
            answers = [task.cleaner.joined(compress(labels, marks)) for marks in task.chosen(logits)]
            changes.loc[own.index, "served"] = answers
            changes.loc[own.index, "confidence"] = task.confidence(logits)
        else:
            changes.loc[own.index, ["loss", "weight"]] = study.pooled(terms, [sample_of(series, own)])
        changes.loc[own.index, "scored_at"] = len(state.entries)
    return changes


def inherited(given: DataFrame, before: DataFrame, places: Array) -> DataFrame:
    """Rows with the scores of the kept ones at these places, where -1 is none. A loss is that of one summary."""
    old = before.reset_index(drop=True).reindex(places).set_axis(given.index)
    applies = old["summary"] == given["summary"]
    return given.assign(
        **{name: old[name].where(applies, blank).astype(type(blank)) for name, blank in UNSCORED.items()}
    )


def usable(series: OpenSeries, rows: DataFrame) -> DataFrame:
    """The rows that have an answer, at random. A period has no more of them than it would be trained on."""
    if series.kind.answer == "label":
        rows = rows.assign(label=series.kind.cleaner.renamed_column(rows["label"], series.rows().label_key))
        rows = rows[rows["label"] != ""]
    most = series.task.data.max_rows.train
    return rows.sort_values("text_hash").groupby("period").head(max(most, _LEAST_CAP) if most else len(rows))


def sample_of(series: OpenSeries, rows: DataFrame) -> Sample:
    """Rows as a model is scored on them."""
    return Sample(
        rows[list(filter(None, ["text", series.kind.answer, series.kind.converses and "date"]))].to_dict("records")
    )


def scored(series: OpenSeries, rows: DataFrame | None = None) -> DataFrame:
    """The kept rows that have a score, or those among others, in order of arrival and with today's labels."""
    rows = series.rows().table if rows is None else rows
    rows = rows[(rows["scored_at"] > 0) & (rows["weight"] != 0)].sort_values(["scored_at", "day", "text_hash"])
    if series.kind.answer != "label":
        return rows
    renamed = {
        name: series.kind.cleaner.renamed_column(rows[name], series.rows().label_key) for name in ("label", "served")
    }
    return rows.assign(**renamed)[renamed["label"] != ""]


def counts_of(series: OpenSeries, rows: DataFrame) -> Array:
    """The counts of some scored rows, as their kind of task measures them."""
    if not isinstance(task := series.kind, Labelled):
        return np.asarray(rows[["loss", "weight"]], float)
    codes, answers = pandas.factorize(pandas.concat([rows["label"], rows["served"]]))
    marks = task.truth((), [{"label": answer} for answer in answers])
    return tally(marks[codes[: len(rows)]], marks[codes[len(rows) :]])


def _by_model(series: OpenSeries, rows: DataFrame) -> Iterator[tuple[Terms, DataFrame]]:
    """Each period's rows, by the terms that answer for their dates."""
    planner = series.backend.planner(series.history.index)
    terms = {
        date: planner.plan(replace(series.query, period=Period.parse(date))).terms for date in rows["date"].unique()
    }
    numbers = {own: number for number, own in enumerate(terms.values())}
    for _, own in rows.groupby([rows["date"].map({date: numbers[own] for date, own in terms.items()}), "period"]):
        yield terms[own["date"].iloc[0]], own
