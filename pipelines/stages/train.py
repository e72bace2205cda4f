"""The training stage."""

import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

from pipelines.project.layout import Project
from pipelines.tracking import live
from pipelines.training.jobs import RECORD, Job, read_run
from pipelines.training.trainer import Finetune, Trainer, say_why
from registry.errors import InputError
from registry.interface import backend_of


def train(project: Project, entry: str, name: str = "") -> None:
    """Train one period or variant. For a chain, or without a name, train all of the task's that are out of date."""
    trainer = Trainer.of(project, entry)
    task, folder = trainer.task, project.vectors(entry)
    if name and name not in (*task.periods, *task.variants):
        raise InputError(f"params.yaml has no period or variant {name!r} in tasks.{entry}.")
    trainer = replace(trainer, watcher=partial(live, backend_of(project.registry), task))

    def finish(job: Job) -> Finetune:
        if not is_done(project, entry, job):
            if (folder / job.name / RECORD).exists():
                old = read_run(folder / job.name)
                say_why(job, old.data_hash, old.parent)
            _deliver(trainer, job, folder)
        return trainer.read(folder / job.name)

    if name and not task.chained:
        _deliver(trainer, trainer.job(name), folder)
    else:
        trainer.all(finish)


def is_done(project: Project, entry: str, job: Job) -> bool:
    """Whether the project's outputs hold this very job's result."""
    folder = project.vectors(entry) / job.name
    return (folder / RECORD).exists() and read_run(folder).key == job.key


def _deliver(trainer: Trainer, job: Job, folder: Path) -> None:
    result = trainer.train(job)
    folder.mkdir(parents=True, exist_ok=True)
    shutil.rmtree(folder / job.name, ignore_errors=True)
    shutil.move(result, folder / job.name)
    trainer.discard(job)
