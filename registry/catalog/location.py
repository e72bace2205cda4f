"""From a registry's location to its catalog and store."""

import os
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from functools import cached_property
from pathlib import Path

from registry.catalog.client import without_password
from registry.catalog.folder import MARKER, FolderCatalog
from registry.catalog.mlflow_catalog import MlflowCatalog
from registry.catalog.pushed import PushedCatalog
from registry.catalog.records import Snapshot
from registry.catalog.server import ServerCatalog
from registry.errors import InputError, ResolveError
from registry.store.cached import CachedBucket
from registry.store.files import StrPath
from registry.store.folder import FolderStore
from registry.store.objects import Store
from registry.store.s3 import Bucket
from registry.values.index import Index
from registry.values.names import paper_hint


class Location:
    """Where a registry is: its catalog, and its store."""

    def __init__(self, location: StrPath | None = None) -> None:
        self.address = os.fspath(location or os.environ.get("TVEC_REGISTRY") or _nearest())
        self.catalog: MlflowCatalog | PushedCatalog
        if self.address.startswith("s3://"):
            self.catalog = PushedCatalog(Bucket(self.address))
        elif self.address.startswith(("http://", "https://")):
            self.catalog = ServerCatalog(self.address, lambda: self.origin)
        elif "://" in self.address:
            scheme = self.address.partition("://")[0]
            raise InputError(f"A registry is a folder, an s3:// URL or an MLflow server's URL, not {scheme}://.")
        else:
            self.catalog = FolderCatalog(Path(self.address).expanduser().resolve())
            if self.catalog.root.is_file():
                raise InputError(f"{self.address} is a file. Name the registry's folder.")
            self.address = str(self.catalog.root)

    def __str__(self) -> str:
        return without_password(self.address)

    @cached_property
    def store(self) -> Store:
        """The registry's objects. Objects in S3 are read through the cache."""
        if isinstance(self.catalog, FolderCatalog):
            self.catalog.exists()  # Refuses a newer format.
            return FolderStore(self.catalog.root / "store")
        where = self.address if isinstance(self.catalog, PushedCatalog) else os.environ.get("TVEC_STORE")
        if not where:
            raise InputError(f"The MLflow server {self} holds only names. Set TVEC_STORE to its s3://bucket/prefix.")
        return CachedBucket(where) if "://" in where else FolderStore(Path(where).resolve())

    @property
    def origin(self) -> Store:
        """The store itself, past any cache."""
        return self.store.origin if isinstance(self.store, CachedBucket) else self.store

    def read(self, tasks: Collection[str] = ()) -> Snapshot:
        """The catalog of a registry that has to exist."""
        if isinstance(self.catalog, FolderCatalog) and not self.catalog.exists():
            message = (
                f"The registry at {self} is empty or does not exist. Fill it with `tvec add`, `tvec pull` or "
                "`dvc repro`, or name another with --registry or TVEC_REGISTRY."
            )
            hints = filter(None, map(paper_hint, sorted(tasks)))
            raise ResolveError(" ".join([message, *hints]))
        return self.catalog.read(tasks)

    def check_writable(self) -> None:
        """Refuse to change a pushed registry."""
        if isinstance(self.catalog, PushedCatalog):
            raise InputError(f"{self} is a pushed registry, which is read-only. Change a local one and `tvec push` it.")

    @property
    def mlflow(self) -> MlflowCatalog:
        """The catalog of a registry that can be changed."""
        self.check_writable()
        assert isinstance(self.catalog, MlflowCatalog)
        return self.catalog

    def editing(self) -> AbstractContextManager[tuple[Index, Callable[[Index], Index]]]:
        """The index, held still, and a function that replaces it and returns it as the catalog then has it."""
        return self.mlflow.editing()


def _nearest() -> Path:
    folders = (folder / "mlruns" for folder in (Path.cwd(), *Path.cwd().parents))
    return next((folder for folder in folders if (folder / MARKER).is_file()), Path("mlruns"))
