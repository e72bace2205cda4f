"""The private place where a series keeps its rows, and the record there of the rows behind each vector."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from platformdirs import user_data_path
from pydantic import ConfigDict

from registry.errors import DamagedError, gist
from registry.store.folder import FolderStore
from registry.store.objects import Progress, Store
from registry.store.s3 import Bucket
from registry.values.documents import Document, digest
from registry.values.version import Series

BATCHES = "batches/"
RECORDS = "trained/"
CALIBRATION = "calibration.json"
_HEADER = b"time_vectors"


class PrivateFolder(FolderStore):
    """A folder that only its owner can read, and that git ignores."""

    @contextmanager
    def lock(self, wait: bool = True) -> Iterator[Callable[[], None]]:
        self._make()
        with super().lock(wait) as still_held:
            yield still_held

    def write(self, key: str, data: bytes) -> None:
        self._make()
        super().write(key, data)

    def create(self, key: str, data: bytes) -> bool:
        self._make()
        return super().create(key, data)

    def take(self, key: str, finished: Path, progress: Progress | None = None) -> None:
        finished.chmod(0o600)
        super().take(key, finished)

    def _make(self) -> None:
        self.root.mkdir(0o700, parents=True, exist_ok=True)
        (self.root / ".gitignore").write_text("*\n")


def rows_store(registry: str, series: Series) -> Store:
    """Where a series' rows and its journal lie."""
    return _store_at(registry, f"{series.domain}.{series.task}.{series.base[:12]}")


def stores_of_task(registry: str, task: str | None, domain: str | None) -> list[Store]:
    """The same for each series of a task that has any, whether or not the registry knows it."""
    names = {key.partition("/")[0] for key in _store_at(registry, "").listing(f"{domain}." if domain else "")}
    return [_store_at(registry, name) for name in sorted(names) if name.split(".")[1:2] == [task]]


def _store_at(registry: str, name: str) -> Store:
    """Rows lie under `TVEC_ROWS`, or beside the registry's folder, or for a URL in the user's data."""
    usual = user_data_path("time-vectors") / digest(registry)[:16] if "://" in registry else f"{registry}-rows"
    root = os.environ.get("TVEC_ROWS") or str(usual)
    return Bucket(f"{root}/{name}") if "://" in root else PrivateFolder(Path(root).expanduser().resolve() / name)


def write_parquet(store: Store, key: str, rows: Any, header: Document) -> None:
    """Store a DataFrame, with a document that describes it."""
    import pyarrow.parquet

    table = pyarrow.Table.from_pandas(rows, preserve_index=False).replace_schema_metadata({_HEADER: header.to_bytes()})
    buffer = pyarrow.BufferOutputStream()
    pyarrow.parquet.write_table(table, buffer, compression="zstd", write_page_checksum=True)
    store.write(key, buffer.getvalue().to_pybytes())


def read_parquet_with_header(store: Store, key: str) -> tuple[Any, bytes]:
    """The Arrow table and the document that `write_parquet` stored."""
    import pyarrow.parquet

    try:
        data = pyarrow.BufferReader(store.read(key, store.size(key) or 0) or b"")
        table = pyarrow.parquet.ParquetFile(data, page_checksum_verification=True).read()
        return table, table.schema.metadata[_HEADER]
    except (pyarrow.ArrowException, OSError, KeyError, TypeError) as error:
        raise DamagedError(f"{store}/{key} cannot be read: {gist(error)} Restore it from a backup.") from None


class Calibration(Document):
    """How often a series' newest vector was right on arrival, at each confidence."""

    vector: str
    bins: list[Any]
    """As a profile's `calibration`."""


class RecordHeader(Document):
    """What a vector has learnt of earlier periods."""

    model_config = ConfigDict(extra="allow")  # Release 0.4 said more, which its journal is made from.

    earlier_texts: tuple[int, ...] = ()
    """The hashes of the earlier periods' texts that it or its head learnt from, and that no ancestor had."""


class RowRecord(NamedTuple):
    """The rows that a vector's period had when it was trained."""

    rows: Any
    """A DataFrame with each row's `text_hash`, `origin` and `answer`, and whether it was `trained` on."""
    header: RecordHeader = RecordHeader()

    @staticmethod
    def read(store: Store, key: str) -> "RowRecord | None":
        """The record under a key, if there is one."""
        if store.size(key) is None:
            return None
        table, header = read_parquet_with_header(store, key)
        return RowRecord(table.to_pandas(), RecordHeader.parse(header, f"{store}/{key}"))

    def has_learnt(self, texts: set[int]) -> bool:
        """Whether the vector has learnt from any text with one of these hashes."""
        is_own = self.rows.loc[self.rows["text_hash"].isin(texts), "trained"].any()
        return bool(is_own) or not texts.isdisjoint(self.header.earlier_texts)

    def without(self, texts: set[int]) -> "RowRecord":
        """The record once the texts with these hashes are forgotten."""
        earlier = tuple(text for text in self.header.earlier_texts if text not in texts)
        header = self.header.model_copy(update={"earlier_texts": earlier})
        return RowRecord(self.rows[~self.rows["text_hash"].isin(texts)], header)


def record_key(vector: str) -> str:
    """Where the record of a vector's rows lies."""
    return f"{RECORDS}{vector}.parquet"
