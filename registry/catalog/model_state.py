"""What a model in MLflow means, given its ledger: its versions, and whatever an edit or a backup has put wrong."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from registry.catalog import mlflow_tags
from registry.catalog.ledger import Ledger
from registry.catalog.records import ModelRecord, Trouble, VersionRecord
from registry.errors import some
from registry.planning.planner import no_current_version
from registry.values.documents import digest
from registry.values.index import EvidenceRef, Index
from registry.values.version import Version

_RECOVER = "Run `tvec recover`"


@dataclass(frozen=True)
class ModelState:
    """One model of MLflow beside its ledger."""

    model: ModelRecord
    ledger: Ledger | None
    read_lineage: Callable[[str], dict[str, Any] | None] = field(compare=False)
    """Reads the lineage in a blob, if that can be had."""

    @property
    def behind(self) -> bool:
        """Whether MLflow has an older state than the store. An old state is no decision, so the ledger then counts."""
        return bool(self.ledger) and mlflow_tags.changes_of(self.model) < self._remembered.changes

    @cached_property
    def listed(self) -> Index:
        """What MLflow lists. Of two versions with one vector and period, the one with the alias counts."""
        distinct = {(v.period, v.vector): v for v in sorted(self._own.values(), key=lambda v: v.current)}
        versions = sorted(distinct.values(), key=lambda version: version.number or 0)
        ids = mlflow_tags.evidence_in(self.model.tags) if versions else []
        return Index(
            versions=tuple(versions), evidence=tuple(EvidenceRef(series=versions[0].series, id=i) for i in ids)
        )

    @cached_property
    def index(self) -> Index:
        """What counts."""
        remembered = self._remembered.index
        if self.behind:
            numbered = [v.but(number=(self.listed.find(v) or v).number) for v in remembered.versions]
            return self.listed.with_versions(numbered).with_evidence(remembered.evidence)
        return self.listed.with_evidence(remembered.evidence) if self.listed.versions else self.listed

    @cached_property
    def outdates_ledger(self) -> bool:
        """Whether MLflow lists something that the ledger lacks."""
        if self.behind or not self.listed.versions:
            return False
        if not self.ledger or mlflow_tags.changes_of(self.model) > self.ledger.changes:
            return True
        if self.listed == self.ledger.index:
            return False
        changes = self.ledger.following(self.listed).changes_since(self.ledger.index)
        return bool(changes.versions or changes.evidence)

    @cached_property
    def troubles(self) -> list[Trouble]:
        """What is wrong with the model, each with the advice that restores what was serving."""
        if self.behind:
            message = (
                f"MLflow has lost the latest state of {self.model.name}, as after a restore or a deletion, so the "
                f"store's copy is used. {_RECOVER} to put MLflow right."
            )
            return [Trouble(message, self._remembered.index.versions[0].series)]
        misplaced = self._misplaced_aliases()
        periods = {trouble.version.period for trouble in misplaced if trouble.version}
        lost = [t for t in self._losses() if not (t.version and t.version.current and t.version.period in periods)]
        return [*misplaced, *lost, *self._edits()]

    @cached_property
    def _remembered(self) -> Ledger:
        return self.ledger or Ledger(name=self.model.name)

    @cached_property
    def _parsed(self) -> list[tuple[VersionRecord, Version | None, bool]]:
        """Each vector's record, with its version and whether that is the ledger's, since its tags were edited."""
        mlflow_tags.check_format(self.model)
        parsed = []
        known = {(v.number, mlflow_tags.VECTOR_URI + v.vector): v for v in self._remembered.index.versions}
        for record in self.model.versions:
            if record.source.startswith(mlflow_tags.VECTOR_URI):
                said = mlflow_tags.version_in(record)
                registered = known.get((record.number, record.source))
                said = said and self._with_whole_lineage(said, registered)
                edited = bool(registered and (not said or (said.slot, said.name) != (registered.slot, registered.name)))
                parsed.append((record, registered if edited else said, edited))
        return parsed

    def _with_whole_lineage(self, said: Version, registered: Version | None) -> Version:
        """The ledger usually has the same, which saves a read."""
        if not isinstance(blob := said.lineage.get(mlflow_tags.STORED), str):
            return said
        remembered = registered.lineage if registered else None
        whole = remembered if remembered and digest(remembered) == blob else self.read_lineage(blob) or remembered
        return said.but(lineage=whole or said.lineage)

    @cached_property
    def _own(self) -> dict[int, Version]:
        return {
            record.number: v.but(current=self.model.aliases.get(v.period) == record.number and not v.retired)
            for record, v, _ in self._parsed
            if v and v.name == self.model.name
        }

    def _misplaced_aliases(self) -> list[Trouble]:
        troubles = []
        remembered = self._remembered.index
        for alias, number in mlflow_tags.period_aliases(self.model).items() if self._own else ():
            if (found := self._own.get(number)) and found.current and found.period == alias:
                continue
            if found:
                fault = "is retired" if found.period == alias else f"is for {found.period}"
            else:
                fault = "is not a vector of this series, or has edited tags"
            sibling = self.listed.versions[0]
            served = next((v for v in remembered.slots.get((sibling.series, alias), ()) if v.current), None)
            advice = self._advice(served) if served else "Move or delete it in the MLflow UI."
            message = f"The alias {alias} of {self.model.name} is on version {number}, which {fault}. {advice}"
            troubles.append(Trouble(message, sibling.series, served or _stand_in(sibling, alias), fatal=True))
        return troubles

    def _losses(self) -> list[Trouble]:
        troubles = []
        for version in self._remembered.index.versions:
            others = self.listed.slots.get(version.slot, [])
            vacant = version.current and not any(other.current for other in others)
            gone = not version.retired and not self.listed.find(version)
            if vacant and not any(v.retired and v.vector == version.vector for v in others):
                has = some(v.number for v in others if not v.retired)
                cause = "Its version was deleted" if gone else "Its alias was removed"
                message = (
                    f"{no_current_version(version.period)} {cause} in MLflow, and it has "
                    f"{f'version {has}' if has else 'no other'}. {self._advice(version)}"
                )
                troubles.append(Trouble(message, version.series, version))
            elif gone:
                message = (
                    f"Version {version.number} of {self.model.name} was deleted in MLflow. {_RECOVER} to bring it "
                    "back, "
                    "and then `tvec retire` if it is to go."
                )
                troubles.append(Trouble(message, version.series, version.but(current=False)))
        return troubles

    def _edits(self) -> list[Trouble]:
        troubles = []
        name = self.model.name
        for record, version, edited in self._parsed:
            start = f"The tags of version {record.number} of {name} were edited"
            if edited and version:
                message = f"{start}. It is used as it was registered. {_RECOVER} to restore them."
                troubles.append(Trouble(message, version.series, self._own[record.number]))
            elif version and not self._own and mlflow_tags.FORMAT_TAG in self.model.tags:
                message = f"The MLflow model {version.name} was renamed to {name}. Rename it back."
                return [Trouble(message, version.series, fatal=True)]
            elif record.number not in self._own and mlflow_tags.FORMAT_TAG in self.model.tags:
                troubles.append(Trouble(f"{start}, so it is left out. Restore them in the MLflow UI."))
        return troubles

    def _advice(self, served: Version) -> str:
        if not (found := self.listed.find(served)):
            return f"Version {served.number} was serving. {_RECOVER} to bring it back."
        return f"Version {found.number} was serving: to restore it, run `{found.promotion()}`."


def unlisted(ledger: Ledger) -> list[Trouble]:
    """The troubles of a ledger whose model a server does not list."""
    message = (
        f"The store has the model {ledger.name}, which MLflow does not list. If it was deleted or renamed, or the "
        "database was lost, run `tvec recover`."
    )
    return [Trouble(message, v.series, v, fatal=True) for v in ledger.index.versions if not v.retired]


def _stand_in(sibling: Version, period: str) -> Version:
    return sibling.but(period=period, vector=sibling.base, current=True, retired=False, number=None)
