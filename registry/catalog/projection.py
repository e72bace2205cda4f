"""Make one model in MLflow say what the ledger says. Each step looks at what is there, so it can be repeated."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from registry.catalog import mlflow_tags
from registry.catalog.choices import in_order_of_arrival
from registry.catalog.ledger import Ledger, Page
from registry.catalog.model_state import aliases_for
from registry.catalog.records import ModelRecord, VersionRecord
from registry.values.documents import canonical
from registry.values.index import Index
from registry.values.relabelling import parse_record
from registry.values.version import Version


@dataclass
class Projection:
    """Writes through MLflow's client."""

    client: Any
    ledger: Ledger
    server: str | None
    """The URL that descriptions name. A folder may move, so it has none."""

    def claim(self, model: ModelRecord, index: Index) -> ModelRecord:
        """Make sure that a series has a model of this format. That fails if the user may not change the model."""
        from mlflow.exceptions import MlflowException

        own = {mlflow_tags.FORMAT_TAG: mlflow_tags.FORMAT}
        if self.server:
            own[mlflow_tags.LEDGER_TAG] = self.ledger.id
        if not model.tags:
            # The list of models shows the tags in the order in which they were first set.
            tags = mlflow_tags.model_tags(index.versions) | own
            text = mlflow_tags.model_description(index.versions[0], self.server)
            try:
                self.client.create_registered_model(model.name, tags, text)
                return model._replace(tags=tags, description=text)
            except MlflowException as error:
                if error.error_code != "RESOURCE_ALREADY_EXISTS":
                    raise
        for tag, value in own.items():
            self.client.set_registered_model_tag(model.name, tag, value)
        return model

    def write(self, page: Page, model: ModelRecord, records: Iterable[VersionRecord]) -> Page:
        """Write a page's versions, aliases and tags. Returns the page with MLflow's numbers."""
        listed = records_of(page.index, records)
        written = {}
        # Versions that come back after MLflow lost them get their old numbers, as far as that can be.
        for version in sorted(in_order_of_arrival(page.index), key=lambda v: (v.number is None, v.number or 0)):
            record = listed.get((version.period, version.vector))
            written[version.period, version.vector] = self._update(version, record) if record else self._add(version)
        index = page.index.but(versions=[written[v.period, v.vector] for v in page.index.versions])
        aliases = aliases_for(index)
        numbers = {version.number for version in index.versions}
        for alias, number in model.aliases.items():
            if alias not in aliases and (number in numbers or mlflow_tags.is_period(alias)):
                self.client.delete_registered_model_alias(model.name, alias)
        for alias, wanted in aliases.items():
            if model.aliases.get(alias) != wanted:
                self.client.set_registered_model_alias(model.name, alias, str(wanted))
        changes = max(page.changes, mlflow_tags.changes_of(model)) + 1
        self._describe(model, index, changes)
        return Page(name=page.name, index=index, aliases=aliases, changes=changes)

    def _describe(self, model: ModelRecord, index: Index, changes: int) -> None:
        """The count of writes goes last: a model that has it says all that its page does."""
        if (text := mlflow_tags.with_aliases_listed(model, index)) != model.description:
            self.client.update_registered_model(model.name, text)
        tags = mlflow_tags.model_tags(index.versions)
        for record_id in {reference.id for reference in index.evidence} - set(mlflow_tags.evidence_in(model.tags)):
            tags.update([mlflow_tags.evidence_tag(parse_record(self.ledger.store.small_blob(record_id), record_id))])
        for tag, value in (tags | {mlflow_tags.CHANGES_TAG: str(changes)}).items():
            if model.tags.get(tag) != value:
                self.client.set_registered_model_tag(model.name, tag, value)

    def _add(self, version: Version) -> Version:
        version = version if self._has_run(version.run) else version.but(run=None)
        self._store_lineage(version)
        created = self.client.create_model_version(
            version.name,
            mlflow_tags.VECTOR_URI + version.vector,
            run_id=version.run,
            tags=mlflow_tags.tags_of(version),
            description=mlflow_tags.description_of(version, self.server),
            await_creation_for=0,
        )
        return version.but(number=int(created.version))

    def _update(self, version: Version, record: VersionRecord) -> Version:
        tags = mlflow_tags.tags_of(version)
        which = (version.name, str(record.number))
        for tag, value in tags.items():
            if record.tags.get(tag) != value:
                self._store_lineage(version)
                self.client.set_model_version_tag(*which, tag, value)
        for tag in (record.tags.keys() - tags.keys()) & set(mlflow_tags.OPTIONAL_TAGS):
            self.client.delete_model_version_tag(*which, tag)
        return version.but(number=record.number)

    def _store_lineage(self, version: Version) -> None:
        if mlflow_tags.is_stored_apart(version):
            self.ledger.store.put_small_blob(canonical(version.lineage))

    def _has_run(self, run: str | None) -> bool:
        """A version that comes back after its database was lost has outlived its run."""
        from mlflow.exceptions import MlflowException

        try:
            return bool(run and self.client.get_run(run))
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
        return False


def records_of(index: Index, records: Iterable[VersionRecord]) -> dict[tuple[str, str], VersionRecord]:
    """MLflow's record for each period and vector. The number that the ledger has counts for more than a tag."""
    periods = {(version.number, version.vector): version.period for version in index.versions}
    found = {}
    for record in records:
        vector = record.source.removeprefix(mlflow_tags.VECTOR_URI)
        if period := periods.get((record.number, vector)):
            found[period, vector] = record
        else:
            found.setdefault((record.tags.get("period", ""), vector), record)
    return found
