"""A series' kept rows: an immutable Parquet file for what each call added, changed or deleted."""

import uuid
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import datetime
from typing import Literal, TypeAlias

import pandas
import pyarrow
from pandas import DataFrame

from pipelines.data.table import COLUMNS, frame_of, keys_of
from registry.rows.kept import read_parquet_with_header, write_parquet
from registry.store.objects import Store
from registry.values.documents import Document
from registry.values.version import now

BatchState: TypeAlias = Literal["accepted", "held", "undone"]
_STORED = [*COLUMNS, "deleted"]


class BatchHeader(Document):
    """How a batch arrived."""

    created: str
    command: str
    """`train`, `update`, or `project`."""
    new: int = 0
    corrected: int = 0
    deleted: int = 0
    held: str | None = None
    """Why the batch was not trusted."""


@dataclass
class RowBatch:
    """One batch, and what has become of it."""

    id: str
    header: BatchHeader
    state: BatchState


class KeptRows:
    """The batches in a store. A decision about one is a file of its own, so two stores join by copying files."""

    def __init__(self, store: Store) -> None:
        self.store = store
        files = sorted(item for item in store.listing("batches/").items() if item[0].endswith(".parquet"))
        with ThreadPoolExecutor(8) as pool:
            read = list(pool.map(lambda item: read_parquet_with_header(store, item[0], item[1].size), files))
        self.batches: dict[str, RowBatch] = {}
        """The batches by id, oldest first."""
        tables = []
        for (key, _), (table, header) in zip(files, read, strict=True):
            batch = self._list(key.removeprefix("batches/").removesuffix(".parquet"), BatchHeader.parse(header, key))
            tables.append(table.append_column("batch", pyarrow.repeat(batch.id, len(table))))
        for key in sorted(store.listing("decisions/")):
            _, batch_id, state = key.split(".")
            if batch_id in self.batches:
                self.batches[batch_id].state = "accepted" if state == "accepted" else "undone"
        nothing = frame_of({"text": []}).assign(deleted=False, batch="")
        log = pyarrow.concat_tables(tables, promote_options="permissive").to_pandas() if tables else nothing
        self.log = log.assign(key=keys_of(log))
        """The rows of every batch, in order of arrival, each with its `batch` and its `key`."""

    def table(self, command: str | None = None) -> DataFrame:
        """The latest state of each row over the accepted batches, or over those of one command."""
        accepted = [
            b.id for b in self.batches.values() if b.state == "accepted" and command in (None, b.header.command)
        ]
        latest = self.log[self.log["batch"].isin(accepted)].drop_duplicates("key", keep="last")
        return latest[~latest["deleted"]]

    def add(self, rows: DataFrame, header: BatchHeader, save: bool) -> RowBatch:
        """Make some rows a batch. Unless it is saved, it counts only for this object."""
        batch = self._list(f"{_stamp(header.created)}-{uuid.uuid4().hex[:8]}", header)
        if save:
            self._write(batch, rows)
        self.log = pandas.concat([self.log, rows.assign(batch=batch.id)[self.log.columns]], ignore_index=True)
        return batch

    def decide(self, batch: RowBatch, state: BatchState) -> None:
        """Accept a batch, or undo it."""
        self.store.write(f"decisions/{_stamp(now())}.{batch.id}.{state}", b"")
        batch.state = state

    def erase(self, unwanted: "pandas.Series") -> None:
        """Write the batches again, without some rows of the log."""
        touched = self.log.loc[unwanted, "batch"].unique()
        self.log = self.log[~unwanted]
        for batch_id in touched:
            self._write(self.batches[batch_id], self.log[self.log["batch"] == batch_id])

    def _list(self, batch_id: str, header: BatchHeader) -> RowBatch:
        return self.batches.setdefault(batch_id, RowBatch(batch_id, header, "held" if header.held else "accepted"))

    def _write(self, batch: RowBatch, rows: DataFrame) -> None:
        write_parquet(self.store, f"batches/{batch.id}.parquet", rows[_STORED], batch.header)


def _stamp(time: str) -> str:
    return f"{datetime.fromisoformat(time):%Y%m%dT%H%M%S%f}"
