"""The checks of a batch that need no model."""

from pandas import DataFrame

from pipelines.data.revisions import is_revision
from pipelines.data.split import Summary
from pipelines.project.readability import why_unreadable
from pipelines.series.opened import OpenSeries
from registry.values.display import LEAST_TO_COMPARE
from registry.values.labels import same_label


def reason_to_refuse(series: OpenSeries, changes: DataFrame, before: DataFrame, command: str) -> str | None:
    """What is suspect about some changes to the rows that were kept `before`, if anything is."""
    rows = changes[~changes["deleted"]]
    if len(rows) >= LEAST_TO_COMPARE and (reason := why_unreadable(series.task, rows, lambda: series.base_folder)):
        return reason
    if not series.state.has_trained:
        return None
    return _too_many_deletions(changes, before, command) or _reused_ids(rows, before)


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
