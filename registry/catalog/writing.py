"""Make one model in MLflow say what an index says. Each step looks at what is there, so it can be repeated."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from registry.catalog import mlflow_tags
from registry.catalog.model_state import ModelState
from registry.catalog.records import ModelRecord, VersionRecord
from registry.store.objects import Store
from registry.values.documents import canonical
from registry.values.index import Index
from registry.values.relabelling import parse_record
from registry.values.version import Version


@dataclass
class ModelWriter:
    """Writes through MLflow's client."""

    client: Any
    store: Store
    server: str | None
    """The URL that descriptions name. A folder may move, so it has none."""

    def create(self, version: Version) -> int:
        """Make sure that a series has its model, and return when that was created."""
        from mlflow.exceptions import MlflowException

        # The list of models shows the tags in the order in which they were first set.
        tags = mlflow_tags.model_tags([version]) | {mlflow_tags.FORMAT_TAG: mlflow_tags.FORMAT}
        text = mlflow_tags.model_description(version, self.server)
        try:
            return int(self.client.create_registered_model(version.name, tags, text).creation_timestamp)
        except MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":
                raise
        self.client.set_registered_model_tag(version.name, mlflow_tags.FORMAT_TAG, mlflow_tags.FORMAT)
        return int(self.client.get_registered_model(version.name).creation_timestamp)

    def write(self, state: ModelState, wanted: Index, periods: Collection[str]) -> Index:
        """Write all versions and tags, and the aliases of these periods. Returns the index with MLflow's numbers."""
        model = state.model
        records = {record.number: record for record in model.versions}
        versions = []
        for version in sorted(wanted.versions, key=lambda v: (v.number is None, v.number or 0)):
            listed = state.listed.find(version)
            versions.append(version.but(number=listed.number) if listed else self._add(version))
        known = [(version, records[version.number]) for version in versions if version.number in records]
        # No alias is ever on a retired version: one is retired after it has lost its alias.
        for version, record in (pair for pair in known if not pair[0].retired):
            self._update(version, record)
        self._point_aliases(model, {v.period: v.number for v in versions if v.current}, periods)
        for version, record in (pair for pair in known if pair[0].retired):
            self._update(version, record)
        tags = mlflow_tags.model_tags(versions) | {mlflow_tags.FORMAT_TAG: mlflow_tags.FORMAT}
        for reference in set(wanted.evidence) - set(state.listed.evidence):
            evidence = parse_record(self.store.small_blob(reference.id), reference.id)
            tags.update([mlflow_tags.evidence_tag(evidence)])
        for tag, value in tags.items():
            if model.tags.get(tag) != value:
                self.client.set_registered_model_tag(model.name, tag, value)
        return Index(versions=tuple(versions), evidence=wanted.evidence)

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

    def _store_lineage(self, version: Version) -> None:
        if mlflow_tags.is_stored_apart(version):
            self.store.put_small_blob(canonical(version.lineage))

    def _update(self, version: Version, record: VersionRecord) -> None:
        tags = mlflow_tags.tags_of(version)
        which = (version.name, str(record.number))
        for tag, value in tags.items():
            if record.tags.get(tag) != value:
                self._store_lineage(version)
                self.client.set_model_version_tag(*which, tag, value)
        for tag in (record.tags.keys() - tags.keys()) & set(mlflow_tags.OPTIONAL_TAGS):
            self.client.delete_model_version_tag(*which, tag)
        text = mlflow_tags.description_of(version, self.server)
        listed = mlflow_tags.version_in(record) or version
        if text != record.description and mlflow_tags.is_our_description(record.description, listed, self.server):
            self.client.update_model_version(*which, text)

    def _point_aliases(self, model: ModelRecord, current: dict[str, int | None], periods: Collection[str]) -> None:
        for period in sorted(periods):
            if period not in current and period in model.aliases:
                self.client.delete_registered_model_alias(model.name, period)
            elif current.get(period) != model.aliases.get(period):
                self.client.set_registered_model_alias(model.name, period, str(current[period]))

    def _has_run(self, run: str | None) -> bool:
        """A version that comes back after its database was lost has outlived its run."""
        from mlflow.exceptions import MlflowException

        try:
            return bool(run and self.client.get_run(run))
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
        return False
