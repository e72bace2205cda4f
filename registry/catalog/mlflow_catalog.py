"""A catalog that can be changed: the ledger, and its projection in MLflow."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from functools import cached_property, partial
from importlib import import_module
from typing import Any, TypeAlias

from registry.catalog import mlflow_tags
from registry.catalog.choices import recorded
from registry.catalog.client import client_for, explained
from registry.catalog.earlier_catalogs import EarlierCatalog
from registry.catalog.ledger import Ledger, Page
from registry.catalog.model_state import RECOVER, ModelState
from registry.catalog.projection import Projection, records_of
from registry.catalog.records import ModelRecord, Snapshot, VersionRecord
from registry.errors import DamagedError, RefusedError, RegistryError, explaining_a_full_disk, warn
from registry.store.objects import Store
from registry.values.documents import parse_json
from registry.values.index import Index
from registry.values.lineage import Lineage

States: TypeAlias = Mapping[str, ModelState]


class MlflowCatalog(ABC):
    """The catalog of a folder or of a server."""

    server = ""
    """The catalog's URL, if it is a server."""
    workspace = ""
    """The part of a server that this process sees."""

    def __init__(self, uri: str, store: Callable[[], Store]) -> None:
        self.uri = uri
        self.store = store
        self._last: dict[frozenset[str], tuple[object, Snapshot]] = {}
        self._known: dict[str, ModelState] = {}

    @cached_property
    def client(self) -> Any:
        """MLflow's own client."""
        with self.explained():
            return client_for(self.uri)

    def explained(self) -> AbstractContextManager[None]:
        """Turn MLflow's errors into ours."""
        return explained(self.uri)

    @abstractmethod
    def models(self, tasks: Collection[str]) -> list[ModelRecord]:
        """The registered models that may be ours, or at least those of some tasks."""

    @abstractmethod
    def versions(self, name: str) -> list[VersionRecord]:
        """The versions of a model, by number."""

    @abstractmethod
    def ledger_id(self, models: Iterable[ModelRecord]) -> str:
        """The name of the catalog's ledger in its store."""

    @abstractmethod
    def stamp(self, models: list[ModelRecord]) -> object:
        """Something quick to get, which differs whenever the snapshot of these models does."""

    def warm_up(self) -> None:
        """Do the slow part of a first write. The caller holds the store's lock."""
        import_module("mlflow")

    def read(self, tasks: Collection[str] = ()) -> Snapshot:
        """The catalog as it is now. Given some tasks, it may leave out the others."""
        models = self.models(tasks)
        stamp = self.stamp(models)
        known, snapshot = self._last.get(frozenset(tasks), (None, Snapshot()))
        if stamp != known or snapshot.troubles:
            states = self._states(tasks, models)
            troubles = tuple(trouble for state in states.values() for trouble in state.troubles())
            snapshot = Snapshot(index_of(states), troubles)
            self._last[frozenset(tasks)] = (stamp, snapshot)
            if _reader_may_save(states):
                self._save_if_possible()
        return snapshot

    @contextmanager
    def editing(self, mend: bool = False) -> Iterator[tuple[Index, Callable[[Index], Index]]]:
        """The index, held still, and a function that replaces it and returns it as the catalog then has it.

        With `mend`, every version in MLflow is looked at, and not only those of the series that change.
        """
        with explaining_a_full_disk(), self.store().lock() as still_held:
            states = self._states_to_write()

            def commit(after: Index) -> Index:
                nonlocal states
                still_held()
                self._write(states, after, mend)
                states = self._states_to_write()
                return index_of(states)

            yield index_of(states), commit

    def edited_versions(self) -> Iterator[str]:
        """A message for each version that was deleted in MLflow, or had its tags edited. No plan depends on those."""
        for name, state in self._states((), self.models(())).items():
            if not (state.page.pending or state.is_behind):
                records = records_of(state.index, self.versions(name))
                for version in state.index.versions:
                    record = records.get((version.period, version.vector))
                    if not mlflow_tags.is_same_place(record and mlflow_tags.version_in(record), version):
                        yield f"Version {version.number} of {name} was deleted or edited in MLflow. {RECOVER}"

    def _states(self, tasks: Collection[str], models: list[ModelRecord], strict: bool = False) -> States:
        """Each series of some tasks. Only a `strict` read needs the store."""
        states = self._states_of(models, self._pages(tasks, models, strict), strict)
        if any(state.is_doubtful for state in states.values()):
            models = self.models(tasks)
            return self._states_of(models, self._pages(tasks, models, strict), strict)
        return states

    def _pages(self, tasks: Collection[str], models: list[ModelRecord], strict: bool) -> dict[str, Page]:
        """MLflow stands in for a damaged page. For a reader it also does if the store is not set, or out of reach."""
        pages = {}
        with suppress(DamagedError if strict else RegistryError):
            ledger = Ledger(self._store(strict), self.ledger_id(models))
            if not (contents := ledger.contents()):
                copies = self._earlier(models, ledger.store).ledgers(only_listed=bool(tasks)).values()
                return {old.name: Page(name=old.name, index=old.index, changes=old.changes) for old in copies}
            for name, sha256 in contents.items():
                if not tasks or any(f".{task}." in name for task in tasks):
                    with suppress(DamagedError):
                        pages[name] = ledger.page(name, sha256)
        return pages

    def _states_of(self, models: list[ModelRecord], pages: Mapping[str, Page], strict: bool) -> States:
        listed = {model.name: model for model in models}
        states = {}
        for name in sorted({*listed, *pages}):
            page = pages.get(name) or Page(name=name)
            model = listed.get(name, ModelRecord(name))
            known = self._known.get(name)
            if strict or not known or (known.page, known.model) != (page, model):
                known = ModelState(page, model, page.index).as_it_stands(self.versions, partial(self._lineage, strict))
            states[name] = self._known[name] = known
        return {name: state for name, state in states.items() if state.index.versions}

    def _states_to_write(self) -> States:
        """Every series, with choices for all that its page does not record yet."""
        states = dict(self._states((), self.models(()), strict=True))
        earlier = self._earlier((), self.store())
        for name, state in states.items():
            if not state.index.choices:
                states[name] = replace(state, index=earlier.with_first_choices(state.index))
            elif state.index != state.page.index:
                states[name] = replace(state, index=recorded(state.index))
        return states

    def _write(self, states: States, after: Index, mend: bool) -> None:
        """The ledger is written first, and that is when the change counts. MLflow follows."""
        ledger = self._ledger(states)
        models = {name: state.model for name, state in states.items()}
        pages = {name: _page_of(state) for name, state in states.items()}
        for series, (first, *_) in after.series.items():
            index = after.only([series])
            state = states.get(first.name)
            if mend or not state or index != state.index or state.troubles():
                page = pages.get(first.name, Page(name=first.name))
                pages[first.name] = page.model_copy(update={"index": recorded(index), "pending": True})
                models.setdefault(first.name, ModelRecord(first.name))
        upgraded = [name for name, model in models.items() if model.tags and mlflow_tags.is_earlier(model)]
        pending = [name for name, page in pages.items() if page.pending]
        for name in dict.fromkeys([*upgraded, *pending]):
            with self.explained():
                models[name] = Projection(self.client, ledger, self.server).claim(models[name], pages[name].index)
        if changed := [page for name, page in pages.items() if name not in states or page != states[name].page]:
            ledger.write(changed)
        self._earlier((state.model for state in states.values()), ledger.store).delete(bool(upgraded))
        if projected := [done for name in pending if (done := self._projected(ledger, pages[name], models[name]))]:
            ledger.write(projected)

    def _projected(self, ledger: Ledger, page: Page, model: ModelRecord) -> Page | None:
        """A value that MLflow will always refuse must not block other writes."""
        try:
            with self.explained():
                return Projection(self.client, ledger, self.server).write(page, model, self.versions(page.name))
        except RefusedError as error:
            warn(f"The change to {page.name} counts, but MLflow does not show it. {error}")
            return None

    def _save_if_possible(self) -> None:
        """Record the aliases that a person has moved, so that the loss of MLflow's database does not lose those."""
        with suppress(RegistryError, OSError), self._store(strict=False).lock(wait=False):
            if _reader_may_save(states := self._states_to_write()):
                self._ledger(states).write(_page_of(s) for s in states.values() if s.index != s.page.index)

    def _ledger(self, states: States) -> Ledger:
        return Ledger(self.store(), self.ledger_id(state.model for state in states.values()))

    def _earlier(self, models: Iterable[ModelRecord], store: Store) -> EarlierCatalog:
        return EarlierCatalog(store, {m.name: m.created for m in models if m.tags}, self.server, self.workspace)

    def _lineage(self, strict: bool, blob: str) -> dict[str, Any] | None:
        with suppress(DamagedError if strict else RegistryError, ValueError):
            if re.fullmatch(r"[0-9a-f]{64}", blob):
                fields = parse_json(self._store(strict).small_blob(blob), f"The lineage {blob}")
                return fields if Lineage.model_validate(fields) else None
        return None

    def _store(self, strict: bool) -> Store:
        return self.store() if strict else self.store().with_short_timeouts()


def index_of(states: States) -> Index:
    """All series as one index."""
    return Index.joined([state.index for state in states.values()])


def _page_of(state: ModelState) -> Page:
    """The page that records a state, and what MLflow says now."""
    changes = max(state.page.changes, mlflow_tags.changes_of(state.model))
    return state.page.model_copy(
        update={"index": state.index, "aliases": dict(state.model.aliases), "changes": changes}
    )


def _reader_may_save(states: States) -> bool:
    """A release that keeps ledgers of its own would stop at ours, so only a writer upgrades its catalog."""
    models = [state.model for state in states.values()]
    if any(mlflow_tags.is_earlier(model) and mlflow_tags.changes_of(model) for model in models):
        return False
    return any(state.index != state.page.index for state in states.values())
