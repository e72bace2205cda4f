"""A series as it stands: its page of the ledger, with the aliases that a person has since moved in MLflow."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

from registry.catalog import mlflow_tags
from registry.catalog.earlier_catalogs import with_present_names
from registry.catalog.ledger import Page
from registry.catalog.records import ModelRecord, Trouble, VersionRecord
from registry.values.documents import digest
from registry.values.index import EvidenceRef, Index

RECOVER = "Run `tvec recover` to put MLflow right."


@dataclass(frozen=True)
class ModelState:
    """A series' page, its model in MLflow, and what counts."""

    page: Page
    model: ModelRecord
    index: Index

    @property
    def is_behind(self) -> bool:
        """Whether MLflow has an older state than the ledger. An old state is nobody's choice."""
        return not self.model.tags or mlflow_tags.changes_of(self.model) < self.page.changes

    @property
    def is_doubtful(self) -> bool:
        """Whether MLflow and the ledger may have been read on either side of a write."""
        return self.is_behind or not (self.page.changes or mlflow_tags.is_earlier(self.model))

    def troubles(self) -> list[Trouble]:
        """Where MLflow says something else than what is served."""
        name = self.page.name
        if self.page.pending or all(version.retired for version in self.index.versions):
            return []
        series = self.index.versions[0].series
        if self.is_behind:
            cause = f"MLflow has lost the latest state of {name}, as after a restore or a deletion"
            return [Trouble(f"{cause}, so the ledger's is used. {RECOVER}", series)]
        wanted = aliases_for(self.index)
        troubles = []
        for alias in sorted({alias for alias, _ in wanted.items() ^ self.model.aliases.items()}):
            if mlflow_tags.is_period(alias):
                fault = "was deleted"
                if number := self.model.aliases.get(alias):
                    fault = f"is on version {number}, which is retired, lacks its weights or is not for that period"
                served = f"Version {wanted[alias]} is still served." if alias in wanted else "It is ignored."
                troubles.append(Trouble(f"The alias {alias} of {name} {fault}. {served} {RECOVER}", series, alias))
        return troubles

    def as_it_stands(
        self, versions_of: Callable[[str], list[VersionRecord]], read_lineage: Callable[[str], Any]
    ) -> "ModelState":
        """The state once every alias that a person has moved counts as their choice."""
        if self.is_behind:
            return replace(self, index=with_present_names(self.index))
        is_ahead = mlflow_tags.changes_of(self.model) > self.page.changes or mlflow_tags.is_earlier(self.model)
        if is_ahead or not self.index.choices:
            return self._with_listed(versions_of(self.page.name), read_lineage)
        index = self.index
        now = self.model.aliases
        moved = {alias for alias, _ in now.items() ^ self.page.aliases.items()}
        for alias in sorted(moved):
            if now.get(alias) != aliases_for(index).get(alias):
                index = _with_alias(index, alias, now.get(alias))
        return replace(self, index=index)

    def _with_listed(self, records: Iterable[VersionRecord], read_lineage: Callable[[str], Any]) -> "ModelState":
        """The state with all that MLflow lists, for a model that is ahead of its page or has none."""
        known = {(v.number, mlflow_tags.VECTOR_URI + v.vector): v for v in self.index.versions}
        listed = []
        for record in records:
            remembered = known.get((record.number, record.source))
            version = mlflow_tags.version_in(record)
            if remembered and not mlflow_tags.is_same_place(version, remembered):
                version = remembered
            if version and version.name == self.page.name:
                aliases = [alias for alias, number in self.model.aliases.items() if number == record.number]
                is_current = version.period in aliases or bool(remembered and remembered.current)
                is_current &= self.model.aliases.get(version.period) in (None, record.number) and not version.retired
                # A tag may only name a long lineage. The ledger usually has the same, which saves a read.
                lineage = remembered.lineage if remembered else version.lineage
                if (blob := version.lineage.get(mlflow_tags.STORED)) != digest(lineage):
                    lineage = (read_lineage(str(blob)) or lineage) if blob else version.lineage
                own = tuple(sorted(alias for alias in aliases if not mlflow_tags.is_period(alias)))
                listed.append(version.but(current=is_current, aliases=own, lineage=lineage))
        # Of two records of one vector and period, the one with the alias counts.
        index = self.index.with_versions(sorted(listed, key=lambda version: version.current))
        if not self.index.choices:
            index = index.but(versions=sorted(index.versions, key=lambda v: (v.created, v.number or 0)))
        index = with_present_names(index)
        ids = mlflow_tags.evidence_in(self.model.tags)
        return replace(self, index=index.with_evidence(EvidenceRef(series=s, id=i) for s in index.series for i in ids))


def aliases_for(index: Index) -> dict[str, int]:
    """The aliases that a series' model should have. A version that MLflow does not list yet counts as 0."""
    own = {alias: version.number or 0 for version in index.versions for alias in version.aliases}
    return own | {version.period: version.number or 0 for version in index.versions if version.current}


def _with_alias(index: Index, alias: str, number: int | None) -> Index:
    """Moving a period's alias promotes a version that can serve it. Any other alias protects its version."""
    chosen = [version for version in index.versions if number and version.number == number]
    if mlflow_tags.is_period(alias):
        able = (v for v in chosen if v.period == alias and not (v.retired or v.absent))
        return index.with_versions(version.but(current=True) for version in able)
    losing = [v.but(aliases=tuple(a for a in v.aliases if a != alias)) for v in index.versions if alias in v.aliases]
    return index.with_versions([*losing, *(v.but(aliases=tuple(sorted({*v.aliases, alias}))) for v in chosen)])
