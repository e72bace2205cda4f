"""A catalog in MLflow, kept in step with the ledgers in its store. A folder and a server differ in how it is read."""

import os
import re
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cached_property, partial
from importlib import import_module
from typing import Any

from registry.catalog import mlflow_tags
from registry.catalog.client import client_for, explained, without_password
from registry.catalog.ledger import FOLDER, Ledger, all_ledgers, key_of, read_ledger
from registry.catalog.model_state import ModelState
from registry.catalog.records import Catalog, ModelRecord, Snapshot, Trouble
from registry.catalog.writing import ModelWriter
from registry.errors import DamagedError, RegistryError
from registry.store.objects import Store
from registry.values.documents import parse_json
from registry.values.index import Index
from registry.values.lineage import Lineage
from registry.values.version import Version


class MlflowCatalog(Catalog):
    """The catalog in an MLflow server or database."""

    server = ""
    """The catalog's URL, if it is a server."""

    def __init__(self, uri: str, store: Callable[[], Store]) -> None:
        self.uri = uri
        self.store = store
        self._states: dict[str, ModelState] = {}
        self._last: dict[tuple[str, ...], tuple[list[ModelState], list[Trouble], Snapshot]] = {}

    def __str__(self) -> str:
        return without_password(self.uri)

    @cached_property
    def client(self) -> Any:
        """MLflow's own client."""
        with self.explained():
            return client_for(self.uri)

    @contextmanager
    def explained(self) -> Iterator[None]:
        """Turn MLflow's errors into ours."""
        with explained(self.uri):
            yield

    @property
    def workspace(self) -> str:
        """The part of a server that this process sees."""
        return os.environ.get("MLFLOW_WORKSPACE", "").removeprefix("default") if self.server else ""

    @abstractmethod
    def records(self, tasks: Collection[str], fresh: bool) -> list[ModelRecord]:
        """The registered models that may be ours, or at least those of some tasks."""

    @abstractmethod
    def missing(self, ledger: Ledger) -> tuple[list[ModelState], list[Trouble]]:
        """The states and troubles that follow if MLflow lists no model for a ledger."""

    def read(self, tasks: Collection[str] = (), fresh: bool = False) -> Snapshot:
        states, troubles = self._read(tasks, fresh)
        if any(state.behind for state in states):  # A writer may have finished between MLflow and the store.
            states, troubles = self._read(tasks, fresh)
        key = tuple(sorted(tasks))
        last = self._last.get(key)
        if last and last[:2] == (states, troubles):
            return last[2]
        if not fresh and any(state.outdates_ledger for state in states):
            self._mirror_if_possible(tasks)
            states, troubles = self._read(tasks, fresh)
        snapshot = _snapshot_of(states, troubles)
        self._last[key] = (states, troubles, snapshot)
        return snapshot

    def write(self, changes: Index) -> None:
        states = {state.model.name: state for state in self._read((), fresh=True)[0]}
        known = [*(v for state in states.values() for v in state.index.versions), *changes.versions]
        names = {version.series: version.name for version in known}
        versions = defaultdict(list)
        for version in changes.versions:
            versions[version.name].append(version)
        touched = dict.fromkeys([*versions, *(names[reference.series] for reference in changes.evidence)])
        for name in touched | {name: None for name, state in states.items() if state.behind}:
            evidence = tuple(reference for reference in changes.evidence if names[reference.series] == name)
            self._write_model(states.pop(name, None), Index(versions=tuple(versions[name]), evidence=evidence))
        self._mirror(states.values())

    def warm_up(self) -> None:
        """Do the slow part of a first write. The caller holds the store's lock."""
        import_module("mlflow")

    def confirm(self) -> None:
        """Count edits by hand as writes, before they are shared: a backup from before them is then known as old."""
        self.write(Index())
        for state in self._read((), fresh=True)[0]:
            if state.ledger and not state.ledger.stamped and state.listed.versions:
                self._stamp(state.model, state.ledger)

    def recover(self) -> None:
        """Make MLflow say all that the ledgers of this workspace do. The caller holds the store's lock."""
        self.write(Index())
        for key, ledger in all_ledgers(self.store()).items():
            if ledger.workspace != self.workspace:
                continue
            states = self._read((), fresh=True)[0]
            state = next((found for found in states if found.model.name == ledger.name), None)
            if (own := state and key_of(state.model) == key) and state and not state.troubles:
                continue
            now = state.index if state else Index()
            ours = self.read(fresh=True).index
            restored = ours.with_versions(_restored(ledger.index, now)).with_evidence(ledger.index.evidence)
            changes = restored.changes_since(ours)
            if own:
                self._write_model(state, changes, mend=True)
            elif any(not version.retired for version in changes.versions):
                self.write(changes)
                if self.server and ledger.server == self.server:
                    self.store().delete(key)  # The new model's ledger has all that it had.

    def _read(self, tasks: Collection[str], fresh: bool) -> tuple[list[ModelState], list[Trouble]]:
        states = []
        troubles: list[Trouble] = []
        for model in self.records(tasks, fresh):
            known = self._states.get(model.name)
            if fresh or not self.server or not known or known.model != model or known.behind:
                state = ModelState(model, self._ledger(key_of(model), fresh), partial(self._lineage, fresh))
                known = self._states[model.name] = known if known and known == state else state
            states.append(known)
        if not tasks or not self.server:
            listed = {key_of(state.model) for state in states}
            with self._unless_needed(fresh):
                for key in sorted(self._store(fresh).listing(FOLDER).keys() - listed):
                    ledger = self._ledger(key, fresh)
                    if ledger and (ledger.workspace, ledger.server) == (self.workspace, self.server):
                        more = self.missing(ledger)
                        states = states + more[0]
                        troubles = troubles + more[1]
        return states, troubles

    def _ledger(self, key: str, fresh: bool) -> Ledger | None:
        with self._unless_needed(fresh), suppress(DamagedError):
            return read_ledger(self._store(fresh), key)
        return None

    def _lineage(self, fresh: bool, blob: str) -> dict[str, Any] | None:
        with self._unless_needed(fresh), suppress(DamagedError, ValueError):
            if re.fullmatch(r"[0-9a-f]{64}", blob):
                fields = parse_json(self._store(fresh).small_blob(blob), f"The lineage {blob}")
                return fields if Lineage.model_validate(fields) else None
        return None

    def _store(self, fresh: bool) -> Store:
        return self.store() if fresh else self.store().with_short_timeouts()

    @staticmethod
    def _unless_needed(fresh: bool) -> AbstractContextManager[None]:
        """A server answers readers even if its store is not set, or is out of reach."""
        return nullcontext() if fresh else suppress(RegistryError)

    def _mirror_if_possible(self, tasks: Collection[str]) -> None:
        """Readers keep the ledgers current too, so edits by hand and registries that never had ledgers are covered."""
        with suppress(RegistryError, OSError), self.store().with_short_timeouts().lock(wait=False):
            self._mirror(self._read(tasks, fresh=True)[0])

    def _mirror(self, states: Iterable[ModelState]) -> None:
        for state in states:
            if state.outdates_ledger:
                index = (state.ledger or Ledger(name=state.model.name)).following(state.listed)
                self._keep(state.model, index, mlflow_tags.changes_of(state.model), stamped=False)

    def _write_model(self, state: ModelState | None, changes: Index, mend: bool = False) -> None:
        writer = ModelWriter(self.client, self.store(), self.server or None)
        with self.explained():
            if not state or not state.model.versions:
                first = (changes.versions or (state.index.versions if state else ()))[0]
                created = writer.create(first)
                tags = {mlflow_tags.FORMAT_TAG: mlflow_tags.FORMAT}
                old = state.model.tags if state else {}
                model = ModelRecord(first.name, created if self.server else 0, {**old, **tags}, {}, [])
                state = ModelState(model, state.ledger if state else None, partial(self._lineage, True))
            wanted = state.index.with_versions(changes.versions).with_evidence(changes.evidence)
            periods = {version.period for version in (wanted if mend or state.behind else changes).versions}
            periods |= set(mlflow_tags.period_aliases(state.model) if mend or state.behind else ())
            written = writer.write(state, wanted, periods)
        ledger = state.ledger or Ledger(name=state.model.name)
        ledger = ledger.model_copy(update={"index": ledger.index.with_versions(changes.versions)})
        self._stamp(state.model, ledger.model_copy(update={"index": ledger.following(written)}))

    def _stamp(self, model: ModelRecord, ledger: Ledger) -> None:
        """Raise MLflow's count of writes, then save the ledger. After a crash between, the next read mends that."""
        changes = max(mlflow_tags.changes_of(model), ledger.changes) + 1
        with self.explained():
            self.client.set_registered_model_tag(model.name, mlflow_tags.CHANGES_TAG, str(changes))
        self._keep(model, ledger.index, changes, stamped=True)

    def _keep(self, model: ModelRecord, index: Index, changes: int, stamped: bool) -> None:
        ledger = Ledger(
            name=model.name, workspace=self.workspace, server=self.server, changes=changes, stamped=stamped, index=index
        )
        self.store().write(key_of(model), ledger.sealed())
        self._states.pop(model.name, None)


