"""The one way into a registry: store the vectors, then name them all at once."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, islice
from typing import NamedTuple

from registry.catalog.location import Location
from registry.values.index import Index
from registry.values.lineage import Lineage
from registry.values.version import Version
from registry.weights.ingest.draft import Draft


class Newcomer(NamedTuple):
    """A version on its way into a registry, and how it is to stand there."""

    version: Version
    draft: Draft | None
    """The vector to store, or None if it is stored already."""
    live: bool
    """Whether the version becomes current."""
    notes: Lineage = Lineage()
    """What the version's lineage gains, even if the registry has the version already."""

    def settled(self, index: Index) -> Version:
        """The version's record in an index."""
        known = (index.find(self.version) or self.version).noting(self.notes)
        return known.but(
            run=self.version.run or known.run, current=known.current or self.live, retired=False, absent=None
        )


def register(
    location: Location,
    newcomers: Iterable[Newcomer],
    codec: str = "raw",
    then: Callable[[Index], Index] = lambda index: index,
) -> list[Version]:
    """Store each draft, record its version, and return the versions as the catalog then has them.

    `then` makes further changes, which count together with these.
    """
    location.check_writable()
    remaining = iter(newcomers)
    # The first is read before the lock is taken, so that a checkpoint that is refused creates no registry.
    first = list(islice(remaining, 1))
    changes = []
    bases = set()
    with location.editing() as (index, commit), ThreadPoolExecutor(1) as pool:
        ready = pool.submit(location.mlflow.warm_up)  # Loading MLflow takes as long as storing a few gigabytes.
        for newcomer in chain(first, remaining):
            version = newcomer.version
            changes.append(newcomer.settled(index))
            if (draft := newcomer.draft) and isinstance(draft.base, Draft) and version.base not in bases:
                draft.base.write(location.origin)
                bases.add(version.base)
            if draft:
                draft.write(location.origin, codec)
        ready.result()
        after = commit(then(index.with_versions(changes)))
    return [after.find(version) or version for version in changes]
