"""Turn a table into a batch: what it adds, changes and deletes, and whether that can be trusted."""

from collections.abc import Collection
from datetime import date

import pandas
from pandas import DataFrame

from pipelines.data.table import hashed
from pipelines.upkeep.batches import BatchHeader, RowBatch
from pipelines.upkeep.series import Upkeep
from pipelines.upkeep.vetting import reason_to_hold
from registry.errors import some
from registry.values.labels import same_label
from registry.values.version import now

_YEARS_BEFORE = 10
"""A row that is this much older than all kept ones has most likely a mistyped date."""
_REPEATED = 0.9
"""A table repeats a batch if this share of their common rows are the same in both."""


def take_in(upkeep: Upkeep, rows: DataFrame, command: str, whole: Collection[str], save: bool) -> list[RowBatch]:
    """Keep what is new in a table. Returns the batches that it made, and the held or undone ones that it repeats.

    In the `whole` periods, what the table lacks is deleted. A project answers only for the rows that it brought itself.
    """
    kept = upkeep.kept
    before = _with_content(upkeep, kept.table("project" if command == "project" else None))
    lacking = before[before["period"].isin(whole) & ~before["key"].isin(rows["key"])]
    given = pandas.concat([rows.assign(deleted=False), lacking[rows.columns].assign(deleted=True)], ignore_index=True)
    given = _with_content(upkeep, given)
    changes = _changes(given, before, whole)
    batches = []
    if trusted := upkeep.rule == "always":
        implausible = changes[:0]
    else:
        for batch, contents in _repeated_batches(upkeep, given) if upkeep.versions else ():
            if (repeats := hashed(changes[["key", "content"]]).isin(contents)).any():
                batches.append(batch)
                changes = changes[~repeats]
        latest = date.today().toordinal() + 1  # Somewhere it is tomorrow already.
        earliest = before["day"].min() - 366 * _YEARS_BEFORE if len(before) and upkeep.versions else 0
        implausible = changes[~changes["day"].between(earliest, latest) & ~changes["deleted"]]
        changes = changes.drop(implausible.index)
    if len(changes):
        reason = None if trusted else reason_to_hold(upkeep, changes, before, whole)
        batches.append(kept.add(changes, _header(changes, command, reason), save))
    if len(implausible):
        dates = some(implausible["date"].unique(), 3)
        reason = f"Its dates, {dates}, lie in the future or over {_YEARS_BEFORE} years before all other rows."
        batches.append(kept.add(implausible, _header(implausible, command, reason), save))
    upkeep.read_again()
    return batches


def _with_content(upkeep: Upkeep, rows: DataFrame) -> DataFrame:
    """Rows with a number for what training would learn from each. A label counts by its present name."""
    answered = upkeep.answers(rows, lambda label: same_label(upkeep.changes.name(label)))
    return answered.assign(content=hashed(answered[["period", "text_hash", "answer"]]).where(~rows["deleted"], 0))


def _changes(given: DataFrame, before: DataFrame, whole: Collection[str]) -> DataFrame:
    """The rows that differ from the kept ones, each with whether it is `known`."""
    places = pandas.Index(before["key"]).get_indexer(given["key"])
    given = given.assign(known=places >= 0)
    known = given[given["known"]]
    old = before[["content", "day", "origin"]].iloc[places[places >= 0]].set_axis(known.index)
    # Of two copies of a text in one period the later is kept, whichever of them arrives first.
    is_copy = (known["id"] == "") & ~known["period"].isin(whole)
    same_date = (known["day"] == old["day"]) | (is_copy & (known["day"] < old["day"]))
    given.loc[known.index, "origin"] = old["origin"]
    return given.drop(known.index[(known["content"] == old["content"]) & same_date])


def _repeated_batches(upkeep: Upkeep, given: DataFrame) -> list[tuple[RowBatch, "pandas.Series"]]:
    """The held or undone batches that a table brings again, with their rows' hashes. A mended one is not among them."""
    log = upkeep.kept.log
    found = []
    for batch in upkeep.kept.batches.values():
        if batch.state != "accepted":
            own = _with_content(upkeep, log[(log["batch"] == batch.id) & log["key"].isin(given["key"])])
            contents = hashed(own[["key", "content"]])
            if len(own) and contents.isin(hashed(given[["key", "content"]])).mean() >= _REPEATED:
                found.append((batch, contents))
    return found


def _header(changes: DataFrame, command: str, held: str | None) -> BatchHeader:
    known = int(changes["known"].sum())
    deleted = int(changes["deleted"].sum())
    return BatchHeader(
        created=now(), command=command, new=len(changes) - known, corrected=known - deleted, deleted=deleted, held=held
    )
