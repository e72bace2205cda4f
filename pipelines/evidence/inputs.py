"""A registered series as a study, on a user's data."""

from contextlib import suppress
from dataclasses import fields
from pathlib import Path

from pipelines.data.samples import HalvedSplits, Splits
from pipelines.data.split import split
from pipelines.project.bases import ORIGIN, settled
from pipelines.project.layout import Project
from pipelines.project.params import Task
from pipelines.project.record import recorded_keys, settling_version
from pipelines.scoring.scorer import Scorer
from pipelines.scoring.series import SeriesScorer
from pipelines.scoring.study import Study
from pipelines.training.trainer import Trainer
from registry.backend import Backend
from registry.errors import InputError, some, warn
from registry.files import cache_folder, write_json
from registry.planning.query import Query
from registry.rows.file_names import SPLITS
from registry.rows.settings import MaxRows
from registry.rows.sources import Source
from registry.tasks.model import spec_of
from registry.values.version import Series
from registry.weights.ingest.checkpoint import config_of
from registry.weights.ingest.draft import Drafts
from registry.weights.merge.export import write_base


def registered(backend: Backend, query: Query, project: Project | None = None) -> SeriesScorer:
    """The series that a query means, with the settings that training recorded, or else that a project has for it."""
    planner = backend.planner()
    vectors, lm = (choices := planner.choices(query)).vectors, choices.lm
    entry, spec = project and entry_of(project, vectors[0].series), spec_of(backend.objects.open(vectors.newest.vector))
    task = project.task(entry) if project and entry else None  # Vectors of the first release record fewer settings.
    if (settling := settling_version(vectors)).origin.settings:
        task = Task.model_validate(recorded_keys(settling, spec) | {"periods": [version.period for version in vectors]})
    scorer = Scorer(Drafts(backend.objects), project.scores if project and entry else cache_folder() / "scores")
    changes, history = planner.labels(vectors[0].series), backend.history(planner.index)
    return SeriesScorer(vectors, lm, spec, scorer, task, changes=changes, history=history)


def entry_of(project: Project, series: Series) -> str | None:
    """A project's task for a series. A project that is missing or broken has none."""
    with suppress(InputError):
        own = [
            e for e, task in project.params.tasks.items() if (task.domain, task.name) == (series.domain, series.task)
        ]
        return max(own, key=lambda entry: len(project.task(entry).periods), default=None)
    return None


def with_splits(study: SeriesScorer, splits: Splits) -> Study:
    """The study on these splits. It names the periods that have too few rows to be hidden."""
    periods = [v.span for v in study.vectors if splits.has(v.period, "test") and splits.has(v.period, "validation")]
    if without := [v.period for v in study.vectors if v.span not in periods]:
        warn(f"There is no data for {some(without)}, so these are not hidden.")
    if splits.left_out:
        warn(f"Left out {splits.left_out} validation and test rows, which a vector was trained on.")
    return Study(
        **{field.name: getattr(study, field.name) for field in fields(SeriesScorer)}, splits=splits, periods=periods
    )


def with_data(study: SeriesScorer, source: Source, folder: Path, most: int) -> Study:
    """The study on a user's data, which is split into `folder`.

    Data that the vectors may have been trained on is split as it was for training, so that only held-out rows are
    scored.
    """
    trained_here = any(version.origin.data_hash for version in study.vectors)
    caps = study.task.data.max_rows if study.task else MaxRows(train=2 * most)
    held_out = {part: min(getattr(caps, part) or most, most) for part in ("validation", "test")}
    capped = source.but(
        max_rows=MaxRows(train=caps.train, **held_out), balance=bool(study.task and study.task.data.balance)
    )
    capped = capped.but(repeats=study.task.data.repeats) if study.task else capped
    reader = study.reader(capped)
    summary = split(reader, [version.span for version in study.vectors], folder, thin=False)
    return with_splits(
        study,
        Splits(folder, seen=study.seen) if trained_here or summary.given_splits else HalvedSplits(folder, held_out),
    )


def trainer_of(study: Study, folder: Path, scratch: Path) -> Trainer | None:
    """A trainer like the one that made the series, if its settings are known. The base is written into `folder`."""
    if not study.task:
        return None
    drafts = study.scorer.objects
    folder.mkdir()
    write_base(drafts.open(study.vectors[0].base), folder)
    write_json(folder / ORIGIN, study.task.base.model_dump())
    trainable = tuple(version.period for version in study.vectors if study.splits.has(version.period, "train"))
    task = settled(study.task, config_of(str(folder))).model_copy(update={"periods": trainable})
    found = [
        x
        for period in trainable
        for row in study.splits.rows(period, *SPLITS)
        for x in study.kind.cleaner.labels_in(row.get("label", ""))
    ]
    spec = study.spec.model_copy(update={"labels": tuple(study.changes.present([*study.spec.labels, *found]))})
    return Trainer(task, spec, folder, study.splits.folder, scratch, drafts, changes=study.changes)
