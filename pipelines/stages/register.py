"""The last stage: put the project's runs, vectors and evidence in the registry. Repeating it changes nothing."""

from pathlib import Path

from pipelines.evidence.results import BacktestOutput
from pipelines.project.layout import Project
from pipelines.publishing import register as register_version
from pipelines.publishing import scores_in
from pipelines.scoring.matrix import Matrix
from pipelines.stages.train import syncing, train_all
from pipelines.tracking import record_evidence, replay
from pipelines.upkeep.series import Upkeep
from pipelines.upkeep.trying import try_sums
from registry.api import backend_of
from registry.backend import Backend
from registry.errors import say
from registry.files import write_json
from registry.values.lineage import Lineage
from registry.values.version import Version, Versions, now
from registry.weights.ingest.draft import Drafts


def register(project: Project) -> None:
    """Put each task's vectors to the gate, and record their scores, the evidence and the report."""
    backend = backend_of(project.registry)
    drafts = Drafts()
    registered = Versions()
    for entry, task in project.params.tasks.items():
        with syncing(project, entry, registers=True, drafts=drafts) as sync:
            train_all(sync, sync.upkeep.trainer.finish)
            registered += _with_scores(sync.upkeep, Matrix.of_project(project, entry))
            registered += [version for name in task.variants for version in _variant(sync.upkeep, name)]
            try_sums(sync.upkeep)
            _name_unlisted(project, sync.upkeep)
        if evidence := BacktestOutput.of_project(project, entry):
            record_evidence(backend, evidence)
    log_report(backend, project, project.report)
    write_json(project.receipt, {"format": 1, "vectors": {f"{v.name}@{v.period}": v.vector for v in registered}})
    print(registered)


def _name_unlisted(project: Project, upkeep: Upkeep) -> None:
    """An older commit lists fewer periods than the registry serves. Only a person retires one."""
    own = upkeep.task
    tasks = [task for task in project.params.tasks.values() if (task.domain, task.name) == (own.domain, own.name)]
    for version in upkeep.current:
        if not any(version.period in task.periods for task in tasks):
            say(
                f"{own.name} {version.period} is not in params.yaml, and is still served. To stop that, run "
                f'`tvec retire "{own.name}, {version.period}"`.'
            )


def _with_scores(upkeep: Upkeep, matrix: Matrix) -> list[Version]:
    """Give the versions among a task's outputs, and their runs, their scores on every period."""
    trainer = upkeep.trainer
    tracker = upkeep.backend.tracker()
    finetunes = [trainer.read(trainer.outputs[0] / period) for period in trainer.task.periods]
    with upkeep.backend.location.editing() as (index, commit):
        versions = []
        for run, (output,) in finetunes:
            if known := index.find(output):
                logged = replay(tracker, trainer.task, run)
                version = known.noting(scores_in(matrix, known)).but(run=logged.info.run_id)
                versions.append(version)
                tracker.log(logged, {}, {f"{matrix.metric}/{p}": score for p, score in version.origin.scores.items()})
        commit(index.with_versions(versions))
    return sorted(versions, key=lambda version: version.span)


def _variant(upkeep: Upkeep, name: str) -> list[Version]:
    """A variant is served only to those who ask for it, so it needs no gate. Only a new vector is promoted."""
    trainer = upkeep.trainer
    index = upkeep.backend.index()
    registered = []
    for run, version in ((run, version) for run, versions in trainer.made(name) for version in versions):
        last = max(index.slots.get(version.slot, ()), key=lambda other: other.origin.registered or "", default=None)
        if not last or last.vector != version.vector or last.origin.staged != upkeep.stage_reason:
            news = version.noting(Lineage(registered=now(), staged=upkeep.stage_reason))
            last = register_version(upkeep.backend, trainer, news, run, None)
        registered.append(last)
    return registered


def log_report(backend: Backend, project: Project, path: Path) -> None:
    """Put a report in MLflow, and link the project's models to it."""
    tasks = {(task.domain, task.name) for task in project.params.tasks.values()}
    models = {version.name for version in backend.index().versions if (version.domain, version.task) in tasks}
    backend.tracker().log_report(project.params.domain, path.read_bytes(), models)
