"""The one way into a registry: store the vectors, then name them all at once."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, islice
from typing import NamedTuple

from registry.catalog.location import Location
from registry.values.index import Index
from registry.values.lineage import Lineage
from registry.values.version import Version
from registry.weights.ingest.draft import Draft


class Arrival(NamedTuple):
    """A version on its way into a registry, and how it is to stand there."""

    version: Version
    draft: Draft | None
    """The vector to store, or None if it is stored already."""
    live: bool
    """Whether the version becomes current."""
    notes: Lineage = Lineage()
    """What the version's lineage gains, even if the registry has the version already."""
    judged_in: Index | None = None
    """The index that the gate saw. The version goes live only if its period and its parent are unchanged since."""

    def settled(self, index: Index) -> Version:
        """The version's record in an index."""
        known = (index.find(self.version) or self.version).noting(self.notes)
        undisturbed = self.judged_in is None or self._dependencies(index) == self._dependencies(self.judged_in)
        return known.but(
            run=self.version.run or known.run,
            absent=None if self.draft else known.absent,
            current=known.current or (self.live and undisturbed),
            retired=known.retired and not undisturbed,
        )

    def _dependencies(self, index: Index) -> set[str]:
        own = self.version
        return {
            v.vector if v.period == own.period else v.period
            for v in index.current(own.series)
            if v.period == own.period or own.parent in v.ids
        }


def register(location: Location, arrivals: Iterable[Arrival], codec: str = "raw") -> list[Version]:
    """Store each draft, record its version, and return the versions as the catalog then has them."""
    location.check_writable()
    remaining = iter(arrivals)
    # The first is read before the lock is taken, so that a checkpoint that is refused creates no registry.
    first = list(islice(remaining, 1))
    changes = []
    bases = set()
    with location.editing() as (index, commit), ThreadPoolExecutor(1) as pool:
        ready = pool.submit(location.mlflow.warm_up)  # Loading MLflow takes as long as storing a few gigabytes.
        for arrival in chain(first, remaining):
            version = arrival.version
            changes.append(arrival.settled(index))
            if (draft := arrival.draft) and isinstance(draft.base, Draft) and version.base not in bases:
                draft.base.write(location.origin)
                bases.add(version.base)
            if draft:
                draft.write(location.origin, codec)
        ready.result()
        after = commit(index.with_versions(changes))
    return [after.find(version) or version for version in changes]
