"""Put a task's finetunes in a registry, and decide which go live. Repeating it changes nothing."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from tqdm import tqdm

from pipelines.data.samples import Splits
from pipelines.project.params import Task
from pipelines.scoring.matrix import Matrix
from pipelines.scoring.scorer import Scorer
from pipelines.scoring.study import Study
from pipelines.tracking import live, replay
from pipelines.training.jobs import Job
from pipelines.training.trainer import Finetune, Trainer, say_why
from registry.errors import warn
from registry.files import read_json
from registry.interface import Backend, Drafts, Resolved, Tracker, cache_folder
from registry.planning.choices import plan_of
from registry.tables.cells import same_label
from registry.values.index import Index
from registry.values.timeline import Timeline
from registry.values.version import Version, now

Last = Callable[[Version, Index], str | None]
"""Gives the vector that this pipeline last registered for a version's period."""


def train_and_publish(backend: Backend, task: Task, base: Path, splits: Path) -> list[Version]:
    """Train what the registry does not have yet, score each new vector on its own period, and register them."""
    drafts, index = Drafts(backend.objects), backend.index()
    spec = task.spec(read_json(splits / "labels.json")["labels"])
    trainer = Trainer(task, spec, base, splits, cache_folder(), drafts, watcher=partial(live, backend, task))
    own = [
        v for v in index.versions if (v.domain, v.task, v.base) == (task.domain, task.name, trainer.base.manifest.id)
    ]
    current = Timeline.of(version for version in own if version.current and not version.variant)
    jobs: list[Job] = []
    # Rows of a new period alone may lack a label that the series has, or spell one in another way.
    if not task.labels and any(version.period not in task.periods for version in current):
        known = drafts.open(current.newest.vector).manifest.task
        if known and set(map(same_label, spec.labels)) <= set(map(same_label, known.labels)):
            trainer.spec = task.spec(known.labels)

    def finish(job: Job) -> Finetune:
        found = [version for version in own if version.lineage.get("job") == job.key]
        if found and not any(v.retired and backend.location.origin.problems([v.vector]) for v in found):
            return Finetune(None, sorted(found, key=lambda version: version.span))
        if old := next((version for version in current if version.period == job.name), None):
            say_why(job, old.lineage.get("data_hash"), old.parent)
        jobs.append(job)
        return trainer.read(trainer.train(job))

    done = trainer.all(finish, current)
    new = Timeline.of(done[period].versions[0] for period in task.periods if done[period].run)
    study = Study(new, Timeline(), trainer.spec, Scorer(drafts, cache_folder() / "scores"), Splits(splits), (), task)
    matrix = study.matrix([(version, version.span) for version in new]) if new else Matrix.of(*study.metric, {})
    versions = publish(backend, trainer, done, matrix, _last_registered)
    for job in jobs:
        trainer.discard(job)
    return versions


def publish(
    backend: Backend,
    trainer: Trainer,
    done: Mapping[str, Finetune],
    matrix: Matrix,
    last: Last,
    hold: str | None = None,
) -> list[Version]:
    """Log the runs, and register the vectors with their scores. With a reason to `hold`, new ones are only staged.

    A vector is promoted only if it is news, so a promotion, rollback or retirement made by hand stands.
    """
    tracker, before = Tracker(backend.mlflow()), backend.index()
    versions = [
        v for each in tqdm(done.values(), "Registering", leave=False) for v in _scored(tracker, trainer, each, matrix)
    ]
    news = [v for v in versions if not before.find(v) or last(v, before) not in (None, v.vector)]
    objections = {(v.slot, v.vector): hold or _objection(backend, trainer, v) for v in news}

    def settle(version: Version, index: Index) -> Version | None:
        known = index.find(version)
        merged = version if known is None else known.but(lineage=known.lineage | version.lineage, run=version.run)
        if (version.slot, version.vector) in objections:
            objection = objections[version.slot, version.vector]
            lineage = merged.lineage | {"registered": now(), "staged": objection}
            return merged.but(current=merged.current or not objection, retired=False, lineage=lineage)
        if merged.retired:
            return None
        vacant = not any(other.current for other in index.slots.get(version.slot, ()))
        return merged.but(current=merged.current or (vacant and not merged.lineage.get("staged")))

    registered = backend.register([(v, trainer.drafts.held.get(v.vector)) for v in versions], settle)
    trained = {version.vector for finetune in done.values() if finetune.run for version in finetune.versions}
    for version in registered:
        if version.run and version.vector in trained and not version.retired:
            tracker.link(version)
        if (objection := objections.get((version.slot, version.vector))) and not version.current:
            warn(
                f"{version.task} {version.period} is staged, not promoted. {objection} "
                f'To use it all the same, run `tvec promote "{version.task}, {version.period}@{version.number}"`.'
            )
    return registered


def _last_registered(version: Version, index: Index) -> str | None:
    trained = (other for other in index.slots.get(version.slot, ()) if "registered" in other.lineage)
    last = max(trained, key=lambda other: other.lineage["registered"], default=None)
    return last.vector if last else None


def _scored(tracker: Tracker, trainer: Trainer, finetune: Finetune, matrix: Matrix) -> list[Version]:
    """A finetune's versions with their scores, linked to its run in MLflow."""
    if not finetune.run:
        return finetune.versions
    run, first = replay(tracker, trainer.task, finetune.run), finetune.versions[0]
    cells = {
        tested.name: cell for (own, tested), cell in matrix.cells.items() if own == first.span and not first.variant
    }
    lineage: dict[str, Any] = {"metric": matrix.metric, "scores": {name: cell.score for name, cell in cells.items()}}
    if cells and (flags := matrix.flags(first.span)):
        lineage["flags"] = list(flags)
    tracker.log(run, {}, {f"{matrix.metric}/{name}": cell.score for name, cell in cells.items()})
    return [v.but(created=now(), lineage=v.lineage | lineage, run=run.info.run_id) for v in finetune.versions]


def _objection(backend: Backend, trainer: Trainer, version: Version) -> str | None:
    """Why the task's `promote` setting keeps a new vector from going live."""
    if trainer.task.promote == "never":
        return "The task's `promote` is `never`."
    if trainer.task.promote == "always" or version.variant:
        return None
    if version.flags or trainer.task.promote == "baseline":
        return next(iter(version.flags), None)
    rows = Splits(trainer.splits).sample(version.period, "test").rows
    found = backend.challenge(version, Resolved(plan_of(version), trainer.drafts), rows)
    return None if found.wins else " ".join(found.notes())
