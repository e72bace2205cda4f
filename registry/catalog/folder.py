"""A catalog in a folder's `mlflow.db`.

MLflow's client writes it. It is read with plain SQL, since importing the client takes longer than building a model.
"""

import sqlite3
from collections import defaultdict
from collections.abc import Collection
from contextlib import closing, suppress
from functools import lru_cache
from pathlib import Path
from urllib.parse import quote

from registry.catalog.records import ModelRecord, Snapshot, VersionRecord, snapshot_of
from registry.catalog.server import MlflowCatalog, client_for
from registry.errors import StoreError
from registry.files import new_file, read_at_most, write_file
from registry.values.documents import Document
from registry.values.index import Index

MARKER = "tvec.json"
DATABASE = "mlflow.db"


class Marker(Document):
    """Says that a folder is a registry, and of which format."""


class FolderCatalog(MlflowCatalog):
    """The catalog of a registry in a folder."""

    def __init__(self, root: Path) -> None:
        self.root, self.database, self.journal = root, root / DATABASE, root / "journal.json"
        super().__init__(sqlite_uri(self.database))

    def exists(self) -> bool:
        """Whether the folder is a registry."""
        marker = self.root / MARKER
        return marker.is_file() and bool(Marker.parse(read_at_most(marker, Marker.limit), marker))

    def create(self) -> None:
        """Make the folder a registry. The caller holds the store's lock. A kill leaves no half-made database."""
        if not self.database.exists():
            with new_file(self.database) as temporary, self.explained():
                client_for(sqlite_uri(temporary)).search_registered_models(max_results=1)
        if not self.exists():
            write_file(self.root / MARKER, Marker().to_bytes())

    def read(self, tasks: Collection[str] = ()) -> Snapshot:
        if not self.exists():
            return Snapshot()
        # A write that was under way at any time during the read is seen at one end of it.
        early, snapshot, late = self._pending(), self._committed(), self._pending()
        if not (pending := late or early):
            return snapshot
        return Snapshot(snapshot.index.with_versions(pending.versions).with_evidence(pending.evidence), snapshot.faults)

    def write(self, changes: Index) -> None:
        """Record some changes.

        A change takes several calls to MLflow. The journal makes it count from the first, all at once.
        """
        vars(self).pop("client", None)  # The folder may have been replaced since the last write.
        self.create()
        self._finish()
        if changes.versions or changes.evidence:
            self.client  # noqa: B018 - a database that MLflow refuses must not gain a journal
            write_file(self.journal, changes.sealed())
            self._finish()

    def _finish(self) -> None:
        if pending := self._pending():
            self._apply(pending, self._committed().index)
            self.journal.unlink()

    def _pending(self) -> Index | None:
        with suppress(FileNotFoundError):
            return Index.unseal(
                read_at_most(self.journal, Index.limit),
                self.journal,
                "Delete it and repeat the last command.",
            )
        return None

    def _committed(self) -> Snapshot:
        if not self.database.exists():
            return Snapshot()
        try:
            # Read-write mode creates nothing, and lets SQLite roll back what a killed writer left.
            with closing(sqlite3.connect(f"{self.database.as_uri()}?mode=rw", uri=True, timeout=60)) as connection:
                connection.execute("BEGIN")
                connection.execute("SELECT 1 FROM registered_models LIMIT 1")
                stamp = [(s.st_ino, s.st_size, s.st_mtime_ns) for s in map(Path.stat, self.root.glob(f"{DATABASE}*"))]
                stamp.append(connection.execute(_ALIASES_AND_REVISIONS).fetchone())
                cached = _cache(self.database)
                if cached.get("stamp") != stamp:
                    cached.update(snapshot=snapshot_of(read_records(connection)), stamp=stamp)
        except (sqlite3.Error, FileNotFoundError) as error:
            raise StoreError(
                f"{self.database} cannot be read ({error}). Restore it, or pull into a new folder."
            ) from None
        snapshot = cached["snapshot"]
        assert isinstance(snapshot, Snapshot)
        return snapshot


# File times are too coarse to tell apart two writes in quick succession.
_ALIASES_AND_REVISIONS = """
    SELECT (SELECT group_concat(alias || version) FROM registered_model_aliases),
           (SELECT group_concat(key || value) FROM registered_model_tags),
           (SELECT count(*) FROM model_versions)
"""


@lru_cache(maxsize=8)
def _cache(database: Path) -> dict[str, object]:
    """Shared by every `Registry` of this process, as `registry.resolve` makes a new one each time."""
    return {}


def read_records(connection: sqlite3.Connection) -> list[ModelRecord]:
    """Every registered model in MLflow's tables."""
    models = {
        name: ModelRecord(name, {}, {}, []) for (name,) in connection.execute("SELECT name FROM registered_models")
    }
    tags: dict[str, dict[str, str]] = defaultdict(dict)
    aliases: dict[str, dict[str, int]] = defaultdict(dict)
    version_tags: dict[tuple[str, int], dict[str, str]] = defaultdict(dict)
    for name, tag, value in connection.execute("SELECT name, key, value FROM registered_model_tags"):
        tags[name][tag] = value
    for name, alias, number in connection.execute("SELECT name, alias, version FROM registered_model_aliases"):
        aliases[name][alias] = number
    for name, number, tag, value in connection.execute("SELECT name, version, key, value FROM model_version_tags"):
        version_tags[name, number][tag] = value
    live = "SELECT name, version, run_id FROM model_versions WHERE current_stage != 'Deleted_Internal'"
    for name, number, run in connection.execute(live):
        models[name].versions.append(VersionRecord(number, run, version_tags[name, number]))
    return [model._replace(tags=tags[name], aliases=aliases[name]) for name, model in sorted(models.items())]


def sqlite_uri(database: Path) -> str:
    """A database's path as MLflow takes it."""
    return "sqlite:///" + "".join(quote(letter) if letter in "%?" else letter for letter in str(database))
