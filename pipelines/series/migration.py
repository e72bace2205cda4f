"""The first entries of a series from before journals: what its batches, decisions, records and lineages say."""

import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from pipelines.series.journal.entries import Batch, Decided, Entry, Forgot, Relabelled, Retired, Trained
from pipelines.series.journal.following import exact_id, introduced
from pipelines.series.opened import OpenSeries
from registry.data.kept import BATCHES, read_parquet_with_header
from registry.values.documents import parse_json
from registry.values.period import Period
from registry.values.relabelling import Relabelling
from registry.values.version import Version

_TAKEN_OVER = "Later versions took its place."
_UNJUDGED = ("The task's `promote`", "It is the result of `dvc exp run`")


def earlier_entries(series: OpenSeries) -> list[Entry]:
    """The entries for all that an earlier release left, in the order of its timestamps, which it went by.

    What is current is not among them: it is entered as any choice is.
    """
    if any(choice.entry for choice in series.own.choices):
        return []
    events = [*_batches(series), *_changes_of_labels(series), *_versions(series)]
    entries: list[Entry] = []
    numbers: dict[str, int] = {}
    for _, event in sorted(events, key=lambda event: re.sub(r"\D", "", event[0])[:20]):
        if isinstance(event, Version):
            entries += _entries_of(series, event, entries)
        elif isinstance(event, tuple):
            entries += [Decided(batch=numbers[event[0]], status=event[1])] if event[0] in numbers else []
        else:
            numbers[event.id] = len(numbers) + 1
            entries.append(event)
    records = ((version, series.records.get(version)) for version in series.own.versions)
    erased = [
        version.exact for version, record in records if record and (record.header.model_extra or {}).get("erased")
    ]
    return [*entries, Forgot(vectors=tuple(erased))] if erased else entries


def _batches(series: OpenSeries) -> Iterator[tuple[str, Batch | tuple[str, Any]]]:
    store = series.journal.store
    keys = sorted(key for key in store.listing(BATCHES) if re.fullmatch(rf"{BATCHES}\d{{8}}T[\w-]+\.parquet", key))
    with ThreadPoolExecutor(8) as pool:
        for key, (table, data) in zip(
            keys, pool.map(lambda key: read_parquet_with_header(store, key), keys), strict=True
        ):
            header = parse_json(data, key)
            batch = Batch(
                id=key.removeprefix(BATCHES).removesuffix(".parquet"),
                periods=tuple(table["period"].unique().to_pylist()),
                held=bool(header["held"]),
                note=header["held"],
                time=header["created"],
                **{name: header[name] for name in ("command", "new", "corrected", "deleted")},
            )
            yield batch.time, batch
    for key in store.listing("decisions/"):
        if match := re.fullmatch(r"decisions/(\w+)\.([\w-]+)\.(accepted|undone)", key):
            yield match[1], (match[2], match[3])


def _changes_of_labels(series: OpenSeries) -> Iterator[tuple[str, Relabelled | tuple[str, Any]]]:
    for change in series.backend.planner(series.own).records(series.key):
        if isinstance(change, Relabelling) and change.undoes:
            yield change.created, (change.undoes, "undone")
        elif isinstance(change, Relabelling):
            stored = change.to_bytes().decode()
            yield change.created, Relabelled(id=change.id, change=stored, note=change.summary, time=change.created)


def _versions(series: OpenSeries) -> Iterator[tuple[str, Version]]:
    """An imported vector is entered only once it is current."""
    for version in series.own.versions:
        if version.origin.data_hash and not version.origin.compact_of:
            yield version.origin.registered or version.created, version


def _entries_of(series: OpenSeries, version: Version, before: list[Entry]) -> list[Entry]:
    origin = version.origin
    record = series.records.get(version)
    header = record.header.model_extra or {} if record else {}
    outcome = "live"
    if origin.staged:
        outcome = "blocked" if origin.staged.startswith(_UNJUDGED) else "staged"
    fields: dict[str, object] = {
        "outcome": outcome,
        "note": origin.staged,
        "time": origin.registered or version.created,
    }
    entries: list[Entry] = []
    if header.get("sources"):
        batches = [entry for entry in before if isinstance(entry, Batch) and entry.id in header["earlier_batches"]]
        earlier = {period for batch in batches for period in batch.periods if Period.parse(period) < version.span}
        reads = {version.period, *earlier}
        fields |= {"reach": len(before), "as_of": len(before), "reads": tuple(sorted(reads)), "partial": origin.amended}
    entered = {entry.vector for entry in before if isinstance(entry, Trained)}
    if origin.amended and exact_id(version.parent, series.own) not in entered:
        entries += [introduced(v, series.own) for v in series.own.versions if v.vector == version.parent][:1]
    entries.append(introduced(version, series.own).model_copy(update=fields))
    if version.retired and origin.withdrawn not in (None, _TAKEN_OVER):
        entries.append(Retired(period=version.period, vector=version.vector, note=origin.withdrawn))
    return entries
