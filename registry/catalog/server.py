"""A catalog on an MLflow server."""

import os
from collections.abc import Callable, Collection, Iterable
from functools import partial

from registry.catalog import mlflow_tags
from registry.catalog.client import paged, without_password
from registry.catalog.mlflow_catalog import MlflowCatalog
from registry.catalog.records import ModelRecord, VersionRecord
from registry.store.objects import Store
from registry.values.documents import digest


class ServerCatalog(MlflowCatalog):
    """The catalog of a shared registry. It may not be the only one that uses its store."""

    def __init__(self, uri: str, store: Callable[[], Store]) -> None:
        super().__init__(uri, store)
        self.server = without_password(uri).rstrip("/")
        self.workspace = os.environ.get("MLFLOW_WORKSPACE", "").removeprefix("default")

    def models(self, tasks: Collection[str]) -> list[ModelRecord]:
        # A server takes longer to list every alias than planning may. A task's name has only letters and digits.
        filters = [f"name LIKE '%.{task}.%'" for task in sorted(tasks)] or ["name LIKE '%.%.%'"]
        with self.explained():
            found = {m.name: m for f in filters for m in paged(partial(self.client.search_registered_models, f, 1000))}
        return mlflow_tags.our_models(
            ModelRecord(
                model.name,
                model.tags,
                {alias: int(number) for alias, number in model.aliases.items()},
                model.description or "",
                model.creation_timestamp,
                model.last_updated_timestamp,
            )
            for model in found.values()
        )

    def versions(self, name: str) -> list[VersionRecord]:
        # Our names hold no quotes. A model that was renamed to have one matches nothing.
        search = partial(self.client.search_model_versions, "name = '{}'".format(name.replace("'", "")), 5000)
        with self.explained():
            found = [
                VersionRecord(int(v.version), v.source, v.run_id, v.description or "", v.tags) for v in paged(search)
            ]
        return sorted(found, key=lambda record: record.number)

    def ledger_id(self, models: Iterable[ModelRecord]) -> str:
        """The first writer's URL names the ledger. The models repeat that for users who know the server by another."""
        named = (model.tags.get(mlflow_tags.LEDGER_TAG, "") for model in models)
        return min(filter(str.isalnum, named), default=digest([self.server, self.workspace])[:32])

    def stamp(self, models: list[ModelRecord]) -> object:
        """Every write ends by changing its model's tags, so the store need not be asked."""
        return models or object()
