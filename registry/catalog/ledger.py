"""The ledger: the authority on a registry's versions and choices. It lies in the store, with a page for each series."""

import hashlib
from collections.abc import Iterable
from contextlib import suppress
from typing import ClassVar, Literal

from cachetools import LRUCache

from registry.errors import DamagedError
from registry.store.objects import Store
from registry.values.documents import RECORD_LIMIT, Document
from registry.values.index import Index
from registry.values.names import Digest

FOLDER = "ledgers/"
_REMEDY = "Restore it, or run `tvec recover`, which writes it again from MLflow."


class _LedgerFile(Document):
    limit: ClassVar[int] = RECORD_LIMIT
    newest_format: ClassVar[int] = 2
    format: Literal[2] = 2  # type: ignore[assignment]


class Page(_LedgerFile):
    """One series, and what its model in MLflow said when this was written."""

    name: str
    index: Index = Index()
    aliases: dict[str, int] = {}
    """The aliases that MLflow had. One that differs now was moved by a person."""
    changes: int = 0
    """The model's count of writes. A model with a lower one comes from a backup."""
    pending: bool = False
    """Whether MLflow has yet to be told of something."""


class Contents(_LedgerFile):
    """The hash of each series' page. Replacing this file makes a change to any number of series at once."""

    pages: dict[str, Digest] = {}


_parsed = LRUCache[tuple[str, str], tuple[str, Page]](256)
"""The latest page of each series that this process has read, with its hash."""


class Ledger:
    """One registry's ledger. Several may share a store."""

    def __init__(self, store: Store, ledger_id: str) -> None:
        self.store = store
        self.id = ledger_id
        self._start = f"{FOLDER}{ledger_id}"

    def contents(self) -> dict[str, str]:
        """The hash of each series' page, by name."""
        data = self.store.read(f"{self._start}.contents", Contents.limit)
        return Contents.unseal(data, f"The ledger in {self.store}", _REMEDY).pages if data is not None else {}

    def page(self, name: str, sha256: str) -> Page:
        """The page of a series that has this hash."""
        known, page = _parsed.get((str(self.store), name), ("", None))
        if not page or known != sha256:
            data = self.store.read(f"{self._start}.{sha256}", Page.limit) or b""
            if hashlib.sha256(data).hexdigest() != sha256:
                raise DamagedError(f"The ledger's page for {name} in {self.store} is damaged. {_REMEDY}")
            page = Page.parse(data, f"The ledger's page for {name}")
            _parsed[str(self.store), name] = (sha256, page)
        return page

    def write(self, pages: Iterable[Page]) -> None:
        """Put in or replace pages, all at once. The caller holds the store's lock."""
        contents = {}
        with suppress(DamagedError):
            contents = self.contents()
        for page in pages:
            data = page.to_bytes()
            contents[page.name] = hashlib.sha256(data).hexdigest()
            self.store.write(f"{self._start}.{contents[page.name]}", data)
        self.store.write(f"{self._start}.contents", Contents(pages=contents).sealed())
        for key in self.store.listing(f"{self._start}."):
            if key.rpartition(".")[2] not in ("contents", *contents.values()):
                self.store.delete(key)


def all_pages(store: Store) -> list[Page]:
    """The pages of every registry that uses a store."""
    ids = [key.removeprefix(FOLDER).partition(".")[0] for key in store.listing(FOLDER) if key.endswith(".contents")]
    ledgers = [Ledger(store, ledger_id) for ledger_id in ids]
    return [ledger.page(*entry) for ledger in ledgers for entry in ledger.contents().items()]
