"""Runs in a registry's MLflow."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

from registry.catalog.folder import FolderCatalog
from registry.catalog.server import RUNS_URI, MlflowCatalog


class Tracker:
    """Logs runs, their numbers and their files.

    A run is found by its `record` tag, so logging it twice logs it once.
    """

    def __init__(self, catalog: MlflowCatalog) -> None:
        self.catalog, self.client = catalog, catalog.client

    def run(self, experiment: str, record: str, name: str, tags: Mapping[str, str], started: int | None = None) -> Any:
        """The run with this record, which is created if there is none."""
        with self.catalog.explained():
            experiment_id = self._experiment(experiment)
            found = self.client.search_runs([experiment_id], f"tags.record = '{record}'", max_results=1)
            return (
                found[0] if found else self.client.create_run(experiment_id, started, {**tags, "record": record}, name)
            )

    def log(self, run: Any, parameters: Mapping[str, object], metrics: Mapping[str, float]) -> None:
        """Log the parameters and metrics that the run does not have yet."""
        from mlflow.entities import Metric, Param

        now = int(time.time() * 1000)
        with self.catalog.explained():
            self.client.log_batch(
                run.info.run_id,
                [Metric(name, value, now, 0) for name, value in metrics.items() if run.data.metrics.get(name) != value],
                [Param(name, str(value)[:6000]) for name, value in parameters.items() if name not in run.data.params],
            )

    def log_losses(self, run_id: str, losses: Sequence[float], when: int, start: int | None = None) -> None:
        """Log the loss curve from step `start`, by default from where it ends in MLflow."""
        from mlflow.entities import Metric

        with self.catalog.explained():
            if start is None:
                start = max((point.step for point in self.client.get_metric_history(run_id, "loss")), default=0)
            self.client.log_batch(run_id, [Metric("loss", x, when, n) for n, x in enumerate(losses[start:], start + 1)])

    def end(self, run_id: str, status: str = "FINISHED", when: int | None = None) -> None:
        """Mark a run as over."""
        with self.catalog.explained():
            self.client.set_terminated(run_id, status, when)

    def log_result(
        self, experiment: str, record: str, name: str, files: Mapping[str, bytes], metrics: Mapping[str, float],
        tags: Mapping[str, str],
    ) -> None:  # fmt: skip
        """Log a finished measurement or report as a run of its own."""
        run = self.run(experiment, record, name, tags)
        if run.info.status != "FINISHED":
            self.log(run, {}, metrics)
            with self.catalog.explained():
                for file, data in files.items():
                    self.client.log_text(run.info.run_id, data.decode(), file)
            self.end(run.info.run_id)

    def _experiment(self, name: str) -> str:
        if (found := self.client.get_experiment_by_name(name)) is None:
            # MLflow would record an absolute path, which a moved project loses.
            artifacts = RUNS_URI + name if isinstance(self.catalog, FolderCatalog) else None
            return str(self.client.create_experiment(name, artifacts))
        if found.lifecycle_stage != "active":
            self.client.restore_experiment(found.experiment_id)
        return str(found.experiment_id)
