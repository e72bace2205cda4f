"""A series' kept rows: a Parquet file for each batch, and a copy of all the earlier ones in one."""

import math
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pandas
import pyarrow
from pandas import DataFrame

from pipelines.data.table import COLUMNS, frame_of, keys_of
from pipelines.series.journal.entries import Forgot
from pipelines.series.journal.storage import MOST_UNCOPIED
from registry.data.kept import BATCHES, read_parquet_with_header, write_parquet
from registry.data.sampling import text_hash
from registry.errors import DamagedError
from registry.store.objects import Store
from registry.values.documents import Document

UNSCORED = {"scored_at": 0, "served": "", "confidence": math.nan, "loss": math.nan, "weight": math.nan}
"""The columns of a score on arrival, as a row without one has them.

`scored_at` is the length of the journal at the time. A classifier has its answer and that answer's probability, and
another kind its two counts.
"""
_STORED = [*COLUMNS, "deleted", *UNSCORED]
_COPY = f"{BATCHES}copy.parquet"


class _Copied(Document):
    batches: list[str]


class KeptRows:
    """The rows of a journal's batches."""

    def __init__(self, store: Store, writable: bool) -> None:
        self.store = store
        self.writable = writable
        self.log = frame_of({"text": []}).assign(deleted=False, batch="", key=0, **UNSCORED).astype({"key": "uint64"})
        """The rows of every batch, in order of arrival, each with its `batch` and its `key`."""
        self._read: list[str] = []
        self._written: dict[str, pyarrow.Table] = {}
        self._copied = 0

    def read(self, batches: Sequence[str]) -> None:
        """Have the log hold these batches, of which it may have the first few."""
        tables = []
        if batches and not self._read:
            with suppress(DamagedError):  # The copy only saves requests.
                table, header = read_parquet_with_header(self.store, _COPY)
                if (copied := _Copied.parse(header, _COPY).batches) == batches[: len(copied)]:
                    tables = [table]
                    self._read = copied
                    self._copied = len(copied)
        with ThreadPoolExecutor(8) as pool:
            tables += pool.map(self._table_of, batches[len(self._read) :])
        if tables:
            rows = pyarrow.concat_tables(map(_with_later_columns, tables), promote_options="permissive").to_pandas()
            self.log = pandas.concat([self.log, rows.assign(key=keys_of(rows))], ignore_index=True)
        self._read = list(batches)

    def write(self, batch: str, rows: DataFrame) -> None:
        """Store a batch's rows, before the journal names it. Unless they are saved, they count only for this object."""
        if self.writable:
            write_parquet(self.store, _key(batch), rows[_STORED], Document())
        self._written[batch] = pyarrow.Table.from_pandas(rows[_STORED], preserve_index=False)

    def table(self, batches: Collection[str]) -> DataFrame:
        """The latest state of each row over some batches."""
        latest = self.log[self.log["batch"].isin(batches)].drop_duplicates("key", keep="last")
        return latest[~latest["deleted"]]

    def copy_if_due(self) -> None:
        """Bring the copy up to date, if it is far behind. The caller holds the store's lock."""
        if len(self._read) - self._copied >= MOST_UNCOPIED:
            write_parquet(self.store, _COPY, self.log[[*_STORED, "batch"]], _Copied(batches=self._read))
            self._copied = len(self._read)

    def erase(self, unwanted: "pandas.Series") -> None:
        """Write the batches again without some rows of the log, and delete the files that no entry names."""
        touched = self.log.loc[unwanted, "batch"].unique()
        self.log = self.log[~unwanted]
        for batch in touched:
            write_parquet(self.store, _key(batch), self.log.loc[self.log["batch"] == batch, _STORED], Document())
        for key in {*self.store.listing(BATCHES), *self.store.listing("tmp/")}.difference(map(_key, self._read)):
            if key.endswith(".parquet") or key.startswith("tmp/"):
                self.store.delete(key)
        self._copied = 0

    def _table_of(self, batch: str) -> pyarrow.Table:
        table = self._written.pop(batch, None) or read_parquet_with_header(self.store, _key(batch))[0]
        return table.append_column("batch", pyarrow.repeat(pyarrow.scalar(batch, "large_string"), len(table)))


def are_forgotten(rows: DataFrame, forgotten: Sequence[Forgot]) -> "pandas.Series":
    """Which of some rows have a text or an id that was erased."""
    found = rows["text_hash"].isin([text for forgot in forgotten for text in forgot.texts])
    if ids := {row_id for forgot in forgotten for row_id in forgot.ids}:
        found |= rows["id"].isin([row_id for row_id in rows["id"].unique() if row_id and text_hash(row_id) in ids])
    return found


def _with_later_columns(table: pyarrow.Table) -> pyarrow.Table:
    """A batch of an earlier release has neither scores nor groups."""
    for name, blank in (UNSCORED | {"group": pyarrow.scalar(0, "uint64")}).items():
        if name not in table.column_names:
            table = table.append_column(name, pyarrow.repeat(blank, len(table)))
    return table


def _key(batch: str) -> str:
    return f"{BATCHES}{batch}.parquet"
