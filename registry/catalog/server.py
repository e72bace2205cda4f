"""A catalog on an MLflow server."""

import time
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

from registry.catalog.client import paged
from registry.catalog.ledger import Ledger
from registry.catalog.mlflow_catalog import MlflowCatalog
from registry.catalog.mlflow_tags import CHANGES_TAG, FORMAT_TAG
from registry.catalog.model_state import ModelState, unlisted
from registry.catalog.records import ModelRecord, Trouble, VersionRecord
from registry.store.objects import Store
from registry.values.index import Index

TRUSTED_SECONDS = 5.0
"""MLflow does not date an edit of a version's tags, so a list of versions is fetched again after this long."""


class ServerCatalog(MlflowCatalog):
    """The catalog of a shared registry. It may not be the only one that uses its store."""

    def __init__(self, uri: str, store: Callable[[], Store]) -> None:
        super().__init__(uri, store)
        self.server = str(self).rstrip("/")
        self._versions: dict[str, tuple[object, float, list[VersionRecord]]] = {}

    def records(self, tasks: Collection[str], fresh: bool) -> list[ModelRecord]:
        # A server takes longer to list every alias than planning may. A task's name has only letters and digits.
        filters = [f"name LIKE '%.{task}.%'" for task in sorted(tasks)] or ["name LIKE '%.%.%'"]
        with self.explained():
            found = {m.name: m for f in filters for m in paged(partial(self.client.search_registered_models, f, 1000))}
            return [
                ModelRecord(
                    model.name,
                    model.creation_timestamp,
                    model.tags,
                    {alias: int(number) for alias, number in model.aliases.items()},
                    self._versions_of(model, planning=bool(tasks)),
                )
                for model in found.values()
                if model.tags.keys() & {FORMAT_TAG, CHANGES_TAG, "revision"}
            ]

    def missing(self, ledger: Ledger) -> tuple[list[ModelState], list[Trouble]]:
        """Only troubles: the model may be one that this user is not allowed to see, so it is not served."""
        return [], unlisted(ledger)

    def write(self, changes: Index) -> None:
        try:
            super().write(changes)
        except BaseException:
            self._versions.clear()  # The write may have ended before it was counted.
            raise

    def _versions_of(self, model: Any, planning: bool) -> list[VersionRecord]:
        stamp = (model.last_updated_timestamp, dict(model.tags), dict(model.aliases))
        known, when, versions = self._versions.get(model.name, (None, 0.0, []))
        # No edit of a version's tags changes a plan, but in format 1, where that of `retired` does.
        matters = not planning or model.tags.get(FORMAT_TAG, "1") == "1"
        if known != stamp or (matters and time.monotonic() - when > TRUSTED_SECONDS):
            # Our names hold no quotes. A model that was renamed to have one matches nothing.
            search = partial(self.client.search_model_versions, "name = '{}'".format(model.name.replace("'", "")), 5000)
            found = (
                VersionRecord(int(v.version), v.source, v.run_id, v.description or "", v.tags) for v in paged(search)
            )
            versions = sorted(found, key=lambda record: record.number)
            self._versions[model.name] = (stamp, time.monotonic(), versions)
        return versions
