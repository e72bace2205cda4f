"""The training stage."""

import os
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

from pipelines.project.layout import Project
from pipelines.tracking import live
from pipelines.training.jobs import RECORD, Job, Run, read_run
from pipelines.training.trainer import Finetune, Trainer, say_why
from registry.errors import InputError, RegistryError
from registry.interface import backend_of

_QUICK_SECONDS = 15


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
        waiting = (trainer.result(job := trainer.job(name)) / RECORD).exists()
        _deliver(trainer, job, folder)
        if not waiting and name in task.periods and os.environ.get("DVC_STAGE"):
            _train_ahead(project, entry, trainer, read_run(folder / name))
    else:
        trainer.all(finish)


def is_done(project: Project, entry: str, job: Job) -> bool:
    """Whether the project's outputs hold this very job's result."""
    folder = project.vectors(entry) / job.name
    return (folder / RECORD).exists() and read_run(folder).key == job.key


def _train_ahead(project: Project, entry: str, trainer: Trainer, last: Run) -> None:
    """While a finetune takes less than loading the libraries, do those of the next stages too, for them to find."""
    for period in trainer.task.periods[trainer.task.periods.index(last.name) + 1 :]:
        if last.seconds > _QUICK_SECONDS:
            return
        if not is_done(project, entry, job := trainer.job(period)):
            try:
                last = read_run(trainer.train(job))
            except RegistryError:
                return  # Its own stage will say what is wrong.


def _deliver(trainer: Trainer, job: Job, folder: Path) -> None:
    result = trainer.train(job)
    folder.mkdir(parents=True, exist_ok=True)
    shutil.rmtree(folder / job.name, ignore_errors=True)
    shutil.move(result, folder / job.name)
    trainer.discard(job)
