"""The registry as its users see it."""

import builtins
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypedDict, Unpack

from registry import planner, selection, sync, upkeep
from registry.catalog.location import Location
from registry.documents import canonical
from registry.errors import DamagedError, InputError, StoreError, warn
from registry.evidence import Evidence
from registry.files import StrPath, read_at_most
from registry.index import EvidenceRef, Index
from registry.integrity import damaged_objects
from registry.names import DEFAULT_DOMAIN, LM, key, slug
from registry.period import Period, PeriodLike
from registry.plan import Plan
from registry.query import Query
from registry.resolved import Resolved
from registry.store.objects import Store
from registry.store.s3 import Bucket
from registry.vector import Series, Version
from registry.weights.shelf import Shelf

if TYPE_CHECKING:
    from registry.importing import Addition
    from registry.reconcile import Side

Prefer = Literal["ours", "theirs"] | None


class Which(TypedDict, total=False):
    """The keywords that pick a series and a period."""

    task: str | None
    period: PeriodLike | None
    domain: str | None
    base: str | None
    variant: str | None


class Registry:
    """A folder, the `s3://` URL of a pushed registry, or the URL of an MLflow server.

    The default is `TVEC_REGISTRY`, else the nearest `mlruns/` registry at or above the working directory.
    """

    def __init__(self, location: StrPath | None = None) -> None:
        self._location = Location(location)
        self._owns_process = False  # Only the command line may fork.

    def __repr__(self) -> str:
        return f"Registry({str(self._location)!r})"

    def resolve(
        self,
        query: str | None = None,
        period: PeriodLike | None = None,
        *,
        task: str | None = None,
        domain: str | None = None,
        base: str | None = None,
        variant: str | None = None,
        method: str | None = None,
        as_of: PeriodLike | None = None,
        coefficients: Sequence[float] | str | None = None,
    ) -> Resolved:
        """The model for a task and a period: `resolve("PoliAff, 2018")` or `resolve(task=..., period=...)`."""
        asked = Query.of(
            query, period, task=task, domain=domain, base=base, variant=variant,
            method=method, as_of=as_of, coefficients=coefficients,
        )  # fmt: skip
        (plan,) = self._plans([asked])
        for message in plan.warnings:
            warn(message)
        return Resolved(plan, self._shelf)

    def build(self, plan: Plan | Mapping[str, Any] | StrPath) -> Resolved:
        """Replay a plan, or the file that holds one, whatever was registered since."""
        if isinstance(plan, Mapping):
            plan = Plan.parse(canonical(dict(plan)), "The plan")
        elif not isinstance(plan, Plan):
            if not Path(plan).exists() or Path(plan).is_dir():
                raise InputError(f"There is no plan file {plan}. Write one with `tvec resolve QUERY --json`.")
            plan = Plan.parse(read_at_most(Path(plan), Plan.limit), plan)
        return Resolved(plan, self._shelf)

    def add(
        self,
        checkpoint: StrPath,
        *,
        task: str,
        period: PeriodLike | None = None,
        base: StrPath | None = None,
        domain: str | None = None,
        variant: str | None = None,
        codec: str = "raw",
        promote: bool = True,
        kind: str | None = None,
        prompt: str | None = None,
        labels: Sequence[str] | str | None = None,
        input_tokens: int | None = None,
        target_tokens: int | None = None,
    ) -> Any:
        """Add a finetune, full or PEFT, from a folder or the hub, and return its version.

        A pattern such as `runs/poliaff-{period}` adds all that fit, or none, and returns a list.
        """
        from registry import importing

        source = os.fspath(checkpoint)
        if ("{period}" in source) == (period is not None):
            raise InputError("Give either a period, or a checkpoint pattern such as 'runs/poliaff-{period}'.")
        spec = {"kind": kind, "prompt": prompt, "labels": labels}
        spec_sizes = {"input_tokens": input_tokens, "target_tokens": target_tokens}
        versions = self._add(
            importing.Addition(
                checkpoints=importing.expand(source) if period is None else {Period.parse(period): source},
                domain=key(DEFAULT_DOMAIN if domain is None else domain),
                task=key(task),
                variant=None if variant is None else slug(variant),
                base=None if base is None else os.fspath(base),
                spec={field: value for field, value in {**spec, **spec_sizes}.items() if value is not None},
                codec=codec,
                promote=promote,
            )
        )
        return versions if period is None else versions[0]

    def list(self, query: str | None = None, **which: Unpack[Which]) -> builtins.list[Version]:
        """The current versions."""
        return [version for version in self.history(query, **which) if version.current]

    def history(self, query: str | None = None, **which: Unpack[Which]) -> builtins.list[Version]:
        """All versions, oldest first within each period."""
        asked = Query.of(query, **which)
        snapshot = self._location.catalog.read() if asked == Query() else self._location.read()
        for fault in snapshot.faults.values():
            warn(fault)
        return selection.versions_of(snapshot.index, asked)

    def show(
        self, query: str | None = None, version: int | str | None = None, **which: Unpack[Which]
    ) -> dict[str, Any]:
        """A version's lineage, run, scores and size."""
        from registry.inspection import describe

        return describe(self._select(self._location.read().index, query, version, which), self._shelf)

    def diff(self, first: str, second: str, **which: Unpack[Which]) -> dict[str, Any]:
        """Cosine, norms and distance of two vectors, whole and by layer group."""
        from registry.inspection import compare

        index = self._location.read().index
        return compare(self._select(index, first, None, which), self._select(index, second, None, which), self._shelf)

    def promote(self, query: str | None = None, version: int | str | None = None, **which: Unpack[Which]) -> Version:
        """Make a version current: by default, the period's newest."""
        self._location.read()
        with self._location.editing() as (index, commit):
            chosen = self._select(index, query, version, which, newest=True)
            if chosen.retired and damaged_objects(self._location.origin, [chosen.base, chosen.vector]):
                raise DamagedError(f"Version {chosen.number} was retired and collected. Add its checkpoint again.")
            return commit(index.with_versions([chosen.but(current=True, retired=False)])).find(chosen) or chosen

    def retire(self, query: str | None = None, version: int | str | None = None, **which: Unpack[Which]) -> Version:
        """Withdraw a version, by default the current one, so that `gc` may collect it. No other takes its place."""
        self._location.read()
        with self._location.editing() as (index, commit):
            chosen = self._select(index, query, version, which)
            return commit(index.with_versions([chosen.but(current=False, retired=True)])).find(chosen) or chosen

    def push(self, url: str, *, prefer: Prefer = None, repair: bool = False) -> sync.Transfer:
        """Publish to `s3://bucket/prefix`. With `repair`, what is there is hashed and replaced if damaged."""
        return sync.push(self._location, Bucket(url), _winner(prefer, ours="incoming", theirs="target"), repair)

    def pull(
        self, url: str, query: str | None = None, *, prefer: Prefer = None, **which: Unpack[Which]
    ) -> sync.Transfer:
        """Fetch and register everything at `url`, or what one query needs. Damaged objects are fetched again."""
        remote, asked = Bucket(url), Query.of(query, **which)

        def wanted(theirs: Index) -> Index:
            if asked == Query():
                return theirs
            ours = self._location.catalog.read().index
            return selection.needed_for(asked, theirs, ours, lambda series: _evidence(remote, theirs, series))

        transfer = sync.pull(self._location, remote, _winner(prefer, ours="target", theirs="incoming"), wanted)
        self._shelf.forget()
        return transfer

    def verify(self) -> builtins.list[upkeep.Problem]:
        """Hash all that the kept versions need, and return what is wrong."""
        return upkeep.verify(self._location)

    def gc(self, *, dry_run: bool = False) -> upkeep.Collected:
        """Delete what no kept version needs."""
        self._shelf.forget()
        return upkeep.collect(self._location, dry_run)

    # What follows is internal, and shared with the pipelines.

    @cached_property
    def _shelf(self) -> Shelf:
        return Shelf(self._location.store)

    def _plans(self, queries: Sequence[Query]) -> builtins.list[Plan]:
        """All from one reading of the catalog."""
        tasks = {query.task for query in queries if query.task}
        snapshot = self._location.read({*tasks, LM})
        if not tasks <= {series.task for series in snapshot.index.series}:
            snapshot = self._location.read()  # For the suggestion of another task.
        index, plans = snapshot.index, []
        for query in queries:
            for series, fault in snapshot.faults.items():
                if query.domain in (None, series.domain) and query.task == series.task:
                    raise StoreError(fault)
            plans.append(planner.plan(query, index, lambda series: self._evidence(index, series)))
            lm = Series(domain=plans[-1].domain, task=LM, base=plans[-1].base)
            if lm in snapshot.faults and plans[-1].method in ("analogy", "nearest"):
                raise StoreError(snapshot.faults[lm])
        return plans

    def _evidence(self, index: Index, series: Series) -> builtins.list[Evidence]:
        if not any(reference.series == series for reference in index.evidence):
            return []  # Planning without evidence needs no store.
        return _evidence(self._location.store, index, series)

    def _record(self, findings: Iterable[Evidence]) -> None:
        with self._location.editing() as (index, commit):
            store = self._location.origin
            commit(
                index.with_evidence(
                    [EvidenceRef(series=e.series, id=store.put_small_blob(e.to_bytes())) for e in findings]
                )
            )

    def _add(self, addition: "Addition") -> builtins.list[Version]:
        from registry.importing import add

        versions = add(self._location, replace(addition, apart=self._owns_process))
        self._shelf.forget()
        return versions

    @staticmethod
    def _select(
        index: Index, query: str | None, version: int | str | None, which: Which, newest: bool = False
    ) -> Version:
        query, named = selection.split_version(query, version)
        return selection.one_version(index, Query.of(query, **which), named, newest)


