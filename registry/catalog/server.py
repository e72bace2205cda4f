"""A catalog in MLflow, through its client."""

import logging
import os
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

from registry.catalog.records import (
    EVIDENCE_TAG,
    MODEL_TAG,
    Catalog,
    ModelRecord,
    Snapshot,
    VersionRecord,
    description,
    snapshot_of,
    tags_of,
)
from registry.errors import StoreError, gist
from registry.values.index import Index
from registry.values.version import Version

VECTOR_URI = "tvec://vectors/"
RUNS_URI = "tvec://runs/"


class MlflowCatalog(Catalog):
    """The catalog in an MLflow server or database."""

    def __init__(self, uri: str) -> None:
        self.uri = uri
        self._versions: dict[str, tuple[object, list[VersionRecord]]] = {}
        self._last: dict[tuple[str, ...], tuple[list[ModelRecord], Snapshot]] = {}

    def __str__(self) -> str:
        return re.sub(r"//[^/]*@", "//", self.uri)

    @cached_property
    def client(self) -> Any:
        """MLflow's own client."""
        with self.explained():
            return client_for(self.uri)

    @contextmanager
    def explained(self) -> Iterator[None]:
        """Turn MLflow's errors into ours."""
        from mlflow.exceptions import MlflowException

        try:
            yield
        except MlflowException as error:
            if "out-of-date database schema" in str(error):
                raise StoreError(
                    f"The database {self} is from another release of MLflow. Back it up, then run "
                    f"`mlflow db upgrade {self}`. Reading works as it is."
                ) from None
            if "Max retries exceeded" in str(error) and "Connection" in str(error):
                raise StoreError(
                    f"The MLflow server {self} cannot be reached. Check the URL and the network."
                ) from None
            raise StoreError(f"MLflow at {self} failed: {gist(error).replace(self.uri, str(self))}") from None

    def read(self, tasks: Collection[str] = ()) -> Snapshot:
        # A server takes longer to list every alias than planning may. A task's name has only letters and digits.
        ours = f"tags.{MODEL_TAG} LIKE '%'"
        filters = tuple(f"name LIKE '%.{task}.%' AND {ours}" for task in sorted(tasks)) or (ours,)
        with self.explained():
            found = {m.name: m for f in filters for m in paged(partial(self.client.search_registered_models, f, 1000))}
            models = [
                ModelRecord(m.name, m.tags, {a: int(n) for a, n in m.aliases.items()}, self._versions_of(m))
                for m in found.values()
            ]
        if filters not in self._last or models != self._last[filters][0]:
            self._last[filters] = (models, snapshot_of(models))
        return self._last[filters][1]

    def write(self, changes: Index) -> None:
        self._apply(changes, self.read().index)

    def _apply(self, changes: Index, before: Index) -> None:
        """Repeatable: each step looks at what is there."""
        with self.explained():
            for series, versions in changes.series.items():
                if series not in before.series:
                    self._create_model(versions[0])
            numbers = [(version, self._record(version, before.find(version))) for version in changes.versions]
            for version, number in numbers:
                if version.current:
                    self.client.set_registered_model_alias(version.name, version.period, number)
            for version, number in numbers:
                old = before.find(version)
                if old and old.current and not any(v.current for v in changes.slots[version.slot]):
                    self.client.delete_registered_model_alias(version.name, version.period)
                if version.retired and not (old and old.retired):
                    self.client.set_model_version_tag(version.name, number, "retired", "true")
            names = {
                series: versions[0].name for index in (changes, before) for series, versions in index.series.items()
            }
            for reference in changes.evidence:
                self.client.set_registered_model_tag(names[reference.series], EVIDENCE_TAG + reference.id, "recorded")
            # MLflow does not date a change of a version's tags, so readers learn of one from this tag.
            for series in changes.series:
                self.client.set_registered_model_tag(names[series], "revision", os.urandom(4).hex())

    def _create_model(self, version: Version) -> None:
        from mlflow.exceptions import MlflowException

        text = (
            "Time vectors. The alias named after a period marks its current version: move it to promote or to roll "
            f"back. For any date: {description(version, version.period)}"
        )
        try:
            self.client.create_registered_model(version.name, {MODEL_TAG: "1"}, text)
        except MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":
                raise
            self.client.set_registered_model_tag(version.name, MODEL_TAG, "1")

    def _record(self, version: Version, old: Version | None) -> str:
        """Create or update the version, short of retiring it, which waits until it has lost its alias."""
        if old is None:
            created = self.client.create_model_version(
                version.name,
                VECTOR_URI + version.vector,
                run_id=version.run,
                tags=tags_of(version),
                description=f"The vector for {version.period}: {description(version, version.period)}",
                await_creation_for=0,
            )
            return str(created.version)
        for tag, value in tags_of(version.but(retired=version.retired and old.retired)).items() - tags_of(old).items():
            self.client.set_model_version_tag(version.name, str(old.number), tag, value)
        return str(old.number)

    def _versions_of(self, model: Any) -> list[VersionRecord]:
        stamp = (model.last_updated_timestamp, model.tags.get("revision"), dict(model.aliases))
        if self._versions.get(model.name, (None,))[0] != stamp:
            # Our names hold no quotes. A model that was renamed to have one matches nothing.
            search = partial(self.client.search_model_versions, "name = '{}'".format(model.name.replace("'", "")), 5000)
            self._versions[model.name] = (
                stamp,
                [VersionRecord(int(v.version), v.run_id, v.tags) for v in paged(search)],
            )
        return self._versions[model.name][1]


def client_for(uri: str) -> Any:
    """An MLflow client that gives up soon, and says little."""
    # MLflow's default is to retry an unreachable server for four minutes.
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR", "1")
    from mlflow import MlflowClient

    for chatty in ("mlflow.store", "alembic"):
        logging.getLogger(chatty).setLevel(logging.WARNING)
    client = MlflowClient(uri, uri)
    if uri.startswith("sqlite:"):
        # MLflow pools connections by URI for the whole process. They would follow a moved or deleted file.
        for part in (client._tracking_client, client._get_registry_client()):
            part.store.engine.dispose()
    return client


def paged(search: Callable[..., Any]) -> Iterator[Any]:
    """Every result of a search that MLflow answers in pages."""
    token = None
    while True:
        page = search(page_token=token)
        yield from page
        if not (token := page.token):
            return
