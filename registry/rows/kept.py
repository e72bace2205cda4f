"""The private place where a series keeps its rows, and the record there of the rows behind each vector."""

import os
from pathlib import Path
from typing import Any, NamedTuple

from platformdirs import user_data_path

from registry.errors import DamagedError, gist
from registry.store.folder import FolderStore
from registry.store.objects import Progress, Store
from registry.store.s3 import Bucket
from registry.values.documents import Document, digest
from registry.values.version import Series

RECORDS = "trained/"
_HEADER = b"time_vectors"


class PrivateFolder(FolderStore):
    """A folder that only its owner can read, and that git ignores."""

    def write(self, key: str, data: bytes) -> None:
        self.root.mkdir(0o700, parents=True, exist_ok=True)
        (self.root / ".gitignore").write_text("*\n")
        super().write(key, data)

    def take(self, key: str, finished: Path, progress: Progress | None = None) -> None:
        finished.chmod(0o600)
        super().take(key, finished)


def rows_store(registry: str, series: Series) -> Store:
    """Where a series' rows lie: under `TVEC_ROWS`, or beside the registry's folder, or for a URL in the user's data."""
    usual = user_data_path("time-vectors") / digest(registry)[:16] if "://" in registry else f"{registry}-rows"
    root = os.environ.get("TVEC_ROWS") or str(usual)
    name = f"{series.domain}.{series.task}.{series.base[:12]}"
    return Bucket(f"{root}/{name}") if "://" in root else PrivateFolder(Path(root).expanduser().resolve() / name)


def write_parquet(store: Store, key: str, rows: Any, header: Document) -> None:
    """Store a DataFrame, with a document that describes it."""
    import pyarrow.parquet

    table = pyarrow.Table.from_pandas(rows, preserve_index=False).replace_schema_metadata({_HEADER: header.to_bytes()})
    buffer = pyarrow.BufferOutputStream()
    pyarrow.parquet.write_table(table, buffer, compression="zstd", write_page_checksum=True)
    store.write(key, buffer.getvalue().to_pybytes())


def read_parquet_with_header(store: Store, key: str, size: int) -> tuple[Any, bytes]:
    """The Arrow table and the document that `write_parquet` stored."""
    import pyarrow.parquet

    try:
        data = pyarrow.BufferReader(store.read(key, size) or b"")
        table = pyarrow.parquet.ParquetFile(data, page_checksum_verification=True).read()
        return table, table.schema.metadata[_HEADER]
    except (pyarrow.ArrowException, OSError, KeyError, TypeError) as error:
        raise DamagedError(f"{store}/{key} cannot be read: {gist(error)} Restore it from a backup.") from None


class RecordHeader(Document):
    """Where the rows behind a vector came from."""

    sources: tuple[str, ...] = ()
    """The ids of the batches and changes of labels. There are none if the vector is older than its kept rows."""
    earlier_texts: tuple[int, ...] = ()
    """The hashes of the earlier periods' texts that its head was fitted to, and that no ancestor had learnt from."""
    earlier_batches: tuple[str, ...] = ()
    """The batches of the head's earlier rows, but for those that an ancestor had learnt from."""
    erased: bool = False
    """Whether a row that it was trained on has been forgotten since."""


class RowRecord(NamedTuple):
    """The rows that a vector's period had when it was trained."""

    rows: Any
    """A DataFrame with each row's `text_hash`, `origin` and `answer`, and whether it was `trained` on."""
    header: RecordHeader = RecordHeader()

    @staticmethod
    def read(store: Store, key: str) -> "RowRecord | None":
        """The record under a key, if there is one."""
        if (size := store.size(key)) is None:
            return None
        table, header = read_parquet_with_header(store, key, size)
        return RowRecord(table.to_pandas(), RecordHeader.parse(header, f"{store}/{key}"))

    def without(self, texts: set[int]) -> "RowRecord":
        """The record once the texts with these hashes are forgotten."""
        found = self.rows["text_hash"].isin(texts)
        earlier = tuple(text for text in self.header.earlier_texts if text not in texts)
        erased = self.header.erased or earlier != self.header.earlier_texts or self.rows.loc[found, "trained"].any()
        header = self.header.model_copy(update={"earlier_texts": earlier, "erased": bool(erased)})
        return RowRecord(self.rows[~found], header)


def record_key(vector: str) -> str:
    """Where the record of a vector's rows lies."""
    return f"{RECORDS}{vector}.parquet"
