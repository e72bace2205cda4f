"""Turn a table into batches: what it adds, changes and deletes, and whether that can be trusted."""

import uuid
from collections.abc import Collection
from dataclasses import dataclass, field
from datetime import date

import numpy as np
import pandas
from pandas import DataFrame

from pipelines.data.table import hashed, keys_of
from pipelines.project.first_look import joined_labels
from pipelines.series.intake.arrivals import inherited, with_scores
from pipelines.series.intake.doubting import doubt_of_answers
from pipelines.series.intake.vetting import known_labels, reason_to_refuse
from pipelines.series.journal.alerts import batch_alert
from pipelines.series.journal.entries import Batch, Decided, Entry
from pipelines.series.journal.state import Arrival
from pipelines.series.kept import are_forgotten
from pipelines.series.opened import OpenSeries
from pipelines.series.opening import enter
from registry.errors import HeldError, some, warn
from registry.weights.tensor import Array

_YEARS_BEFORE = 10
"""A row that is this much older than all kept ones has most likely a mistyped date."""
_REPEATED = 0.9
"""A table repeats a batch if their common rows agree this well, where 0 is chance."""


@dataclass
class Intake:
    """What became of a table."""

    batches: list[Arrival] = field(default_factory=list)
    """The batches that it made, and the held or undone ones that it repeats."""
    forgotten: int = 0
    """How many of its rows stay out because they were erased."""

    @property
    def is_complete(self) -> bool:
        """Whether all of its batches count."""
        return all(arrival.status == "accepted" for arrival in self.batches)

    def remarks(self, series: OpenSeries) -> list[str]:
        """What stays out by an earlier decision."""
        undone = [str(batch_alert(arrival, series.named)) for arrival in self.batches if arrival.status == "undone"]
        return [*undone, f"{self.forgotten} rows were forgotten earlier, and stay out."] if self.forgotten else undone

    def refuse_held(self, series: OpenSeries) -> None:
        """Stop if the table was held. Rows that were set apart from the rest are only warned of."""
        for arrival in (arrival for arrival in self.batches if arrival.status == "held"):
            log = series.kept.log
            is_stray = (log.loc[log["batch"] == arrival.entry.id, "day"] > date.today().toordinal()).all()
            if not is_stray or series.rows().table.empty:
                raise HeldError(str(batch_alert(arrival, series.named)))
            warn(str(batch_alert(arrival, series.named)))
        for remark in self.remarks(series):
            warn(remark)


