"""The one way into a registry: store the vectors, then name them all at once."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, islice

from registry.catalog.location import Location
from registry.values.index import Index
from registry.values.version import Version
from registry.weights.ingest.draft import Draft


def register(
    location: Location,
    drafted: Iterable[tuple[Version, Draft | None]],
    settle: Callable[[Version, Index], Version | None],
    codec: str = "raw",
) -> list[Version]:
    """Store each draft, record its version, and return the versions as the catalog then has them.

    `settle` says how a version stands, given the index; None leaves it alone. A version whose vector is already stored
    needs no draft.
    """
    location.check_writable()
    remaining = iter(drafted)
    # The first is read before the lock is taken, so that a checkpoint that is refused creates no registry.
    first, given, changes, bases = list(islice(remaining, 1)), [], [], set()
    with location.editing() as (index, commit), ThreadPoolExecutor(1) as pool:
        ready = pool.submit(location.mlflow.warm_up)  # Loading MLflow takes as long as storing a few gigabytes.
        for version, draft in chain(first, remaining):
            given.append(version)
            if not (settled := settle(version, index)):
                continue
            changes.append(settled)
            if draft and isinstance(draft.base, Draft) and version.base not in bases:
                draft.base.write(location.origin)
                bases.add(version.base)
            if draft:
                draft.write(location.origin, codec)
        ready.result()
        after = commit(index.with_versions(changes))
    return [after.find(version) or version for version in given]
