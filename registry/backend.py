"""A registry's catalog and store put together: what `Registry` and the pipelines both stand on."""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cached_property, lru_cache, partial
from typing import TYPE_CHECKING

from registry.catalog.choices import recorded as recorded
from registry.catalog.folder import FolderCatalog
from registry.catalog.location import Location
from registry.data.history import History, Records
from registry.errors import RegistryError, ResolveError, WeightsError
from registry.operations.tracker import Tracker
from registry.planning.planner import Planner
from registry.planning.query import Query
from registry.resolved import Resolved, merge_of
from registry.store.objects import Store
from registry.values.documents import digest
from registry.values.index import EvidenceRef, Index
from registry.values.labels import LabelMap
from registry.values.names import LM
from registry.values.plan import Plan
from registry.values.relabelling import SeriesRecord, parse_record
from registry.values.version import Series, Version
from registry.weights.merge.cautions import differing_conventions
from registry.weights.reader import ObjectReader, Objects

if TYPE_CHECKING:
    from registry.operations.add import Addition
    from registry.operations.register import Newcomer


class Backend:
    """The operations of a registry that take and give values, where `Registry` takes what users type."""

    def __init__(self, location: Location) -> None:
        self.location = location
        self._obstacles: dict[object, str | None] = {}

    @cached_property
    def objects(self) -> ObjectReader:
        """The stored bases and vectors."""
        return ObjectReader(self.location.store)

    def index(self) -> Index:
        """All versions. A registry that does not exist yet has none."""
        return self.location.catalog.read().index

    def planner(self, index: Index | None = None, objects: Objects | None = None) -> Planner:
        """A planner for the registry as it is now, or for an index whose vectors are among these objects."""
        index = index or self.location.read().index
        # The store is opened only if there is evidence to read.
        return Planner(
            index, partial(evidence_in, lambda: self.location.store, index), partial(self._obstacle_to, objects)
        )

    def plans(self, queries: Sequence[Query]) -> list[Plan]:
        """The plan for each query, all from one reading of the catalog."""
        return self._planned(queries)[0]

    def resolve(self, query: Query) -> Resolved:
        """The model for a query."""
        (plan,), index = self._planned([query])
        return self.resolved(plan, index)

    def resolved(self, plan: Plan, index: Index | None = None) -> Resolved:
        """The model of a plan, which knows the versions behind its terms as far as the index has them."""
        return Resolved(plan, self.objects, lambda: self.history(index))

    def history(self, index: Index | None = None) -> History:
        """What the versions were trained on."""
        return History(index or self.index(), Records(self.location.address, lambda: self.location.store))

    def label_changes(self, series: Series) -> LabelMap:
        """What has become of a series' labels. A registry that does not exist yet has changed none."""
        return self.planner(self.index()).labels(series)

    def record(self, findings: Iterable[SeriesRecord]) -> None:
        """Store evidence or changes of labels, for `resolve` to follow."""
        with self.location.editing() as (index, commit):
            store = self.location.origin
            references = [EvidenceRef(series=e.series, id=store.put_small_blob(e.to_bytes())) for e in findings]
            commit(index.with_evidence(references))

    def add(self, addition: "Addition") -> list[Version]:
        """Add checkpoints from folders or the hub."""
        from registry.operations.add import add

        return add(self.location, addition)

    def change(
        self, edit: Callable[[Index], Index], newcomers: Iterable["Newcomer"] = (), entry: str | None = None
    ) -> None:
        """Store some vectors and edit the index, at once. `entry` is the journal's entry that calls for that."""
        from registry.operations.register import register

        register(self.location, newcomers, then=lambda index: recorded(edit(index), entry=entry))

    def journal_mark(self, series: Series) -> str | None:
        """The hash of the last entry of a series' journal that this registry has followed."""
        return (self.location.origin.read(self._mark_key(series), 100) or b"").decode(errors="replace") or None

    def mark_journal(self, series: Series, entry: str) -> None:
        """Record that."""
        self.location.origin.write(self._mark_key(series), entry.encode())

    def _mark_key(self, series: Series) -> str:
        """Registries that share a store each have their own marks."""
        catalog = [getattr(self.location.catalog, name, "") for name in ("server", "workspace")]
        return f"journals/{digest([series.model_dump(), *catalog])}"

    def serving(self, version: Version, index: Index | None = None) -> Plan | None:
        """The plan that a version's period resolves to. None if its series has no current version."""
        index = index or self.index()
        series = version.series
        query = Query(series.task, version.span, series.domain, series.base, series.variant)
        return self.planner(index).plan(query) if index.current(series) else None

    def tracker(self) -> Tracker:
        """What logs runs to its MLflow. A folder's is created if need be."""
        catalog = self.location.mlflow
        if isinstance(catalog, FolderCatalog) and not catalog.database.exists():
            with self.location.store.lock():
                catalog.create()
        return Tracker(catalog)

    def _obstacle_to(self, objects: Objects | None, plan: Plan) -> str | None:
        """Why a plan cannot be built, by its manifests. Those that are out of reach are for building to find."""
        total = math.fsum(term.weight for term in plan.terms if term.task == plan.task)
        key = (
            math.isclose(total, 1),
            plan.labels.model_dump_json() if plan.labels else None,
            *((term.vector, term.task == plan.task, bool(term.weight)) for term in plan.terms),
        )
        if key not in self._obstacles:
            try:
                self._obstacles[key] = differing_conventions(merge_of(plan, objects or self._manifests, fetch=False))
            except WeightsError as error:
                self._obstacles[key] = str(error)
            except RegistryError:
                return None
        return self._obstacles[key]

    @cached_property
    def _manifests(self) -> ObjectReader:
        store = self.location.store
        return self.objects if store.with_short_timeouts() is store else ObjectReader(store.with_short_timeouts())

    def _planned(self, queries: Sequence[Query]) -> tuple[list[Plan], Index]:
        tasks: Collection[str] = {query.task for query in queries if query.task}
        snapshot = self.location.read({*tasks, LM})
        if not {series.task for series in snapshot.index.series}.issuperset(tasks):
            snapshot = self.location.read()  # For the suggestion of another task, or the news that its model is lost.
        if not snapshot.index.versions and snapshot.troubles:
            raise ResolveError(snapshot.troubles[0].message)
        plans = []
        for plan in map(self.planner(snapshot.index).plan, queries):
            troubles = [trouble.message for trouble in snapshot.troubles if trouble.bears_on(plan)]
            plans.append(plan.model_copy(update={"warnings": (*troubles, *plan.warnings)}) if troubles else plan)
        return plans, snapshot.index


def evidence_in(store: Callable[[], Store], index: Index, series: Series) -> list[SeriesRecord]:
    """All the evidence that an index names for a series."""
    return [_read_evidence(store(), reference.id) for reference in index.evidence if reference.series == series]


@lru_cache(maxsize=1024)
def _read_evidence(store: Store, evidence_id: str) -> SeriesRecord:
    return parse_record(store.small_blob(evidence_id), evidence_id)
