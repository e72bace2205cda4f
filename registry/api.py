"""The registry as its users see it."""

import builtins
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, Literal, TypedDict, Unpack

from registry.backend import Backend, evidence_in
from registry.catalog.choices import Side, recorded
from registry.catalog.location import Location
from registry.data.tables.memory import Table
from registry.errors import ConflictError, DamagedError, GateError, InputError, ResolveError, say, warn
from registry.operations import sync
from registry.operations.gc import Collected, collect
from registry.operations.recover import recover
from registry.operations.verify import Problem, verify
from registry.planning import selection
from registry.planning.query import Query
from registry.resolved import Resolved
from registry.store.files import StrPath, read_at_most
from registry.store.s3 import Bucket
from registry.values.documents import canonical
from registry.values.evidence import Evidence
from registry.values.index import Index
from registry.values.lineage import Lineage
from registry.values.names import DEFAULT_DOMAIN, key, slug
from registry.values.period import Period, PeriodLike
from registry.values.plan import Plan
from registry.values.version import Version, Versions

Prefer = Literal["ours", "theirs"] | None


class InSeries(TypedDict, total=False):
    """The keywords that pick one of a task's series."""

    domain: str | None
    base: str | None
    variant: str | None


class Which(InSeries, total=False):
    """The keywords that pick a series and a period."""

    task: str | None
    period: PeriodLike | None


class How(InSeries, total=False):
    """The keywords of a query."""

    task: str | None
    method: str | None
    as_of: PeriodLike | None
    coefficients: Sequence[float] | str | None