def _snapshot_of(states: Sequence[ModelState], unlisted: Sequence[Trouble]) -> Snapshot:
    """All models as one index. `unlisted` are the troubles of models that MLflow does not list."""
    versions = (version for state in states for version in state.index.versions)
    index = Index(
        versions=tuple(sorted(versions, key=lambda version: version.number or 0)),
        evidence=tuple(reference for state in states for reference in state.index.evidence),
    )
    # A renamed model is harmless while its series is there, and so is a lost one whose versions are.
    troubles = []
    for trouble in (trouble for state in states for trouble in state.troubles):
        is_rename = trouble.fatal and not trouble.version
        if not (is_rename and trouble.series in index.series):
            troubles.append(trouble)
    troubles += [trouble for trouble in unlisted if not (trouble.version and index.find(trouble.version))]
    aliased = {(state.model.name, number) for state in states for number in state.model.aliases.values()}
    return Snapshot(index, tuple(troubles), aliased)


def _restored(remembered: Index, now: Index) -> list[Version]:
    """The versions that are missing, and those that were serving a period which has none now."""
    restored = []
    for version in remembered.versions:
        found = now.find(version)
        vacant = not any(v.current for v in now.slots.get(version.slot, ()))
        if not found or (version.current and vacant and not found.retired):
            restored.append((found or version).but(current=version.current and vacant))
    return restored
