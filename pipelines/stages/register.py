"""The last stage: put the project's runs, vectors and evidence in the registry. Repeating it changes nothing."""

import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from pipelines.evidence.results import BacktestOutput
from pipelines.project.layout import Project
from pipelines.scoring.matrix import Matrix
from pipelines.scoring.scorer import Scorer
from pipelines.series.commands.offering import offer_outputs
from pipelines.series.gate.candidate import scores_in
from pipelines.series.opened import OpenSeries
from pipelines.series.opening import turn_at
from pipelines.series.running import register as register_version
from pipelines.stages.report import write_report
from pipelines.stages.train import train_all
from pipelines.training.tracking import record_evidence, replay
from pipelines.training.trainer import Finetune, Trainer
from registry.api import backend_of
from registry.backend import Backend
from registry.errors import say
from registry.store.files import read_json, write_json
from registry.values.lineage import Lineage
from registry.values.version import Series, Version, Versions, now
from registry.weights.ingest.draft import Drafts

_EXPERIMENT = "It is the result of `dvc exp run`."


def register(project: Project) -> None:
    """Put each task's vectors to the gate, and record their scores, the evidence and the report."""
    backend = backend_of(project.registry)
    is_experiment = bool(os.environ.get("DVC_EXP_BASELINE_REV"))
    before = read_json(project.receipt).get("vectors", {}) if project.receipt.is_file() else {}
    drafts = Drafts()
    registered = Versions()
    for entry, task in project.params.tasks.items():
        trainer = Trainer.of(project, entry, drafts)
        outputs = train_all(trainer, trainer.finish)
        finetunes = [finetune for _, finetune in outputs]
        variants = [finetune for name in task.variants for finetune in trainer.made(name)]
        with turn_at(backend, task.name) as folder:
            key = Series(domain=task.domain, task=task.name, base=trainer.base.manifest.id)
            series = OpenSeries(backend, key, folder, not is_experiment, drafts)
            series.scorer = Scorer(drafts, project.scores)
            if is_experiment:
                _without_gate(series, trainer, finetunes, _EXPERIMENT, before)
            else:
                offer_outputs(series, trainer, outputs)
                _name_unlisted(project, series)
            registered += _with_scores(backend, trainer, finetunes, Matrix.of_project(project, entry))
            objection = "The task's `promote` is `never`." if task.promote == "never" else None
            registered += _without_gate(series, trainer, variants, _EXPERIMENT if is_experiment else objection, before)
        if evidence := BacktestOutput.of_project(project, entry):
            record_evidence(backend, evidence)
    # DVC has removed the page, unless a `report` stage has just written it, taking every output to go live.
    if not (project.report.exists() and (is_experiment or all(version.current for version in registered))):
        write_report(project, project.report, backend)
    log_report(backend, project, project.report)
    if is_experiment:
        # DVC records this stage's inputs once it has run. With one of them changed, an experiment that is applied
        # runs the stage again, and its vectors then meet the gate.
        write_json(project.settings("all"), read_json(project.settings("all")) | {"experiment": True})
    vectors = before if is_experiment else {_name(version): version.vector for version in registered}
    write_json(project.receipt, {"format": 1, "vectors": vectors})
    print(registered)


def _name_unlisted(project: Project, series: OpenSeries) -> None:
    """An older commit lists fewer periods than the registry serves. Only a person retires one."""
    own = series.key
    tasks = [task for task in project.params.tasks.values() if (task.domain, task.name) == (own.domain, own.task)]
    for version in series.current:
        if not any(version.period in task.periods for task in tasks):
            say(
                f"{own.task} {version.period} is not in params.yaml, and is still served. To stop that, run "
                f'`tvec retire "{own.task}, {version.period}"`.'
            )


def _with_scores(backend: Backend, trainer: Trainer, finetunes: Sequence[Finetune], matrix: Matrix) -> list[Version]:
    """Give the versions among a task's outputs, and their runs, their scores on every period."""
    tracker = backend.tracker()
    with backend.location.editing() as (index, commit):
        versions = []
        for run, (output,) in finetunes:
            if known := index.find(output):
                logged = replay(tracker, trainer.task, run)
                versions.append(known.noting(scores_in(matrix, known)).but(run=logged.info.run_id))
                tracker.log(logged, {}, versions[-1].origin.metrics)
        commit(index.with_versions(versions))
    return versions


def _without_gate(
    series: OpenSeries, trainer: Trainer, finetunes: Sequence[Finetune], objection: str | None, before: dict[str, str]
) -> list[Version]:
    """Register a variant, which is served only to those who ask for it, or an experiment, which is only staged.

    Only a vector that is new since the last run is promoted, so manual promotions and rollbacks are kept.
    """
    registered = []
    for run, version in ((run, version) for run, versions in finetunes for version in versions):
        known = series.backend.index().find(version)
        is_news = known and (known.origin.staged or before.get(_name(known), known.vector) != known.vector)
        if not known or (is_news and not objection):
            version = version.noting(Lineage(registered=now(), staged=objection))
            known = register_version(series, trainer, version, run, partial(series.backend.change, lambda index: index))
        registered.append(known)
    return registered


def _name(version: Version) -> str:
    return f"{version.name}@{version.period}"


def log_report(backend: Backend, project: Project, path: Path) -> None:
    """Put a report in MLflow, and link the project's models to it."""
    tasks = {(task.domain, task.name) for task in project.params.tasks.values()}
    models = {version.name for version in backend.index().versions if (version.domain, version.task) in tasks}
    backend.tracker().log_report(project.params.domain, path.read_bytes(), models)
