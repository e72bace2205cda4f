"""The last stage: put the project's runs, vectors and evidence in the registry. Repeating it changes nothing."""

import json
import os
from pathlib import Path

from pipelines.evidence.results import BacktestOutput
from pipelines.gate import Gate
from pipelines.project.layout import Project
from pipelines.publishing import Publisher
from pipelines.scoring.matrix import Matrix
from pipelines.scoring.scorer import Scorer
from pipelines.tracking import record_evidence
from pipelines.training.trainer import Trainer
from registry.api import backend_of
from registry.backend import Backend
from registry.files import file_digest, read_json, write_file
from registry.values.period import Period
from registry.values.version import Version, Versions, now
from registry.weights.ingest.draft import Drafts


def register(project: Project) -> None:
    """The receipt records what the pipeline last registered, so that it can tell news from a choice made by hand."""
    backend, drafts, registered = backend_of(project.registry), Drafts(), Versions()
    last = read_json(project.receipt).get("vectors", {}) if project.receipt.exists() else {}
    hold = "It is the result of `dvc exp run`." if os.environ.get("DVC_EXP_BASELINE_REV") else None
    for entry, task in project.params.tasks.items():
        trainer = Trainer.of(project, entry, drafts)
        names = (*sorted(task.periods, key=Period.parse), *task.variants)
        gate = Gate(backend, task.promote, insists=task.promote == "always", hold=hold, before=backend.index())
        matrix, scorer = Matrix.of_project(project, entry), Scorer(drafts, project.scores)
        publisher = Publisher(backend, trainer, gate, scorer, matrix)
        finetunes = [trainer.read(project.vectors(entry) / name) for name in names]
        versions = publisher.publish(finetunes, lambda version: last.get(_slot(version)))
        registered += versions
        if not hold:
            last.update({_slot(version): version.vector for version in versions})
        if evidence := BacktestOutput.of_project(project, entry):
            record_evidence(backend, evidence)
    log_report(backend, project, project.report)
    write_file(project.receipt, json.dumps({"format": 1, "vectors": last}, indent=2, sort_keys=True).encode())
    print(registered)


def log_report(backend: Backend, project: Project, path: Path) -> None:
    """Put a report in MLflow, as a run named after the time."""
    domain, name = project.params.domain, f"report {now()[:19].replace('T', ' ')}"
    tags = {"domain": domain, "mlflow.note.content": "The report is this run's artifact."}
    tracker, own = backend.tracker(), {(task.domain, task.name) for task in project.params.tasks.values()}
    run = tracker.log_result(f"{domain}.reports", file_digest(path), name, {path.name: path.read_bytes()}, {}, tags)
    tracker.link_report(
        run, {version.name for version in backend.index().versions if (version.domain, version.task) in own}
    )


def _slot(version: Version) -> str:
    return f"{version.name}@{version.period}"
