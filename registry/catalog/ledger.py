"""The store's own copy of the catalog, from which MLflow's can be checked and brought back."""

from functools import lru_cache
from typing import ClassVar

from registry.catalog.records import ModelRecord
from registry.store.objects import Store
from registry.values.documents import Document, digest
from registry.values.index import Index

FOLDER = "ledgers/"


class Ledger(Document):
    """All that one model of MLflow has ever listed. Only a command takes anything from it, never an edit in MLflow."""

    limit: ClassVar[int] = Index.limit

    name: str
    workspace: str = ""
    server: str = ""
    changes: int = 0
    """The model's count of writes. A model with a lower one comes from a backup."""
    stamped: bool = False
    """Whether `changes` is up to date. It is not after an edit by hand, which MLflow does not count."""
    index: Index = Index()

    def following(self, listed: Index) -> Index:
        """The ledger's index with what MLflow lists now. A period that has lost its current version remembers it."""
        serving = {(v.slot, v.vector) for v in self.index.versions if v.current}
        kept = [v.but(current=(v.slot, v.vector) in serving and not v.retired) for v in listed.versions]
        current = [version for version in listed.versions if version.current]
        return self.index.with_versions([*kept, *current]).with_evidence(listed.evidence)


def key_of(model: ModelRecord) -> str:
    """Where a model's ledger lies in a store."""
    return f"{FOLDER}{digest([model.name, model.created])}.json"


def read_ledger(store: Store, key: str) -> Ledger | None:
    """The ledger under a key, if there is one. It is parsed again only if it has changed."""
    data = store.read(key, Ledger.limit)
    if data is None:
        return None
    origin = f"The ledger {key} in {store}"
    parsed = _last_parsed(origin)
    ledger = parsed.get(data)
    if ledger is None:
        ledger = Ledger.unseal(data, origin, "Restore it, or delete it: it is written again from MLflow.")
        parsed.clear()
        parsed[data] = ledger
    return ledger


def all_ledgers(store: Store) -> dict[str, Ledger]:
    """The ledgers of every catalog that uses a store, by key."""
    return {key: ledger for key in sorted(store.listing(FOLDER)) if (ledger := read_ledger(store, key))}


@lru_cache(maxsize=256)
def _last_parsed(origin: str) -> dict[bytes, Ledger]:
    """The cache of one ledger, which holds only its latest state."""
    return {}
