"""Bring a catalog back from its store."""

from registry.catalog.ledger import all_pages
from registry.catalog.location import Location
from registry.errors import some, warn
from registry.store.objects import manifest_ids
from registry.values.index import Index


def recover(location: Location) -> Index:
    """Make MLflow say what the ledger does, and return the index."""
    store = location.origin
    location.read()
    with location.mlflow.editing(mend=True) as (index, commit):
        index = commit(index)
        known = {i for page in all_pages(store) for v in page.index.versions for i in (v.base, v.vector)}
        if unknown := sorted(set(manifest_ids(store.listing("manifests/"))) - known):
            warn(
                f"No ledger names the objects {some(object_id[:12] for object_id in unknown)}, so their tasks and "
                "periods are not known. They stay in the store: `tvec pull`, `tvec add` or `dvc repro` names them "
                "again."
            )
    return index