class Registry:
    """A folder, the `s3://` URL of a pushed registry, or the URL of an MLflow server.

    The default is `TVEC_REGISTRY`, else the nearest `mlruns/` registry at or above the working directory.
    """

    def __init__(self, location: StrPath | None = None) -> None:
        self._location = Location(location)
        self._backend = Backend(self._location)

    def __repr__(self) -> str:
        return f"Registry({str(self._location)!r})"

    def resolve(
        self,
        query: str | None = None,
        period: PeriodLike | None = None,
        *,
        device: object = None,
        dtype: object = None,
        **how: Unpack[How],
    ) -> Resolved:
        """The model for a task and a period: `resolve("PoliAff, 2018")` or `resolve(task=..., period=...)`.

        The period may be `today`, which is the default, or `latest`. "PoliAff, 2018@3" is that version, current or not.
        The other keywords are `domain`, `base`, `variant`, `method`, `as_of` and `coefficients`.
        """
        query, version = (
            selection.split_version(query, None) if isinstance(query, str) and "@" in query else (query, None)
        )
        asked = Query.of(query, period, **how)
        if version is not None:
            if asked.method not in (None, "exact") or asked.as_of or asked.coefficients:
                raise InputError("A version is loaded as it is. Leave out the method, coefficients and as_of.")
            index = self._location.read().index
            plan = self._backend.planner(index).plan_of(selection.one_version(index, asked, version))
            return self._backend.resolved(plan, index).to(device, dtype)
        found = self._backend.resolve(asked)
        for message in found.plan.warnings:
            warn(message)
        return found.to(device, dtype)

    def build(self, plan: Plan | Mapping[str, Any] | StrPath) -> Resolved:
        """Replay a plan, or the file that holds one, whatever was registered since."""
        if isinstance(plan, Mapping):
            plan = Plan.parse(canonical(dict(plan)), "The plan")
        elif not isinstance(plan, Plan):
            if not Path(plan).exists() or Path(plan).is_dir():
                raise InputError(f"There is no plan file {plan}. Write one with `tvec resolve QUERY --json`.")
            plan = Plan.parse(read_at_most(Path(plan), Plan.limit), plan)
        return self._backend.resolved(plan)

    def export(
        self,
        task: str,
        folder: StrPath,
        periods: Sequence[PeriodLike] | str | None = None,
        *,
        adapter: bool = False,
        max_rank: int | None = None,
        dtype: object = None,
        **series: Unpack[InSeries],
    ) -> dict[str, Path]:
        """Write a model or an adapter for each period, by default each that has a vector, into `folder/TASK-PERIOD`.

        An adapter's name also ends in a hash of its plan, since an engine keeps what it has once loaded by that name.
        """
        asked = Query.of(task=task, **series)
        if periods is None:
            periods = [v.period for v in self._backend.planner().choices(asked).vectors if not v.absent]
        listed = periods.split(",") if isinstance(periods, str) else periods
        models = [self.resolve(task, period, dtype=dtype, **series) for period in listed]
        paths = {}
        for found in models:
            plan = found.plan
            name = f"{plan.task}-{plan.period}-{plan.model_id}" if adapter else f"{plan.task}-{plan.period}"
            path = paths[plan.period] = Path(folder) / name
            if adapter:
                found.save_adapter(path, max_rank=max_rank)
            else:
                found.save(path)
        return paths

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
        parent: PeriodLike | None = None,
        ignore_unknown_options: bool = False,
    ) -> Any:
        """Add a finetune, full or PEFT, from a folder or the hub, and return its version.

        A pattern such as `runs/poliaff-{period}` adds all that fit, or none, and returns a list. `parent` is the
        period or version that it was finetuned from, or `previous`, if that was not the base itself. An adapter
        with options that PEFT does not know is refused, unless they are to be ignored.
        """
        from registry.operations.add import Addition, expand

        source = os.fspath(checkpoint)
        if ("{period}" in source) == (period is not None):
            raise InputError("Give either a period, or a checkpoint pattern such as 'runs/poliaff-{period}'.")
        spec = {"kind": kind, "prompt": prompt, "labels": labels}
        spec_sizes = {"input_tokens": input_tokens, "target_tokens": target_tokens}
        versions = self._backend.add(
            Addition(
                checkpoints=expand(source) if period is None else {Period.parse(period): source},
                domain=key(DEFAULT_DOMAIN if domain is None else domain),
                task=key(task),
                variant=None if variant is None else slug(variant),
                base=None if base is None else os.fspath(base),
                spec={field: value for field, value in {**spec, **spec_sizes}.items() if value is not None},
                codec=codec,
                promote=promote,
                parent=None if parent is None else str(parent),
                ignore_unknown_options=ignore_unknown_options,
            )
        )
        return versions if period is None else versions[0]

    def list(self, query: str | None = None, **which: Unpack[Which]) -> builtins.list[Version]:
        """The current versions."""
        return Versions(version for version in self.history(query, **which) if version.current)

    def history(self, query: str | None = None, **which: Unpack[Which]) -> builtins.list[Version]:
        """All versions, oldest first within each period."""
        asked = Query.of(query, **which)
        snapshot = self._location.catalog.read() if asked == Query() else self._location.read()
        for message in dict.fromkeys(trouble.message for trouble in snapshot.troubles):
            warn(message)
        return Versions(selection.versions_of(snapshot.index, asked))

    def show(
        self, query: str | None = None, version: int | str | None = None, **which: Unpack[Which]
    ) -> dict[str, Any]:
        """A version's lineage, run, scores and size. For a date without one, those of its plan's largest term."""
        from registry.operations.inspection import describe

        index = self._location.read().index
        (text, named) = selection.split_version(query, version)
        asked = Query.of(text, **which)
        if named or ((asked.period or asked.latest) and selection.versions_of(index, asked)):
            return describe(selection.one_version(index, asked, named), self._backend.objects)
        found = self._backend.resolve(asked)
        return describe(found.versions[0], self._backend.objects) | {"plan": found.plan.to_dict()}

    def diff(self, first: str, second: str, **which: Unpack[Which]) -> dict[str, Any]:
        """Cosine, norms and distance of two vectors, whole and by layer group."""
        from registry.operations.inspection import compare

        index = self._location.read().index

        def named(query: str) -> Version:
            text, version = selection.split_version(query, None)
            asked = Query.of(text, **which)
            if asked.task and asked.period and not version and not selection.versions_of(index, asked):
                plan = self._backend.plans([asked])[0]
                if plan.method == "exact":
                    asked = replace(asked, period=Period.parse(plan.terms[0].period))
            return selection.one_version(index, asked, version)

        return compare(named(first), named(second), self._backend.objects)

    def promote(
        self,
        query: str | None = None,
        version: int | str | None = None,
        *,
        if_better_on: Table = None,
        fresh: bool = False,
        columns: Mapping[str, str | Sequence[str]] | None = None,
        labels: Mapping[str, str] | None = None,
        encoding: str = "utf-8-sig",
        why: str | None = None,
        **which: Unpack[Which],
    ) -> Version:
        """Make a version current: by default, the period's newest.

        With `if_better_on`, it must first beat the period's current model on those rows, or `GateError` is raised. They
        are read as by `Resolved.score`. Where the models' training rows are not kept, `fresh` must vouch that these are
        none of them.
        """
        before = self._location.read().index
        chosen = self._select(before, query, version, which, newest=True)
        if if_better_on is not None:
            self._location.check_writable()
            candidate = self._backend.resolved(self._backend.planner(before).plan_of(chosen), before)
            serving = self._backend.serving(chosen, before)
            rival = self._backend.resolved(serving, before) if serving else None
            compared = [*candidate.versions, *(rival.versions if rival else ())]
            if not fresh and (unknown := self._backend.history(before).unrecorded(compared)):
                raise InputError(
                    f"The rows that {unknown[0].period} trained on are not kept here, so they cannot be left out. "
                    "If neither model has learnt from the rows that you give, add --fresh."
                )
            found = candidate.score(if_better_on, against=rival, columns=columns, labels=labels, encoding=encoding)
            self._backend.tracker().log_gate(chosen, serving, found)
            if not found.wins:
                raise GateError(f"Version {chosen.number} is not promoted. {' '.join(found.notes())}")
            say("\n".join(found.notes()))
        with self._location.editing() as (index, commit):
            if if_better_on is not None and index.current(chosen.series) != before.current(chosen.series):
                raise ConflictError(
                    f"{chosen.name} changed while the models were compared. Nothing is promoted; try again."
                )
            chosen = index.find(chosen) or chosen
            if not chosen.keeps_weights and self._location.origin.problems([chosen.base, chosen.vector]):
                raise DamagedError(
                    f"Version {chosen.number} was {'retired and collected' if chosen.retired else chosen.absent}. "
                    f'Run `tvec pull URL "{chosen.task}, {chosen.period}@{chosen.vector[:12]}"`, or add its '
                    "checkpoint again."
                )
            promoted = chosen.but(current=True, retired=False, absent=None)
            promoted = promoted.noting(Lineage(staged=None)) if chosen.origin.staged else promoted
            return commit(recorded(index.with_versions([promoted]), why=why)).find(chosen) or chosen

    def retire(
        self,
        query: str | None = None,
        version: int | str | None = None,
        *,
        why: str | None = None,
        **which: Unpack[Which],
    ) -> Version:
        """Withdraw a version, by default the current one, so that `gc` may collect it. No other takes its place."""
        self._location.read()
        with self._location.editing() as (index, commit):
            chosen = self._select(index, query, version, which)
            return (
                commit(recorded(index.with_versions([chosen.but(current=False, retired=True)]), why=why)).find(chosen)
                or chosen
            )

    def evidence(self, query: str | None = None, **which: Unpack[Which]) -> builtins.list[Evidence]:
        """What tuning, backtests and trials of sums recorded and still holds, in the order that `resolve` tries it."""
        planner = self._backend.planner()
        return [
            e for series in Query.of(query, **which).matching(planner.index.series) for e in planner.evidence(series)
        ]

    def withdraw(self, evidence: str, **which: Unpack[Which]) -> builtins.list[Evidence]:
        """Stop `resolve` from following some evidence, and return it.

        Name it by its id, by "TASK, PERIOD" for that period's tuning, or by "TASK" for all of that task's.
        """
        planner = self._backend.planner()
        if not (found := selection.evidence_named(planner, evidence, Query.of(**which))):
            raise ResolveError(f"There is no evidence for {evidence!r:.80}. `tvec evidence TASK` lists it.")
        self._backend.record(each.withdrawal() for each in found)
        return found

    def push(self, url: str, *, prefer: Prefer = None, repair: bool = False) -> sync.Transfer:
        """Publish to `s3://bucket/prefix`. With `repair`, what is there is hashed and replaced if damaged."""
        return sync.push(self._location, Bucket(url), _winner(prefer, ours="incoming", theirs="target"), repair)

    def pull(
        self, url: str, query: str | None = None, *, prefer: Prefer = None, **which: Unpack[Which]
    ) -> sync.Transfer:
        """Fetch and register everything at `url`. Damaged objects are fetched again.

        With a query, its series' versions and choices all come, but only the weights that it needs.
        """
        remote = Bucket(url)
        text, version = selection.split_version(query, None)
        asked = Query.of(text, **which)

        def wanted(index: Index) -> builtins.list[Version]:
            return selection.needed_for(asked, version, index, partial(evidence_in, lambda: remote, index))

        winner = _winner(prefer, ours="target", theirs="incoming")
        return sync.pull(self._location, remote, winner, wanted if query or asked != Query() else None)

    def verify(self) -> builtins.list[Problem]:
        """Hash all that the kept versions need, and return what is wrong."""
        return verify(self._location)

    def gc(self, *, dry_run: bool = False) -> Collected:
        """Delete the weights of retired versions and of superseded ones but the latest three, and any leftovers."""
        return collect(self._location, dry_run)

    def recover(self) -> builtins.list[Version]:
        """Bring back from the store whatever MLflow has lost or had edited, and return the versions."""
        return Versions(selection.versions_of(recover(self._location), Query()))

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
    device: object = None,
    dtype: object = None,
    **how: Unpack[How],
) -> Resolved:
    """`Registry.resolve` on the default registry."""
    default = _default(Location().address, os.environ.get("TVEC_STORE"), os.environ.get("AWS_ENDPOINT_URL"))
    return default.resolve(query, period, device=device, dtype=dtype, **how)


@lru_cache(maxsize=4)
def _default(location: str, *environment: str | None) -> Registry:
    """The default registry. It is kept for its caches, which notice when the registry changes."""
    return Registry(location)


def _winner(prefer: Prefer, **sides: Side) -> Side | None:
    if prefer is not None and prefer not in sides:
        raise InputError(f"prefer={prefer!r} is neither 'ours' nor 'theirs'.")
    return sides[prefer] if prefer else None


def backend_of(registry: Registry | StrPath | None) -> Backend:
    """The backend of a registry, of a location, or of the default registry."""
    return (registry if isinstance(registry, Registry) else Registry(registry))._backend