def take_in(
    series: OpenSeries,
    rows: DataFrame,
    command: str,
    whole: Collection[str] = (),
    unread: DataFrame | None = None,
    trusted: bool = False,
) -> Intake:
    """Keep what is new in a table. A project answers only for the rows that it brought itself.

    In the `whole` periods, what the table lacks is deleted, unless it has the id or text of one of its `unread` rows.
    """
    state = series.state
    is_forgotten = are_forgotten(rows, state.forgotten)
    intake = Intake(forgotten=int(is_forgotten.sum()))
    before = _with_content(series, series.rows(by_project=command == "project").table)
    rows, renamed = _matched_by_text(_as_first_kept(series, rows[~is_forgotten]), before)
    lacking = before[before["period"].isin(whole) & ~before["key"].isin(rows["key"]) & ~before["key"].isin(renamed)]
    if unread is not None:
        lacking = lacking[
            ~(lacking["text_hash"].isin(unread["text_hash"]) | lacking["id"].isin({*unread["id"]} - {""}))
        ]
    given = pandas.concat([rows.assign(deleted=False), lacking[rows.columns].assign(deleted=True)], ignore_index=True)
    places = _places(given, before, renamed)
    given = inherited(_with_content(series, given), before, places)
    changes = _changes(given, before, places, whole, given["key"].isin(renamed.index))
    entries: list[Entry] = []
    restated = given[:0]
    for arrival in (arrival for arrival in state.arrivals if arrival.status in ("held", "undone")):
        log = series.kept.log
        own = _with_content(series, log[log["batch"] == arrival.entry.id])
        if not trusted and _is_repeated(own, given):
            repeats = hashed(changes[["key", "content"]]).isin(hashed(own[["key", "content"]]))
            intake.batches += [arrival] if repeats.any() else []
            changes = changes[~repeats]
        elif arrival.status == "held" and len(own):
            if (own["key"].isin(given["key"]) | own["text_hash"].isin(given["text_hash"])).all():
                entries.append(Decided(batch=arrival.batch, status="replaced"))
            else:  # If that batch is accepted one day, what was said of its rows since still has to win.
                restated = pandas.concat([restated, given[given["key"].isin(own["key"])]])
    # A label under another of its names changes nothing now. It will, though, if a merge of two labels is undone.
    rows_now = series.rows()
    is_synonym = changes["is_same_row"] & (changes["label"] != changes["label_before"])
    names = (
        series.kind.cleaner.renamed_column(changes[column], rows_now.label_key) for column in ("label", "label_before")
    )
    synonyms = changes[is_synonym & (next(names) == next(names))]
    restated = pandas.concat([restated, synonyms[synonyms["answer"].isin(before["answer"])]])
    changes = changes.drop(synonyms.index)
    apart = [] if trusted else _set_apart(series, changes, before)
    changes = changes.drop([place for own, _ in apart for place in own.index])
    reason = None if trusted or changes.empty else reason_to_refuse(series, changes, before, command)
    if not reason:
        changes = with_scores(series, changes, whole)
    if not (trusted or reason or changes.empty) and (doubt := doubt_of_answers(series, changes, before)):
        reason = doubt.cause
        entries += [Decided(batch=earlier.batch, status="held", note=reason) for earlier in doubt.earlier]
    silent = [restated[~restated.index.isin(changes.index)], before[before["key"].isin(renamed)].assign(deleted=True)]
    parts = [(changes, pandas.concat([*silent, changes]), reason), *((own, own, cause) for own, cause in apart)]
    count = len(state.arrivals)
    for counted, stored, cause in parts:
        if len(stored):
            entries.append(batch := _entry(counted, stored, command, cause))
            series.kept.write(batch.id, stored)
    enter(series, *entries)
    intake.batches += state.arrivals[count:]
    return intake


def _with_content(series: OpenSeries, rows: DataFrame) -> DataFrame:
    """Rows with a number for what each says. A label counts as it was given, since a merge may be undone."""
    answered = series.rows().answered(rows, as_given=True)
    return answered.assign(content=hashed(answered[["period", "text_hash", "answer"]]).where(~rows["deleted"], 0))


def _as_first_kept(series: OpenSeries, rows: DataFrame) -> DataFrame:
    """A row that was kept without a group is known by its text alone. It stays so when it comes again as it is."""
    log = series.kept.log
    if (old := log[(log["group"] == 0) & (log["summary"] != "")].drop_duplicates("key", keep="last")).empty:
        return rows
    columns = ["period", "text_hash", "summary"]
    return rows.assign(group=rows["group"].mask(hashed(rows[columns]).isin(hashed(old[columns])), 0))


def _matched_by_text(rows: DataFrame, before: DataFrame) -> tuple[DataFrame, "pandas.Series"]:
    """Where only one of a given and a kept row has an id, their period and text say that they are one row.

    Returns the rows with the ids that they had, and for each row that gains one, the key that it had without.
    """
    rows = rows.reset_index(drop=True)
    plain = keys_of(rows.assign(id=""))
    named = before[before["id"] != ""]
    ids = pandas.Series(named["id"].to_numpy(), keys_of(named.assign(id="")))
    had = plain[rows["id"] == ""].map(ids[~ids.index.duplicated()]).dropna()
    rows.loc[had.index, "id"] = had
    rows = rows.assign(key=keys_of(rows)).drop_duplicates("key", keep="last")
    gains_an_id = (rows["id"] != "") & ~rows["key"].isin(before["key"]) & plain[rows.index].isin(before["key"])
    return rows.reset_index(drop=True), plain[rows.index][gains_an_id].set_axis(rows["key"][gains_an_id])


