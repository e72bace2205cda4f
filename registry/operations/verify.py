"""Find what is damaged in a store."""

from typing import NamedTuple

from registry.catalog.location import Location
from registry.catalog.mlflow_catalog import MlflowCatalog
from registry.errors import DamagedError
from registry.store.objects import Store
from registry.values.index import Index


def damaged_records(store: Store, index: Index) -> dict[str, str]:
    """The evidence that cannot be read, each piece with what is wrong."""
    problems = {}
    for blob in (reference.id for reference in index.evidence):
        try:
            store.small_blob(blob)
        except DamagedError as error:
            problems[blob] = str(error)
    return problems


class Problem(NamedTuple):
    """Something that is damaged, and the versions that need it."""

    object: str | None
    affects: list[str]
    problem: str


def verify(location: Location) -> list[Problem]:
    """Hash all that the kept versions need."""
    snapshot = location.read()
    index = snapshot.index
    store = location.origin
    damaged = store.problems(index.objects) | damaged_records(store, index)
    messages = [trouble.message for trouble in snapshot.troubles]
    if isinstance(location.catalog, MlflowCatalog):
        messages += location.catalog.edited_versions()
    return [Problem(None, [], message) for message in messages] + [
        Problem(
            object_id,
            [f"{v.name} {v.period}" for v in index.versions if v.keeps_weights and object_id in (v.vector, v.base)],
            problem,
        )
        for object_id, problem in damaged.items()
    ]
