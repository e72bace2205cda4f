"""Put a task's finetunes in a registry, and decide which go live. Repeating it changes nothing."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

from tqdm import tqdm

from pipelines.data.samples import Sample, Splits
from pipelines.project.params import Task
from pipelines.scoring.matrix import Matrix
from pipelines.scoring.profile import profile_of
from pipelines.scoring.scorer import Scorer
from pipelines.scoring.series import alone
from pipelines.scoring.study import Study
from pipelines.tracking import live, replay
from pipelines.training.trainer import Finetune, Trainer
from registry.backend import Backend
from registry.errors import warn
from registry.files import cache_folder, read_json
from registry.operations.register import Arrival
from registry.tables.cells import same_label
from registry.values.index import Index
from registry.values.lineage import Lineage
from registry.values.timeline import Timeline
from registry.values.version import Series, Version, now
from registry.weights.ingest.draft import Drafts

_PROFILED = 1000
Last = Callable[[Version, Index], str | None]
"""Gives the vector that this pipeline last registered for a version's period."""


def train_and_publish(backend: Backend, task: Task, base: Path, splits: Path) -> list[Version]:
    """Train what the registry does not have yet, score each new vector on its own period, and register them."""
    drafts, spec = Drafts(backend.objects), task.spec(read_json(splits / "labels.json")["labels"])
    trainer = Trainer(task, spec, base, splits, cache_folder(), drafts, watcher=partial(live, backend, task))
    own = backend.index().series.get(Series(domain=task.domain, task=task.name, base=trainer.base.manifest.id), [])
    variants = [v for v in backend.index().versions if v.variant and (v.domain, v.task) == (task.domain, task.name)]
    trainer.registered = [
        v for v in (*own, *variants) if not (v.retired and backend.location.origin.problems([v.vector]))
    ]
    current = Timeline.of(version for version in own if version.current)
    # Rows of a new period alone may lack a label that the series has, or spell one in another way.
    if not task.labels and any(version.period not in task.periods for version in current):
        known = drafts.open(current.newest.vector).manifest.task
        if known and set(map(same_label, spec.labels)) <= set(map(same_label, known.labels)):
            trainer.spec = task.spec(known.labels)
    done = trainer.all(known=current)
    versions = publish(backend, trainer, done, cache_folder() / "scores", None, _last_registered)
    for finetune in done.values():
        if finetune.run:
            trainer.discard(finetune.run)
    return versions


def publish(
    backend: Backend, trainer: Trainer, done: Mapping[str, Finetune], cache: Path, matrix: Matrix | None, last: Last,
    hold: str | None = None,
) -> list[Version]:  # fmt: skip
    """Log the runs, and register the vectors with their scores: those of `matrix`, or else on their own periods.

    A vector is promoted only if it is news, so a promotion, rollback or retirement made by hand stands. With a reason
    to `hold`, new ones are only staged.
    """
    tracker, before, arrivals = backend.tracker(), backend.index(), []
    trainer.drafts.behind = backend.objects
    vectors = Timeline.of(done[period].versions[0] for period in trainer.task.periods)
    scorer, splits = Scorer(trainer.drafts, cache), Splits(trainer.splits)
    study = Study(vectors, Timeline(), trainer.spec, scorer, trainer.task, splits, ())
    for finetune in tqdm(done.values(), "Registering", leave=False):
        run = finetune.run and replay(tracker, trainer.task, finetune.run)
        for version in finetune.versions:
            if run:
                version = _measured(study, version, matrix, before.find(version)).but(
                    created=now(), run=run.info.run_id
                )
                tracker.log(run, {}, {f"{study.metric.name}/{p}": score for p, score in version.origin.scores.items()})
            goes_live = None
            if not before.find(version) or last(version, before) not in (None, version.vector):
                objection = hold or _objection(backend, study, version)
                version, goes_live = version.noting(Lineage(registered=now(), staged=objection)), not objection
            arrivals.append(Arrival(version, trainer.drafts.held.get(version.vector), goes_live, version.origin))
    registered = backend.register(arrivals)
    for version, arrival in zip(registered, arrivals, strict=True):
        if version.run and arrival.draft and not version.retired:
            tracker.link(version)
        if arrival.live is False and not version.current:
            warn(
                f"{version.task} {version.period} is staged, not promoted. {version.origin.staged} "
                f'To use it all the same, run `tvec promote "{version.task}, {version.period}@{version.number}"`.'
            )
    return registered


def _last_registered(version: Version, index: Index) -> str | None:
    trained = (other for other in index.slots.get(version.slot, ()) if other.origin.registered)
    last = max(trained, key=lambda other: str(other.origin.registered), default=None)
    return last.vector if last else None


def _measured(study: Study, version: Version, matrix: Matrix | None, known: Version | None) -> Version:
    """A version with its scores, its flags and its profile."""
    if version.variant:
        return version.noting(Lineage(metric=study.metric.name, scores={}))
    if not (version.origin.profile or (known and known.origin.profile)):
        held_out = [
            study.sample(version.period, s) for s in ("validation", "test") if study.splits.has(version.period, s)
        ]
        held_out = [sample if len(sample.rows) <= _PROFILED else Sample(sample.rows[:_PROFILED]) for sample in held_out]
        version = version.noting(Lineage(profile=profile_of(study, alone(version), held_out)))
    matrix = matrix or study.matrix([(version, version.span)])
    scores = {tested.name: cell.score for (own, tested), cell in matrix.cells.items() if own == version.span}
    version = version.noting(Lineage(metric=matrix.metric, scores=scores))
    return version.noting(Lineage(flags=flags)) if (flags := matrix.flags(version.span)) else version


def _objection(backend: Backend, study: Study, version: Version) -> str | None:
    """Why the task's `promote` setting keeps a new vector from going live."""
    assert study.task
    if study.task.promote == "never":
        return "The task's `promote` is `never`."
    if study.task.promote == "always" or version.variant:
        return None
    if version.flags or study.task.promote == "baseline":
        return next(iter(version.flags), None)
    serving = backend.serving(version)
    found = study.score(alone(version), study.sample(version.period, "test"), serving.terms if serving else None)
    backend.tracker().log_gate(version, serving, found)
    return None if found.wins else " ".join(found.notes())
