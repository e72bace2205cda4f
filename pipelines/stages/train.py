"""The training stage, and a project's task as a series."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from pandas import DataFrame

from pipelines.data.table import frame_of, keys_of
from pipelines.project.layout import Project
from pipelines.training.jobs import RECORD, Job, Run, read_run
from pipelines.training.trainer import Finetune, Trainer
from pipelines.upkeep.intake import take_in
from pipelines.upkeep.series import Upkeep, turn_at
from pipelines.upkeep.sync import Sync
from pipelines.upkeep.train import refuse_held
from registry.api import backend_of
from registry.errors import InputError, RegistryError
from registry.rows.file_names import SPLITS
from registry.tasks import kind
from registry.values.labels import same_label
from registry.values.period import Period
from registry.values.version import Series
from registry.weights.ingest.draft import Drafts

_QUICK_SECONDS = 15


@contextmanager
def syncing(project: Project, entry: str, registers: bool, drafts: Drafts | None = None) -> Iterator[Sync]:
    """A task's series, once it has taken in the project's splits. Only the last stage `registers` what it decides."""
    trainer = Trainer.of(project, entry, drafts)
    task = trainer.task
    backend = backend_of(project.registry)
    experiment = "It is the result of `dvc exp run`." if os.environ.get("DVC_EXP_BASELINE_REV") else None
    series = Series(domain=task.domain, task=task.name, base=trainer.base.manifest.id)
    with turn_at(backend, task.name, "" if registers else entry) as folder:
        upkeep = Upkeep(backend, task, series, folder, trainer, experiment)
        rows = _rows_in_splits(trainer)
        batches = take_in(upkeep, rows.assign(key=keys_of(rows)), "project", task.periods, save=not experiment)
        refuse_held(upkeep, batches)
        yield Sync(upkeep, whole=task.periods, exact=True, registers=registers)


def train(project: Project, entry: str, name: str = "") -> None:
    """Train one period or variant. For a chain, or without a name, train all of the task's that are out of date."""
    task = project.task(entry)
    if name and name not in (*task.periods, *task.variants):
        raise InputError(f"params.yaml has no period or variant {name!r} in tasks.{entry}.")
    with syncing(project, entry, registers=False) as sync:
        trainer = sync.upkeep.trainer
        if not name or trainer.task.chained:
            train_all(sync, trainer.finish)
            return
        if name in task.variants:
            trainer.make(name, trainer.finish)
            return
        job = trainer.job(name)
        was_ready = trainer.finished(job) or trainer.is_waiting(job)
        run, _ = trainer.finish(job)
        if not was_ready and os.environ.get("DVC_STAGE"):
            _train_ahead(trainer, run)


def train_all(sync: Sync, run: Callable[[Job], Finetune]) -> None:
    """Bring a task's periods up to date, and see to it that each of them and each variant has its result."""
    trainer = sync.upkeep.trainer
    sync.run = run
    for period in sorted(trainer.task.periods, key=Period.parse):
        sync.periods([period])
        output = trainer.outputs[0] / period
        made = read_run(output).key if (output / RECORD).exists() else ""
        if period not in sync.version_of or sync.version_of[period].origin.job != made:
            run(sync.job(period))
    for name in trainer.task.variants:
        trainer.make(name, run)


def _rows_in_splits(trainer: Trainer) -> DataFrame:
    """The rows of a project's trained periods, with their labels as the data spells them."""
    rows = [
        {"period": period, "split": split, "day": Period.parse(row["date"]).start.toordinal(), **row}
        for period in trainer.task.periods
        for split in SPLITS
        for row in trainer.splits.rows(period, split)
    ]
    frame = frame_of({name: [row.get(name, "") for row in rows] for name in {key for row in rows for key in row}})
    spellings = {same_label(label): label for label in trainer.spec.labels}
    cleaner = kind(trainer.task.kind).cleaner
    return frame.assign(label=cleaner.renamed_column(frame["label"], lambda x: spellings.get(same_label(x), x)))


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
