"""`forget`: erase some rows, and replace all that has learnt from them."""

from collections.abc import Mapping
from typing import Any

from pipelines.series.intake.identities import identities
from pipelines.series.journal.entries import Called, Forgot
from pipelines.series.opened import OpenSeries
from pipelines.series.opening import enter
from pipelines.series.recognising import recognise
from pipelines.series.reporting.summary import UpdateReport
from pipelines.series.running import report_of, rest, settle
from registry.data.sampling import text_hash
from registry.data.sources import Source
from registry.data.tables.fields import names_of
from registry.data.tables.memory import Table
from registry.errors import InputError, some


def forget(series: OpenSeries, table: Table, data: Mapping[str, Any] | None, why: str | None) -> UpdateReport:
    """Erase every revision of some rows, known by text or id. They stay out if they come again."""
    source = Source.inheriting(table, data, series.task.data.model_dump())
    named, unreadable = identities(source, series.kind.cleaner)
    texts = {*named["text_hash"].tolist()} - {0}
    ids = {*named["id"]} - {""}
    if not (texts or ids):
        columns = some(map(repr, filter(None, [*names_of(source.data.columns.text), source.data.columns.id])))
        raise InputError(f"{source.data.origin} names no row to forget: it has no value in {columns}.")
    recognise(series)
    log = series.kept.log
    is_matched = named["text_hash"].isin(log["text_hash"]) | named["id"].isin({*log["id"]} - {""})
    ids |= {*log.loc[log["text_hash"].isin(texts), "id"]} - {""}
    unwanted = log["text_hash"].isin(texts) | log["id"].isin(ids)
    gone = texts | {*log.loc[unwanted, "text_hash"].tolist()} - {*log.loc[~unwanted, "text_hash"].tolist()}
    records = {version.exact: series.records.get(version) for version in series.own.versions}
    vectors = [vector for vector, record in records.items() if not record or record.has_learnt(gone)]
    without_rows = {v.vector for own in series.state.periods.values() for v in own.versions if not v.reach}
    vectors = [vector for vector in vectors if records[vector] or vector in without_rows]
    forgot = Forgot(
        ids=tuple(sorted(map(text_hash, ids))), texts=tuple(sorted(texts)), vectors=tuple(vectors), note=why
    )
    remarks = [f"Erased {log.loc[unwanted, 'key'].nunique()} kept rows."]
    if missed := [*unreadable, *named.loc[~is_matched, "place"]]:
        remarks.append(f"No kept row matches {some(missed, 20)}.")
    enter(series, forgot)
    steps = settle(series, Called(command="forget", promote=series.task.promote))
    rest(series)
    return report_of(series, steps, remarks=[*remarks, *_what_is_left(series, forgot)])


def _what_is_left(series: OpenSeries, forgot: Forgot) -> list[str]:
    state = series.state
    remarks = []
    if any(version.retired and not version.absent for version in series.own.versions):
        remarks.append("The versions that had learnt from them are retired. `tvec gc` deletes their weights.")
    versions = (version for own in state.periods.values() for version in own.versions)
    if unknown := dict.fromkeys(v.period for v in versions if v.vector in forgot.vectors and state.lacks_rows(v)):
        remarks.append(
            f"The earlier rows of {some(unknown)} are not kept here, so those vectors may still have learnt from them. "
            "Give the whole table to `tvec update --whole`, and then run `tvec gc`."
        )
    if any(getattr(arrival.entry, "command", None) == "project" for arrival in state.arrivals):
        remarks.append(
            "DVC's cache and remote are your history, and still have them. Remove the rows from the table, run "
            "`dvc repro`, delete `.tvec/`, and purge the old copies with `dvc gc --workspace --cloud`."
        )
    return remarks
