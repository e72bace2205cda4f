"""The training stage. It depends on its inputs alone, and knows of no registry's versions and no journal."""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from pipelines.project.layout import Project
from pipelines.training.jobs import Job, Run, read_run
from pipelines.training.tracking import live
from pipelines.training.trainer import Finetune, Trainer
from registry.api import backend_of
from registry.errors import InputError, RegistryError, say
from registry.values.period import Period
from registry.values.version import Version

_QUICK_SECONDS = 15


def train(project: Project, entry: str, name: str = "") -> None:
    """Train one period or variant. For a chain, or without a name, train all of the task's that are out of date."""
    trainer = Trainer.of(project, entry)
    task = trainer.task
    if name and name not in (*task.periods, *task.variants):
        raise InputError(f"params.yaml has no period or variant {name!r} in tasks.{entry}.")
    trainer = replace(trainer, watcher=partial(live, backend_of(project.registry), task, trainer.scratch))
    if not name or task.chained:
        train_all(trainer, trainer.finish)
    elif name in task.variants:
        trainer.make(name, trainer.finish)
    else:
        job = trainer.job(name)
        was_ready = trainer.finished(job) or trainer.is_waiting(job)
        run, _ = trainer.finish(job)
        if not was_ready and os.environ.get("DVC_STAGE"):
            _train_ahead(trainer, run)


def train_all(trainer: Trainer, run: Callable[[Job], Finetune]) -> list[tuple[Job, Finetune]]:
    """Have `run` do each period and variant, and return those of the periods, in order of time."""
    done = []
    chain: list[Version] = []
    for period in sorted(trainer.task.periods, key=Period.parse):
        job = trainer.job(period, after=chain if trainer.task.chained else ())
        if trainer.task.chained and not trainer.finished(job) and (folder := trainer.outputs[0] / period).exists():
            say(f"Training {period} again: {job.difference_from(read_run(folder))}.")
        done.append((job, finetune := run(job)))
        chain += finetune.versions
    for name in trainer.task.variants:
        trainer.make(name, run)
    return done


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
