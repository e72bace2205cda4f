"""MLflow's `tvec://` artifacts, found relative to the registry so that it can be moved.

`tvec://runs/...` is a folder registry's run artifacts. `tvec://vectors/<id>` is a vector as an MLflow model.
"""

import json
import platform
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any
from urllib.parse import unquote

import mlflow
from mlflow.entities import FileInfo
from mlflow.exceptions import MlflowException
from mlflow.store.artifact.artifact_repo import ArtifactRepository
from mlflow.store.artifact.local_artifact_repo import LocalArtifactRepository

from registry.api import Registry, backend_of
from registry.catalog.mlflow_tags import RUNS_URI, VECTOR_URI
from registry.files import read_json
from registry.tasks.model import TaskModel
from registry.values.manifest import TaskSpec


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
        write_mlmodel(target, __name__)
        if artifact_path != "MLmodel":
            registry = Registry(_location(self.registry_uri or mlflow.get_registry_uri()))
            found = next((v for v in registry.history() if v.vector == self.vector), None)
            if found is None:
                raise MlflowException(f"{registry} has no vector {self.vector}.")
            registry.build(backend_of(registry).planner().plan_of(found)).save(target / "model")
        return str(target / artifact_path) if artifact_path else str(target)

    def list_artifacts(self, path: str | None = None) -> list[Any]:
        return [] if path else [FileInfo("MLmodel", False, None)]

    def _download_file(self, remote_file_path: str, local_path: str) -> None:
        with TemporaryDirectory() as folder:
            shutil.copyfile(self.download_artifacts(remote_file_path, folder), local_path)

    def log_artifact(self, local_file: str, artifact_path: str | None = None) -> None:
        raise MlflowException("A vector cannot be changed. Add a new one with `tvec add`.")

    log_artifacts = log_artifact


def write_mlmodel(folder: Path, loader: str) -> None:
    """Write the file that tells MLflow which module loads a model."""
    flavor = {"loader_module": loader, "data": "model", "python_version": platform.python_version()}
    settings = {"config": {"device": None, "dtype": None}}  # MLflow passes on only the keys that are declared.
    (folder / "MLmodel").write_text(json.dumps({"flavors": {"python_function": flavor | settings}}, indent=2))


class _PyFunc:
    def __init__(self, folder: Path, device: str | None = None, dtype: str | None = None) -> None:
        from registry.tasks.loading import load_model, load_tokenizer
        from registry.weights.device import device_named

        spec = TaskSpec(**read_json(folder / "task.json")) if (folder / "task.json").is_file() else None
        self.parts = load_model(folder, dtype=dtype or "auto").to(device_named(device)), load_tokenizer(folder), spec

    def predict(self, model_input: Any, params: Any = None) -> list[Any]:
        """Takes texts, or a table with the column `text` or with one column."""
        return TaskModel.of(*self.parts).predict(model_input)


def _load_pyfunc(path: str, model_config: dict[str, str] | None = None) -> _PyFunc:
    return _PyFunc(Path(path), **(model_config or {}))


def _location(uri: str) -> str:
    return str(Path(unquote(uri.removeprefix("sqlite:///"))).parent) if uri.startswith("sqlite:///") else uri
