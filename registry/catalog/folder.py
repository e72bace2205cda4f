"""A catalog in a folder, with MLflow's `mlflow.db`.

MLflow's client writes that. It is read with plain SQL, since importing the client takes longer than building a model.
"""

import sqlite3
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import ClassVar, Literal
from urllib.parse import quote

from registry.catalog import mlflow_tags
from registry.catalog.client import create_tables
from registry.catalog.earlier_catalogs import unfinished_write
from registry.catalog.ledger import FOLDER, Page
from registry.catalog.mlflow_catalog import MlflowCatalog, States, index_of
from registry.catalog.model_state import ModelState
from registry.catalog.records import ModelRecord, Snapshot, Trouble, VersionRecord
from registry.errors import StoreError, explaining_a_full_disk
from registry.store.files import new_file, read_at_most, write_file
from registry.store.folder import FolderStore
from registry.values.documents import Document
from registry.values.index import Index

MARKER = "tvec.json"
DATABASE = "mlflow.db"
_EARLIER_JOURNAL = "journal.json"


class Marker(Document):
    """The file that says that a folder is a registry, and of which format."""

    newest_format: ClassVar[int] = 2
    format: Literal[1, 2] = 2  # type: ignore[assignment]


class FolderCatalog(MlflowCatalog):
    """The catalog of a registry in a folder."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.database = root / DATABASE
        super().__init__(sqlite_uri(self.database), lambda: FolderStore(root / "store"))

    def exists(self) -> bool:
        """Whether the folder is a registry, or has the store of one."""
        return bool(self._marker()) or (self.root / "store" / FOLDER).is_dir()

    def create(self) -> None:
        """Make the folder a registry. The caller holds the store's lock. A kill leaves no half-made database."""
        if not self.database.exists():
            with new_file(self.database) as temporary, self.explained():
                create_tables(sqlite_uri(temporary))
            vars(self).pop("client", None)
        if self._marker() != Marker():
            write_file(self.root / MARKER, Marker().to_bytes())

    def warm_up(self) -> None:
        super().warm_up()
        self.create()

    def read(self, tasks: Collection[str] = ()) -> Snapshot:
        if not self.exists():
            return Snapshot()
        snapshot = super().read(tasks)
        if not snapshot.index.versions and not self.database.exists():
            return Snapshot(troubles=(Trouble(f"{self.database} is missing. Restore it, or run `tvec recover`."),))
        return snapshot

    def models(self, tasks: Collection[str]) -> list[ModelRecord]:
        patterns = [f"%.{task}.%" for task in tasks] or ["%.%.%"]
        where = f"WHERE {' OR '.join(['name LIKE ?'] * len(patterns))}"
        tags = defaultdict[str, dict[str, str]](dict)
        aliases = defaultdict[str, dict[str, int]](dict)
        if not self.database.exists():
            return []
        with self._connection() as sql:
            for name, tag, value in sql.execute(
                f"SELECT name, key, value FROM registered_model_tags {where}", patterns
            ):
                tags[name][tag] = value
            query = f"SELECT name, alias, version FROM registered_model_aliases {where}"
            for name, alias, number in sql.execute(query, patterns):
                aliases[name][alias] = number
            query = f"SELECT name, description, last_updated_time FROM registered_models {where} ORDER BY name"
            return mlflow_tags.our_models(
                ModelRecord(name, tags[name], aliases[name], text or "", updated=updated)
                for name, text, updated in sql.execute(query, patterns)
            )

    def versions(self, name: str) -> list[VersionRecord]:
        tags = defaultdict[int, dict[str, str]](dict)
        live = """
            SELECT version, source, run_id, description FROM model_versions
            WHERE name = ? AND current_stage != 'Deleted_Internal' ORDER BY version
        """
        with self._connection() as sql:
            query = "SELECT version, key, value FROM model_version_tags WHERE name = ?"
            for number, tag, value in sql.execute(query, [name]):
                tags[number][tag] = value
            return [
                VersionRecord(number, source or "", run, text or "", tags[number])
                for number, source, run, text in sql.execute(live, [name])
            ]

    def ledger_id(self, models: Iterable[ModelRecord]) -> str:
        return "folder"

    def stamp(self, models: list[ModelRecord]) -> object:
        return models, self.store().read(f"{FOLDER}folder.contents", Marker.limit)

    def _states_of(self, models: list[ModelRecord], pages: Mapping[str, Page], strict: bool) -> States:
        states = dict(super()._states_of(models, pages, strict))
        if begun := unfinished_write(self.root / _EARLIER_JOURNAL):
            index = index_of(states).with_versions(begun.versions).with_evidence(begun.evidence)
            for series, (first, *_) in index.series.items():
                model = states[first.name].model if first.name in states else ModelRecord(first.name)
                states[first.name] = ModelState(Page(name=first.name, pending=True), model, index.only([series]))
        return states

    def _write(self, states: States, after: Index, mend: bool) -> None:
        vars(self).pop("client", None)  # The folder may have been replaced since the last write.
        self.create()
        super()._write(states, after, mend)
        (self.root / _EARLIER_JOURNAL).unlink(missing_ok=True)

    def _marker(self) -> Marker | None:
        path = self.root / MARKER
        return Marker.parse(read_at_most(path, Marker.limit), path) if path.is_file() else None

    @contextmanager
    def _connection(self) -> Iterator[sqlite3.Connection]:
        try:
            # Read-write mode creates nothing, and lets SQLite roll back what a killed writer left.
            with (
                explaining_a_full_disk(),
                closing(sqlite3.connect(f"{self.database.as_uri()}?mode=rw", uri=True, timeout=60)) as connection,
            ):
                connection.execute("BEGIN")
                yield connection
        except sqlite3.Error as error:
            raise StoreError(
                f"{self.database} cannot be read ({error}). Move it away, and run `tvec recover`."
            ) from None


def sqlite_uri(database: Path) -> str:
    """A database's path as MLflow takes it."""
    return "sqlite:///" + "".join(quote(letter) if letter in "%?" else letter for letter in str(database))
