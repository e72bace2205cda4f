"""Remove from every file of ours the rows that the journal says are forgotten. It can be repeated after a kill."""

import shutil

from pipelines.series.kept import are_forgotten
from pipelines.series.opened import OpenSeries, scratch_of
from registry.data.kept import RECORDS, RowRecord, write_parquet

_QUOTED = 30
"""A reason that has this much of a row's text quotes it."""


def erase_forgotten(series: OpenSeries) -> None:
    """The batches go last, since they say what else to look for."""
    state = series.state
    if not state.forgotten:
        return
    log = series.kept.log
    unwanted = are_forgotten(log, state.forgotten)
    if not (unwanted.any() or state.forgotten[-1].number > state.last_rest):
        return
    store = series.journal.store
    texts = {*log.loc[unwanted, "text_hash"].tolist()} - {*log.loc[~unwanted, "text_hash"].tolist()}
    texts |= {text for forgot in state.forgotten for text in forgot.texts}
    for key in store.listing(RECORDS):
        if key.endswith(".parquet") and "/." not in key and (record := RowRecord.read(store, key)):
            left = record.without(texts)
            if len(left.rows) < len(record.rows) or left.header != record.header:
                write_parquet(store, key, *left)
    series.records.forget_all()
    quotes = {text[:_QUOTED] for column in ("text", "summary") for text in log.loc[unwanted, column] if text}
    series.journal.erase_notes(lambda note: any(quote in note for quote in quotes))
    backtest = scratch_of(series.backend, series.key.task, "backtest")
    for folder in (series.scratch, backtest, backtest.with_suffix(".work")):
        shutil.rmtree(folder, ignore_errors=True)
    series.kept.erase(unwanted)
    store.purge()
