"""The training stage."""

import os
from functools import partial

from pipelines.project.layout import Project
from pipelines.tracking import live
from pipelines.training.jobs import Run, read_run
from pipelines.training.trainer import Trainer
from registry.api import backend_of
from registry.errors import InputError, RegistryError

_QUICK_SECONDS = 15


def train(project: Project, entry: str, name: str = "") -> None:
    """Train one period or variant. For a chain, or without a name, train all of the task's that are out of date."""
    trainer = Trainer.of(project, entry)
    task = trainer.task
    if name and name not in (*task.periods, *task.variants):
        raise InputError(f"params.yaml has no period or variant {name!r} in tasks.{entry}.")
    trainer.watcher = partial(live, backend_of(project.registry), task)
    if not name or task.chained:
        trainer.all()
    elif not trainer.finished(job := trainer.job(name)):
        waiting, result = trainer.is_waiting(job), trainer.deliver(job)
        if not waiting and name in task.periods and os.environ.get("DVC_STAGE"):
            _train_ahead(trainer, read_run(result))


def _train_ahead(trainer: Trainer, last: Run) -> None:
    """While a finetune takes less than loading the libraries, do those of the next stages too, for them to find."""
    for period in trainer.task.periods[trainer.task.periods.index(last.name) + 1 :]:
        if last.seconds > _QUICK_SECONDS:
            return
        if not trainer.finished(job := trainer.job(period)):
            try:
                last = read_run(trainer.train(job))
            except RegistryError:
                return  # Its own stage will say what is wrong.
