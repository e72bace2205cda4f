"""Runs in a registry's MLflow."""

import re
import textwrap
import time
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from hashlib import sha256
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from registry.catalog.mlflow_catalog import MlflowCatalog
from registry.catalog.mlflow_tags import RUNS_URI
from registry.values.documents import canonical, digest
from registry.values.lineage import loss_at
from registry.values.plan import Plan
from registry.values.version import Version, now

if TYPE_CHECKING:
    from registry.tasks.score import Score

NOTE = "mlflow.note.content"
_REPORT_LINK = re.compile(r"\[The report\]\(#/experiments/[^)\s]*\)")
_STATUS = re.compile(r"~~~status\n.*?\n~~~", re.DOTALL)
_REPORT_PAGE = "report.html"


class Tracker:
    """Logs runs, their numbers and their files.

    A run is found by its `record` tag, so logging it twice logs it once.
    """

    def __init__(self, catalog: MlflowCatalog) -> None:
        self.catalog = catalog
        self.client = catalog.client

    def run(self, experiment: str, record: str, name: str, tags: Mapping[str, str], started: int | None = None) -> Any:
        """The run with this record. It is created if there is none, and restored if it was deleted."""
        from mlflow.entities import ViewType

        with self.catalog.explained():
            experiment_id = self._experiment(experiment)
            found = self.client.search_runs([experiment_id], f"tags.record = '{record}'", ViewType.ALL, max_results=1)
            if not found:
                return self.client.create_run(
                    experiment_id, started, {n: text[:5000] for n, text in tags.items()} | {"record": record}, name
                )
            if found[0].info.lifecycle_stage != "active":
                self.client.restore_run(found[0].info.run_id)
            return found[0]

    def take_over(self, run: Any, owner: str) -> None:
        """Mark a run as its owner's only one. Any other that is still running belongs to a process that was killed."""
        with self.catalog.explained():
            running = f"tags.owner = '{owner}' and attributes.status = 'RUNNING'"
            for other in self.client.search_runs([run.info.experiment_id], running):
                if other.info.run_id != run.info.run_id:
                    self.client.set_terminated(other.info.run_id, "KILLED")
            self.client.set_tag(run.info.run_id, "owner", owner)

    def link(self, version: Version) -> None:
        """Describe a version's run, with a link to the version, unless it has a description."""
        page = f"#/models/{quote(version.name)}/versions/{version.number}"
        text = f"The finetune for {version.period}. It gave [version {version.number} of {version.name}]({page})."
        with self.catalog.explained():
            if NOTE not in self.client.get_run(version.run).data.tags:
                self.client.set_tag(version.run, NOTE, text)

    def run_of_pulled(self, version: Version) -> str:
        """The id of a run that shows how a version was trained in another registry."""
        from mlflow.entities import Metric

        origin = version.origin
        ended = int(datetime.fromisoformat(version.created).timestamp() * 1000)
        tags = version.model_dump(include={"domain", "task", "period"}) | {"data_hash": origin.data_hash or ""}
        record = digest([version.name, version.period, version.vector])
        started = ended - int(1000 * (origin.seconds or 0))
        run = self.run(f"{version.domain}.{version.task}", record, version.period, tags, started)
        if run.info.status != "FINISHED":
            parameters = origin.parameters | {"data_hash": origin.data_hash, "git_commit": origin.git_commit}
            self.log(run, parameters, origin.metrics)
            with self.catalog.explained():
                self.client.log_batch(run.info.run_id, [Metric("loss", y, ended, step) for step, y in origin.losses])
            self.end(run.info.run_id, when=ended)
        return str(run.info.run_id)

    def attach(self, run_id: str, name: str, data: bytes) -> None:
        """Log a file as a run's artifact. MLflow's client would write a copied registry's into the original."""
        from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

        with self.catalog.explained(), TemporaryDirectory() as folder:
            Path(folder, name).write_bytes(data)
            place = self.client.get_run(run_id).info.artifact_uri
            get_artifact_repository(place, self.client.tracking_uri).log_artifact(str(Path(folder, name)))

    def log(self, run: Any, parameters: Mapping[str, object], metrics: Mapping[str, float]) -> None:
        """Log the parameters and metrics that the run does not have yet."""
        from mlflow.entities import Metric, Param

        when = int(time.time() * 1000)
        with self.catalog.explained():
            self.client.log_batch(
                run.info.run_id,
                [
                    Metric(name, value, when, 0)
                    for name, value in metrics.items()
                    if run.data.metrics.get(name) != value
                ],
                [Param(name, str(value)[:6000]) for name, value in parameters.items() if name not in run.data.params],
            )

    def log_losses(self, run_id: str, losses: Sequence[float], when: int, start: int | None = None) -> None:
        """Log the loss curve from step `start`, by default from where it ends in MLflow.

        MLflow compares runs by their last point, so each point is the mean of the ten steps up to it.
        """
        from mlflow.entities import Metric

        with self.catalog.explained():
            if start is None:
                start = max((point.step for point in self.client.get_metric_history(run_id, "loss")), default=0)
            steps = range(start + 1, len(losses) + 1)
            self.client.log_batch(run_id, [Metric("loss", loss_at(n, losses), when, n) for n in steps])

    def end(self, run_id: str, status: str = "FINISHED", when: int | None = None) -> None:
        """Mark a run as over."""
        with self.catalog.explained():
            self.client.set_terminated(run_id, status, when)

    def log_result(
        self,
        experiment: str,
        record: str,
        name: str,
        files: Mapping[str, bytes],
        metrics: Mapping[str, float],
        tags: Mapping[str, str],
    ) -> Any:
        """Log a finished measurement or report as a run of its own."""
        run = self.run(experiment, record, name, tags)
        if run.info.status != "FINISHED":
            self.log(run, {}, metrics)
            for file, data in files.items():
                self.attach(run.info.run_id, file, data)
            self.end(run.info.run_id)
        return run

    def log_report(self, domain: str, page: bytes, models: Iterable[str]) -> None:
        """Log a report as its domain's latest, and point these models' descriptions at it. Their other text stays."""
        name = f"report {now()[:19].replace('T', ' ')}"
        tags = {"domain": domain, NOTE: "The report is this run's artifact."}
        run = self.log_result(f"{domain}.reports", sha256(page).hexdigest(), name, {_REPORT_PAGE: page}, {}, tags)
        link = f"[The report]({_page_of(run)})"
        with self.catalog.explained():
            self.end(run.info.run_id)  # A page that was logged before is the latest again.
            for model in models:
                self._describe(model, {_REPORT_LINK: link})

    def log_status(
        self, version: Version, lines: Sequence[str], page: bytes, metrics: Mapping[str, float], step: int
    ) -> None:
        """Say on the page of a version's model how its series is. One run has the report, and the scores over time."""
        from mlflow.entities import Metric

        tags = {"domain": version.domain, "task": version.task, NOTE: "The score on arrival after each batch."}
        run = self.run(f"{version.domain}.{version.task}", digest(["status", version.name]), "on arrival", tags)
        self.attach(run.info.run_id, _REPORT_PAGE, page)
        # A line may quote labels, which are not to be read as Markdown.
        block = "\n".join(textwrap.fill(line, 110).replace("~~~", "~ ~ ~") for line in lines)[:2500]
        with self.catalog.explained():
            when = int(time.time() * 1000)
            self.client.log_batch(run.info.run_id, [Metric(name, value, when, step) for name, value in metrics.items()])
            self.end(run.info.run_id)
            link = f"[The report]({_page_of(run)})"
            self._describe(version.name, {_STATUS: f"~~~status\n{block}\n~~~", _REPORT_LINK: link})

    def _describe(self, model: str, parts: Mapping[re.Pattern[str], str]) -> None:
        """Put some parts in a model's description, each in the place of what its pattern finds, or else at the end."""
        text = before = self.client.get_registered_model(model).description or ""
        for pattern, part in parts.items():
            found = pattern.search(text)
            text = f"{text[: found.start()]}{part}{text[found.end() :]}" if found else f"{text}\n\n{part}"
        if text != before:
            self.client.update_registered_model(model, text)

    def report_pages(self) -> dict[str, str]:
        """The page of each domain's latest report."""
        pages: dict[str, str] = {}
        with self.catalog.explained():
            for experiment in self.client.search_experiments(filter_string="name LIKE '%.reports'"):
                latest = self.client.search_runs([experiment.experiment_id], max_results=1, order_by=["end_time DESC"])
                pages |= {experiment.name.removesuffix(".reports"): _page_of(run) for run in latest}
        return pages

    def log_gate(self, candidate: Version, current: Plan | None, found: "Score") -> None:
        """Log the comparison of a version with the model that it would replace."""
        fields = found.to_dict() | {"candidate": candidate.vector, "current": current and current.to_dict()}
        metrics = {found.metric: found.score, "baseline": found.baseline, "rows": found.rows}
        if found.gain and found.gain.interval:
            metrics |= dict(zip(("gain", "gain_low", "gain_high"), found.gain, strict=True))
        tags = candidate.model_dump(include={"domain", "task", "period"})
        tags |= {"wins": str(found.wins).lower(), "vector_id": candidate.vector, NOTE: " ".join(found.notes())}
        name = f"gate {candidate.period}: {'passed' if found.wins else 'failed'}"
        files = {"comparison.json": canonical(fields)}
        self.log_result(f"{candidate.domain}.{candidate.task}", digest(fields), name, files, metrics, tags)

    def _experiment(self, name: str) -> str:
        if (found := self.client.get_experiment_by_name(name)) is None:
            # MLflow would record an absolute path, which a moved project loses.
            found = self.client.get_experiment(
                self.client.create_experiment(name, None if self.catalog.server else RUNS_URI + name)
            )
        if found.lifecycle_stage != "active":
            self.client.restore_experiment(found.experiment_id)
        if NOTE not in found.tags:  # MLflow opens an experiment on its pages for tracing, which lead to neither.
            runs = f"#/experiments/{found.experiment_id}/runs"
            text = (
                f"Time vectors: see this experiment's [runs]({runs}), and the [models](#/models) with their versions."
            )
            self.client.set_experiment_tag(found.experiment_id, NOTE, text)
        return str(found.experiment_id)


def _page_of(run: Any) -> str:
    return f"#/experiments/{run.info.experiment_id}/runs/{run.info.run_id}/artifacts/{_REPORT_PAGE}"
