"""`undo`, `accept` and `forget`: an owner's decisions about kept rows. Each takes effect at once."""

from collections.abc import Mapping
from typing import Any

from pipelines.upkeep.series import Upkeep
from pipelines.upkeep.summary import Batches, ListedBatch, UpdateReport
from pipelines.upkeep.sync import Sync
from pipelines.upkeep.trying import try_sums
from registry.errors import InputError, some
from registry.rows.kept import RECORDS, RowRecord, write_parquet
from registry.rows.sampling import text_hash
from registry.rows.sources import Source, parts
from registry.tables.cells import no_columns
from registry.tables.fields import Cleaner, id_in
from registry.tables.memory import Table
from registry.values.version import now


def undo(upkeep: Upkeep, number: int | None) -> UpdateReport:
    """Leave out a batch or a change of labels: by default the last that still counts."""
    batch = _named(upkeep, number)
    if batch.status != "undone":
        if batch.id in upkeep.kept.batches:
            _check_any_left(upkeep, batch)
            upkeep.kept.decide(upkeep.kept.batches[batch.id], "undone")
        else:
            upkeep.backend.record(change.undoing() for change, _ in upkeep.relabellings if change.id == batch.id)
    return sync_after_decision(upkeep, f"Batch {batch.batch} is undone.")


def accept(upkeep: Upkeep, number: int) -> UpdateReport:
    """Take in a batch that was held or undone, in its place among the others."""
    batch = _named(upkeep, number)
    if batch.status != "accepted":
        if batch.id in upkeep.kept.batches:
            upkeep.kept.decide(upkeep.kept.batches[batch.id], "accepted")
        else:
            changes = (change for change, _ in upkeep.relabellings if change.id == batch.id)
            upkeep.backend.record(change.model_copy(update={"created": now()}) for change in changes)
    return sync_after_decision(upkeep, f"Batch {batch.batch} is accepted.")


def forget(upkeep: Upkeep, table: Table, data: Mapping[str, Any] | None) -> UpdateReport:
    """Erase every revision of some rows, known by text or id, and retire each vector that has learnt from them."""
    texts, ids = _texts_and_ids(Source.inheriting(table, data, upkeep.task.data.model_dump()), upkeep.kind.cleaner)
    log = upkeep.kept.log
    ids |= set(log.loc[log["text_hash"].isin(texts), "id"])
    unwanted = log["text_hash"].isin(texts) | log["id"].isin(ids - {""})
    texts |= set(log.loc[unwanted, "text_hash"]) - set(log.loc[~unwanted, "text_hash"])
    # The records go first, so that after a kill a repeated call still finds the rows.
    store = upkeep.kept.store
    for version in upkeep.versions:
        if (record := upkeep.records.get(version)) and not record.header.sources:
            upkeep.records.put(version, record)
    for key in store.listing(RECORDS):
        if record := RowRecord.read(store, key):
            left = record.without(texts)
            if len(left.rows) < len(record.rows) or left.header != record.header:
                write_parquet(store, key, *left)
    count = log.loc[unwanted, "key"].nunique()
    upkeep.kept.erase(unwanted)
    upkeep.scorer.prune()
    upkeep = Upkeep(upkeep.backend, upkeep.task, upkeep.series, upkeep.folder)
    sync = Sync(upkeep)
    steps = [step for step in sync.periods(upkeep.periods) if step.status != "waiting"]
    remarks = [f"Erased {count} kept rows."]
    if tainted := [version for version in upkeep.versions if sync.needs.is_tainted(version) and not version.retired]:
        sync.retire(tainted, "It has learnt from rows that were forgotten.")
        remarks.append("The versions that had learnt from them are retired. Run `tvec gc` to delete their weights.")
    try_sums(upkeep)
    if unknown := [version.period for version in upkeep.current if not sync.needs.in_hand(version)]:
        remarks.append(
            f"The earlier rows of {some(unknown)} are not kept here, so those vectors may still have learnt from them. "
            "Give the whole table, without them, to `tvec update --whole`."
        )
    return UpdateReport(upkeep.task.name, steps, remarks=remarks)


def sync_after_decision(upkeep: Upkeep, remark: str) -> UpdateReport:
    """Bring a series up to date after a decision."""
    upkeep.read_again()
    steps = Sync(upkeep).periods(upkeep.periods)
    try_sums(upkeep)
    return UpdateReport(upkeep.task.name, [step for step in steps if step.status != "waiting"], remarks=[remark])


def _named(upkeep: Upkeep, number: int | None) -> ListedBatch:
    batches = Batches.of(upkeep).batches
    found = [b for b in batches if (b.status != "undone" if number is None else str(b.batch) == str(number))]
    if not found:
        wanted = "to undo" if number is None else number
        raise InputError(f"{upkeep.task.name} has no batch {wanted}. `tvec batches {upkeep.task.name}` lists them.")
    return found[-1]


def _check_any_left(upkeep: Upkeep, batch: ListedBatch) -> None:
    others = [other for other in upkeep.kept.batches.values() if other.state == "accepted" and other.id != batch.id]
    if not others and any(version.origin.batch and not version.origin.amended for version in upkeep.current):
        raise InputError(f"Batch {batch.batch} has all the rows of {upkeep.task.name}, so no model would be left.")


def _texts_and_ids(source: Source, cleaner_class: type[Cleaner]) -> tuple[set[int], set[str]]:
    """The hashes of a table's texts, and its ids. It needs only one of the two columns."""
    columns = source.data.columns.model_dump(include={"text", "id"}, exclude_none=True)
    cleaner = cleaner_class(columns, needs=[], may_have=["text"])
    texts: set[int] = set()
    ids: set[str] = set()
    for part in parts(source, [] if "id" in columns else cleaner.names(["text"]), dated=False):
        for rows in cleaner.batches(part.batches, part.name):
            texts.update(map(text_hash, filter(None, rows.fields.get("text", ()))))
            ids.update(map(id_in, rows.cells.get("id", ())))
    if not (texts or ids):
        raise no_columns(source.data.origin, cleaner.names(columns), ())
    return texts, ids