def _places(given: DataFrame, before: DataFrame, renamed: "pandas.Series") -> Array:
    """Where each given row is among the kept ones, or -1."""
    places = pandas.Index(before["key"]).get_indexer(given["key"])
    gains_an_id = given["key"].isin(renamed.index)
    places[gains_an_id] = pandas.Index(before["key"]).get_indexer(renamed[given["key"][gains_an_id]])
    return np.asarray(places)


def _changes(
    given: DataFrame, before: DataFrame, places: Array, whole: Collection[str], gains_an_id: "pandas.Series"
) -> DataFrame:
    """The rows that differ from the kept ones, each with whether it is `known`."""
    given = given.assign(known=places >= 0)
    known = given[given["known"]]
    old = (
        before[["content", "day", "origin", "group", "period", "label", "text_hash"]]
        .iloc[places[places >= 0]]
        .set_axis(known.index)
    )
    # Of two copies of a text in one period the later is kept, whichever of them arrives first.
    is_copy = (known["id"] == "") & ~known["period"].isin(whole)
    same_date = (known["day"] == old["day"]) | (is_copy & (known["day"] < old["day"]))
    for column in ("origin", "group"):
        given.loc[known.index, column] = old[column]
    for column in ("period", "label"):
        given[f"{column}_before"] = old[column].reindex(given.index, fill_value="")
    is_same_row = same_date & (known["text_hash"] == old["text_hash"]) & ~known["deleted"] & ~gains_an_id[known.index]
    given["is_same_row"] = is_same_row.reindex(given.index, fill_value=False)
    return given.drop(known.index[(known["content"] == old["content"]) & same_date & ~gains_an_id[known.index]])


def _is_repeated(batch: DataFrame, given: DataFrame) -> bool:
    """Whether a table brings a batch again, and has not mended it. Rows with a common label agree by chance too."""
    pairs = batch.merge(given, on="key", suffixes=("", "_now"))
    shares = (pairs[column].value_counts(normalize=True) for column in ("answer", "answer_now"))
    chance = next(shares).mul(next(shares), fill_value=0).sum()
    has_other_answer = (batch["group"] != 0) & batch["text_hash"].isin(given["text_hash"])
    comes_again = batch["key"].isin(given["key"]) | has_other_answer
    agreement = (pairs["content"] == pairs["content_now"]).sum() / max(comes_again.sum(), 1)
    return bool(len(pairs) and agreement >= _REPEATED and agreement - chance >= _REPEATED * (1 - chance))


def _set_apart(series: OpenSeries, changes: DataFrame, before: DataFrame) -> list[tuple[DataFrame, str]]:
    """The rows that are held by themselves, while the others go on, each group with its cause."""
    rows = changes[~changes["deleted"]]
    latest = date.today().toordinal() + 1  # Somewhere it is tomorrow already.
    earliest = before["day"].min() - 366 * _YEARS_BEFORE if len(before) and series.state.has_trained else 0
    is_stray = ~rows["day"].between(earliest, latest)
    dates = some(rows["date"][is_stray].unique(), 3)
    apart = [
        (rows[is_stray], f"Its dates, {dates}, lie in the future or over {_YEARS_BEFORE} years before all other rows.")
    ]
    if series.state.has_trained and series.kind.answer == "label":
        known = known_labels(series, before)
        joined = joined_labels({label for label in rows["answer"].unique() if label not in known}, known)
        cause = (
            f"Labels such as {some(map(repr, joined), 1):.80} look like several in one cell, and would each be a class."
        )
        apart.append((rows[~is_stray & rows["answer"].isin(joined)], cause))
    return apart


def _entry(changes: DataFrame, stored: DataFrame, command: str, held: str | None) -> Batch:
    known = int(changes["known"].sum())
    deleted = int(changes["deleted"].sum())
    return Batch(
        id=uuid.uuid4().hex,
        command=command,
        periods=tuple(sorted({*stored["period"], *changes["period_before"]} - {""})),
        new=len(changes) - known,
        corrected=known - deleted,
        deleted=deleted,
        held=bool(held),
        note=held,
    )
