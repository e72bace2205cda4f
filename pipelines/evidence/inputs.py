"""A registered series as a study, on a user's data."""

from contextlib import suppress
from dataclasses import fields, replace
from pathlib import Path

from pipelines.data.samples import HalvedSplits, Splits
from pipelines.data.split import assign_splits, write_splits
from pipelines.data.table import latest_rows, read_rows
from pipelines.project.bases import write_stored_base
from pipelines.project.layout import Project
from pipelines.project.record import recorded_task, settings_source
from pipelines.scoring.scorer import Scorer
from pipelines.scoring.series import SeriesScorer
from pipelines.scoring.study import Study
from pipelines.training.trainer import Trainer
from registry.backend import Backend
from registry.data.file_names import SPLITS
from registry.data.settings import Data, MaxRows
from registry.data.sources import Source
from registry.errors import InputError, some, warn
from registry.planning.query import Query
from registry.store.files import cache_folder
from registry.tasks.model import spec_of
from registry.values.version import Series
from registry.weights.ingest.draft import Drafts


def registered(backend: Backend, query: Query, project: Project | None = None) -> SeriesScorer:
    """The series that a query means, with the settings that training recorded, and a project's cached scores."""
    planner = backend.planner()
    choices = planner.choices(query)
    vectors = choices.vectors
    lm = choices.lm
    entry = project and entry_of(project, vectors[0].series)
    spec = spec_of(backend.objects.open(vectors.newest.vector))
    source = settings_source(vectors)
    task = recorded_task(source, backend.objects) if source.origin.parameters else None
    scorer = Scorer(Drafts(backend.objects), project.scores if project and entry else cache_folder() / "scores")
    changes = planner.labels(vectors[0].series)
    history = backend.history(planner.index)
    return SeriesScorer(vectors, lm, spec, scorer, task, changes=changes, history=history)


def entry_of(project: Project, series: Series) -> str | None:
    """A project's task for a series. A project that is missing or broken has none."""
    with suppress(InputError):
        own = [
            e for e, task in project.params.tasks.items() if (task.domain, task.name) == (series.domain, series.task)
        ]
        return max(own, key=lambda entry: len(project.task(entry).periods), default=None)
    return None


def with_splits(study: SeriesScorer, splits: Splits, most: int) -> Study:
    """The study on up to `most` unseen rows of these held-out splits. It names the periods that have none."""
    # No vector that descends from a hidden period is scored on it, so the rows that later heads learnt from can stay.
    seen = study.history.seen(study.vectors, by_later_heads=False)
    splits = replace(splits, most=dict.fromkeys(("validation", "test"), most), seen=seen)
    periods = [v.span for v in study.vectors if splits.has(v.period, "test") and splits.has(v.period, "validation")]
    if without := [v.period for v in study.vectors if v.span not in periods]:
        warn(f"There is no data for {some(without)}, so these are not hidden.")
    if splits.left_out:
        warn(f"Left out {splits.left_out} validation and test rows, which a vector was trained on.")
    return Study(
        **{field.name: getattr(study, field.name) for field in fields(SeriesScorer)}, splits=splits, periods=periods
    )


def splits_of(study: SeriesScorer, source: Source, folder: Path, most: int) -> Splits:
    """A user's data, split into `folder` as it was for training, so that only held-out rows are scored."""
    data = study.task.data if study.task else Data(max_rows=MaxRows(train=2 * most))
    reader = study.reader(source.but(max_rows=data.max_rows, balance=data.balance, repeats=data.repeats))
    rows = latest_rows(reader, read_rows(reader, [version.span for version in study.vectors]))
    write_splits(assign_splits(rows, reader.data), reader, folder)
    return Splits(folder) if study.task or (rows["split"] != "").any() else HalvedSplits(folder)


def trainer_of(study: Study, folder: Path, scratch: Path) -> Trainer | None:
    """A trainer like the one that made the series, if its settings are known. The base is written into `folder`."""
    if not study.task:
        return None
    drafts = study.scorer.objects
    write_stored_base(drafts.open(study.vectors[0].base), study.task.base, folder)
    trainable = tuple(version.period for version in study.vectors if study.splits.has(version.period, "train"))
    task = study.task.model_copy(update={"periods": trainable})
    found = study.kind.label_counts(row for period in trainable for row in study.splits.rows(period, *SPLITS))
    spec = study.spec.model_copy(update={"labels": tuple(study.changes.present([*study.spec.labels, *found]))})
    return Trainer(
        task, spec, folder, study.splits, scratch, drafts, changes=study.changes, resident=study.scorer.unloaded
    )
