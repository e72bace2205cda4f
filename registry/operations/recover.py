"""Bring a catalog back from its store."""

from registry.catalog.ledger import all_ledgers
from registry.catalog.location import Location
from registry.errors import explaining_a_full_disk, some, warn
from registry.store.objects import manifest_ids
from registry.values.index import Index


def recover(location: Location) -> Index:
    """Make MLflow say what the store's ledgers do, and return the index."""
    catalog = location.mlflow
    store = location.origin
    location.read()
    with explaining_a_full_disk(), store.lock():
        catalog.recover()
        known = {i for ledger in all_ledgers(store).values() for v in ledger.index.versions for i in (v.base, v.vector)}
        if unknown := sorted(set(manifest_ids(store.listing("manifests/"))) - known):
            warn(
                f"No ledger names the objects {some(object_id[:12] for object_id in unknown)}, so their tasks and "
                "periods are not known. They stay in the store: `tvec pull`, `tvec add` or `dvc repro` names them "
                "again."
            )
        return catalog.read(fresh=True).index