def resolve(
    query: str | None = None,
    period: PeriodLike | None = None,
    *,
    task: str | None = None,
    domain: str | None = None,
    base: str | None = None,
    variant: str | None = None,
    method: str | None = None,
    as_of: PeriodLike | None = None,
    coefficients: Sequence[float] | str | None = None,
) -> Resolved:
    """`Registry.resolve` on the default registry."""
    default = _default(Location().address, os.environ.get("TVEC_STORE"), os.environ.get("AWS_ENDPOINT_URL"))
    return default.resolve(
        query, period, task=task, domain=domain, base=base, variant=variant,
        method=method, as_of=as_of, coefficients=coefficients,
    )  # fmt: skip


@lru_cache(maxsize=4)
def _default(location: str, *environment: str | None) -> Registry:
    """Kept for its caches, which notice when the registry changes."""
    return Registry(location)


def _evidence(store: Store, index: Index, series: Series) -> list[Evidence]:
    return [_read_evidence(store, reference.id) for reference in index.evidence if reference.series == series]


@lru_cache(maxsize=1024)
def _read_evidence(store: Store, evidence_id: str) -> Evidence:
    return Evidence.parse(store.small_blob(evidence_id), f"The evidence {evidence_id}")


def _winner(prefer: Prefer, **sides: "Side") -> "Side | None":
    if prefer is not None and prefer not in sides:
        raise InputError(f"prefer={prefer!r} is neither 'ours' nor 'theirs'.")
    return sides[prefer] if prefer else None
