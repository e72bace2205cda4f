"""Runs in MLflow: logged while they train, or replayed from their records."""

import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from pipelines.project import Project
from pipelines.training.jobs import Run
from registry.catalog.folder import FolderCatalog
from registry.catalog.location import Location
from registry.catalog.server import RUNS_URI, MlflowCatalog
from registry.errors import RegistryError, warn

_LOG_SECONDS = 5


def location_of(project: Project) -> Location:
    """A project never writes to the registry of a folder above it."""
    return Location(os.environ.get("TVEC_REGISTRY") or project.receipt.parent)


class Tracker:
    """A run is found by its `record` tag, so logging it twice logs it once."""

    def __init__(self, location: Location) -> None:
        location.check_writable()
        assert isinstance(location.catalog, MlflowCatalog)
        self.catalog = location.catalog
        if isinstance(self.catalog, FolderCatalog) and not self.catalog.exists():
            with location.store.lock():
                self.catalog.create()
        self.client = self.catalog.client

    def run(self, experiment: str, record: str, name: str, tags: Mapping[str, str], started: int | None = None) -> Any:
        with self.catalog.explained():
            experiment_id = self._experiment(experiment)
            found = self.client.search_runs([experiment_id], f"tags.record = '{record}'", max_results=1)
            return (
                found[0] if found else self.client.create_run(experiment_id, started, {**tags, "record": record}, name)
            )

    def log(self, run: Any, parameters: Mapping[str, object], metrics: Mapping[str, float]) -> None:
        """What the run does not have yet."""
        from mlflow.entities import Metric, Param

        now = int(time.time() * 1000)
        with self.catalog.explained():
            self.client.log_batch(
                run.info.run_id,
                [Metric(name, value, now, 0) for name, value in metrics.items() if run.data.metrics.get(name) != value],
                [Param(name, str(value)[:6000]) for name, value in parameters.items() if name not in run.data.params],
            )

    def finetune(self, experiment: str, record: Run) -> Any:
        commit = {"mlflow.source.git.commit": record.git_commit} if record.git_commit else {}
        tags = {
            "period": record.parameters["period"],
            "data_hash": record.data_hash,
            "device": record.device,
            **commit,
        }
        run = self.run(experiment, record.id, record.name, tags, record.started)
        self.log(run, record.parameters | {"data_hash": record.data_hash, "git_commit": record.git_commit}, {})
        return run

    def log_losses(self, run_id: str, record: Run, start: int | None = None) -> None:
        from mlflow.entities import Metric

        with self.catalog.explained():
            if start is None:
                start = max((point.step for point in self.client.get_metric_history(run_id, "loss")), default=0)
            when = record.started + int(record.seconds * 1000)
            self.client.log_batch(
                run_id, [Metric("loss", x, when, n) for n, x in enumerate(record.losses[start:], start + 1)]
            )

    def end(self, run_id: str, status: str = "FINISHED", when: int | None = None) -> None:
        with self.catalog.explained():
            self.client.set_terminated(run_id, status, when)

    def log_file(self, experiment: str, record: str, name: str, path: Path, metrics: Mapping[str, float]) -> None:
        run = self.run(experiment, record, name, {})
        if run.info.status != "FINISHED":
            self.log(run, {}, metrics)
            with self.catalog.explained():
                self.client.log_artifact(run.info.run_id, str(path))
            self.end(run.info.run_id)

    def _experiment(self, name: str) -> str:
        if (found := self.client.get_experiment_by_name(name)) is None:
            # MLflow would record an absolute path, which a moved project loses.
            artifacts = RUNS_URI + name if isinstance(self.catalog, FolderCatalog) else None
            return str(self.client.create_experiment(name, artifacts))
        if found.lifecycle_stage != "active":
            self.client.restore_experiment(found.experiment_id)
        return str(found.experiment_id)


def experiment_of(project: Project, entry: str) -> str:
    task = project.task(entry)
    return f"{task.domain}.{task.name}"


@contextmanager
def live(project: Project, entry: str) -> Iterator[Callable[[Run], None]]:
    """Log a finetune as it goes. Training does not depend on it, since the last stage replays what is missing."""
    logger = _Live(project, entry)
    try:
        yield logger.watch
    except BaseException:
        logger.send("FAILED")
        raise
    logger.send("FINISHED")


class _Live:
    def __init__(self, project: Project, entry: str) -> None:
        self.project, self.entry, self.enabled = project, entry, find_spec("mlflow") is not None
        self.record: Run | None = None
        self.open: tuple[Tracker, str] | None = None
        self.sent: int | None = None
        self.due = 0.0

    def watch(self, record: Run) -> None:
        self.record = record
        if time.monotonic() >= self.due:
            self.send()
            self.due = time.monotonic() + _LOG_SECONDS

    def send(self, status: str | None = None) -> None:
        if not (self.enabled and self.record):
            return
        try:
            if not self.open:
                tracker = Tracker(location_of(self.project))
                self.open = (
                    tracker,
                    tracker.finetune(experiment_of(self.project, self.entry), self.record).info.run_id,
                )
            tracker, run_id = self.open
            tracker.log_losses(run_id, self.record, self.sent)
            self.sent = len(self.record.losses)
            if status:
                tracker.end(run_id, status)
        except RegistryError as error:
            self.enabled = False
            warn(f"Training goes on without live logging. {error}")
