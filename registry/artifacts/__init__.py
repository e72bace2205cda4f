"""MLflow's `tvec://` artifacts, found relative to the registry so that it can be moved.

`tvec://runs/...` is a folder registry's run artifacts. `tvec://vectors/<id>` is a vector as an MLflow model.
"""

import shutil
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any
from urllib.parse import unquote

import mlflow
from mlflow.entities import FileInfo
from mlflow.exceptions import MlflowException
from mlflow.store.artifact.artifact_repo import ArtifactRepository
from mlflow.store.artifact.local_artifact_repo import LocalArtifactRepository

from registry.api import backend_of
from registry.artifacts.model import _load_pyfunc, write_description
from registry.catalog.mlflow_tags import RUNS_URI, VECTOR_URI
from registry.errors import RegistryError
from registry.resolved import Resolved

__all__ = ["_load_pyfunc", "repository"]  # The models that were downloaded earlier name this module as their loader.


def repository(artifact_uri: str, tracking_uri: str | None = None, registry_uri: str | None = None) -> Any:
    """The `mlflow.artifact_repository` entry point."""
    if artifact_uri.startswith(VECTOR_URI):
        return VectorRepository(artifact_uri, tracking_uri, registry_uri)
    runs = Path(_location(tracking_uri or mlflow.get_tracking_uri())).resolve() / "artifacts"
    folder = (runs / artifact_uri.removeprefix(RUNS_URI)).resolve()
    if not artifact_uri.startswith(RUNS_URI) or not folder.is_relative_to(runs):
        raise MlflowException(f"{artifact_uri} is not inside the registry.")
    return LocalArtifactRepository(folder.as_uri())


class VectorRepository(ArtifactRepository):  # type: ignore[misc]
    """A vector as the artifacts of an MLflow model. It is read-only, and built when it is downloaded."""

    def __init__(self, artifact_uri: str, tracking_uri: str | None, registry_uri: str | None) -> None:
        super().__init__(artifact_uri, tracking_uri, registry_uri)
        self.vector = artifact_uri.removeprefix(VECTOR_URI).strip("/")

    def download_artifacts(self, artifact_path: str, dst_path: str | None = None) -> str:
        target = Path(dst_path or mkdtemp())
        if artifact_path.partition("/")[0] in ("", "model"):
            found = self._model()
            found.save(target / "model")
            write_description(target, found.task)
        else:
            spec = None
            with suppress(RegistryError):  # A server that shows the model's page may not reach its store.
                spec = self._model().task
            write_description(target, spec)
        return str(target / artifact_path) if artifact_path else str(target)

    def _model(self) -> Resolved:
        backend = backend_of(_location(self.registry_uri or mlflow.get_registry_uri()))
        planner = backend.planner()
        if not (found := [version for version in planner.index.versions if version.vector == self.vector]):
            raise MlflowException(f"{backend.location} has no vector {self.vector}.")
        return backend.resolved(planner.plan_of(found[0]))

    def list_artifacts(self, path: str | None = None) -> list[Any]:
        return [] if path else [FileInfo("MLmodel", False, None)]

    def _download_file(self, remote_file_path: str, local_path: str) -> None:
        with TemporaryDirectory() as folder:
            shutil.copyfile(self.download_artifacts(remote_file_path, folder), local_path)

    def log_artifact(self, local_file: str, artifact_path: str | None = None) -> None:
        raise MlflowException("A vector cannot be changed. Add a new one with `tvec add`.")

    log_artifacts = log_artifact


def _location(uri: str) -> str:
    return str(Path(unquote(uri.removeprefix("sqlite:///"))).parent) if uri.startswith("sqlite:///") else uri
