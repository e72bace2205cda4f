"""A catalog in a folder's `mlflow.db`.

MLflow's client writes it. It is read with plain SQL, since importing the client takes longer than building a model.
"""

import sqlite3
from collections import defaultdict
from collections.abc import Collection
from contextlib import closing, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any
from urllib.parse import quote

from registry.catalog.client import create_tables
from registry.catalog.ledger import FOLDER, Ledger
from registry.catalog.mlflow_catalog import MlflowCatalog
from registry.catalog.model_state import ModelState
from registry.catalog.records import ModelRecord, Snapshot, Trouble, VersionRecord
from registry.errors import RefusedError, StoreError, explaining_a_full_disk, warn
from registry.files import new_file, read_at_most, write_file
from registry.store.folder import FolderStore
from registry.values.documents import Document
from registry.values.index import Index

MARKER = "tvec.json"
DATABASE = "mlflow.db"


class Marker(Document):
    """The file that says that a folder is a registry, and of which format."""


class FolderCatalog(MlflowCatalog):
    """The catalog of a registry in a folder."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.database = root / DATABASE
        self.journal = root / "journal.json"
        super().__init__(sqlite_uri(self.database), lambda: FolderStore(root / "store"))

    def exists(self) -> bool:
        """Whether the folder is a registry, or has the store of one."""
        if (marker := self.root / MARKER).is_file():
            return bool(Marker.parse(read_at_most(marker, Marker.limit), marker))
        return (self.root / "store" / FOLDER).is_dir()

    def create(self) -> None:
        """Make the folder a registry. The caller holds the store's lock. A kill leaves no half-made database."""
        if not self.database.exists():
            with new_file(self.database) as temporary, self.explained():
                create_tables(sqlite_uri(temporary))
            vars(self).pop("client", None)
        if not (self.root / MARKER).is_file():
            write_file(self.root / MARKER, Marker().to_bytes())

    def warm_up(self) -> None:
        super().warm_up()
        self.create()

    def read(self, tasks: Collection[str] = (), fresh: bool = False) -> Snapshot:
        if not self.exists():
            return Snapshot()
        # A write that was under way at any time during the read is seen at one end of it.
        early = self._pending()
        snapshot = super().read((), fresh)
        late = self._pending()
        if not snapshot.index.versions and not self.database.exists():
            return Snapshot(troubles=(Trouble(f"{self.database} is missing. Restore it, or run `tvec recover`."),))
        if not (pending := late or early):
            return snapshot
        # What looks wrong half-way through a write is not.
        troubles = tuple(trouble for trouble in snapshot.troubles if trouble.series not in pending.series)
        return Snapshot(snapshot.index.with_versions(pending.versions).with_evidence(pending.evidence), troubles)

    def missing(self, ledger: Ledger) -> tuple[list[ModelState], list[Trouble]]:
        """No other catalog uses this store, so the model was lost, and its ledger stands for it."""
        counted = ledger.model_copy(update={"changes": max(ledger.changes, 1)})
        return [ModelState(ModelRecord(ledger.name, 0, {}, {}, []), counted, lambda _: None)], []

    def write(self, changes: Index) -> None:
        """Record some changes.

        A change takes several calls to MLflow. The journal makes it count from the first, all at once.
        """
        vars(self).pop("client", None)  # The folder may have been replaced since the last write.
        self.create()
        if pending := self._pending():
            try:
                self._carry_out(pending)
            except RefusedError as error:
                warn(str(error))
        if changes.versions or changes.evidence:
            self.client  # noqa: B018 - a database that MLflow refuses must not gain a journal
            write_file(self.journal, changes.sealed())
        self._carry_out(changes)

    def _carry_out(self, changes: Index) -> None:
        """A change that MLflow will always refuse leaves the journal, where it would block every write."""
        try:
            super().write(changes)
        except RefusedError as error:
            with suppress(FileNotFoundError):
                self.journal.replace(self.root / "refused.json")
            raise RefusedError(f"{error} The change is set aside in {self.root / 'refused.json'}.") from None
        self.journal.unlink(missing_ok=True)

    def _pending(self) -> Index | None:
        with suppress(FileNotFoundError):
            return Index.unseal(
                read_at_most(self.journal, Index.limit),
                self.journal,
                "Delete it and repeat the last command.",
            )
        return None

    def records(self, tasks: Collection[str], fresh: bool) -> list[ModelRecord]:
        if not self.database.exists():
            return []
        try:
            # Read-write mode creates nothing, and lets SQLite roll back what a killed writer left.
            with (
                explaining_a_full_disk(),
                closing(sqlite3.connect(f"{self.database.as_uri()}?mode=rw", uri=True, timeout=60)) as connection,
            ):
                connection.execute("BEGIN")
                connection.execute("SELECT 1 FROM registered_models LIMIT 1")
                stamp = [(s.st_ino, s.st_size, s.st_mtime_ns) for s in map(Path.stat, self.root.glob(f"{DATABASE}*"))]
                stamp.append(connection.execute(_ALIASES_AND_REVISIONS).fetchone())
                cached = _cache(self.database)
                if fresh or cached.get("stamp") != stamp:
                    cached.update(records=read_records(connection), stamp=stamp)
        except (sqlite3.Error, FileNotFoundError) as error:
            raise StoreError(
                f"{self.database} cannot be read ({error}). Move it away, and run `tvec recover`."
            ) from None
        return list(cached["records"])


# File times are too coarse to tell apart two writes in quick succession.
_ALIASES_AND_REVISIONS = """
    SELECT (SELECT group_concat(alias || version) FROM registered_model_aliases),
           (SELECT group_concat(key || value) FROM registered_model_tags),
           (SELECT count(*) FROM model_versions)
"""


@lru_cache(maxsize=8)
def _cache(database: Path) -> dict[str, Any]:
    """Shared by every `Registry` of this process, as `registry.resolve` makes a new one each time."""
    return {}


def read_records(connection: sqlite3.Connection) -> list[ModelRecord]:
    """Every registered model in MLflow's tables."""
    models = {
        name: ModelRecord(name, 0, {}, {}, []) for (name,) in connection.execute("SELECT name FROM registered_models")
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
    live = """
        SELECT name, version, source, run_id, description FROM model_versions
        WHERE current_stage != 'Deleted_Internal' ORDER BY version
    """
    for name, number, source, run, text in connection.execute(live):
        models[name].versions.append(VersionRecord(number, source or "", run, text or "", version_tags[name, number]))
    return [model._replace(tags=tags[name], aliases=aliases[name]) for name, model in sorted(models.items())]


def sqlite_uri(database: Path) -> str:
    """A database's path as MLflow takes it."""
    return "sqlite:///" + "".join(quote(letter) if letter in "%?" else letter for letter in str(database))
