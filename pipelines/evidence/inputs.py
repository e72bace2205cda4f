"""A registered series as a study, on a user's data."""

from contextlib import suppress
from pathlib import Path

from pipelines.data.samples import HalvedSplits, Splits
from pipelines.data.split import split
from pipelines.project.bases import ORIGIN, settled
from pipelines.project.layout import Project
from pipelines.project.params import Task
from pipelines.scoring.scorer import Scorer
from pipelines.scoring.series import SeriesScorer
from pipelines.scoring.study import Study
from pipelines.training.trainer import Trainer
from registry.backend import Backend
from registry.errors import InputError, some, warn
from registry.files import cache_folder, write_json
from registry.planning.query import Query
from registry.rows.settings import MaxRows
from registry.rows.sources import Source
from registry.tables.cells import label_words
from registry.tasks.model import spec_of
from registry.values.version import Series
from registry.weights.ingest.checkpoint import config_of
from registry.weights.ingest.draft import Drafts
from registry.weights.merge.export import write_base


def registered(backend: Backend, query: Query, project: Project | None = None) -> SeriesScorer:
    """The series that a query means, with the settings that training recorded, or else that a project has for it."""
    choices = backend.planner().choices(query)
    entry = project and entry_of(project, choices.vectors[0].series)
    task = project.task(entry) if project and entry else None  # Vectors of the first release record no settings.
    if recorded := choices.vectors.newest.origin.settings:
        task = Task.model_validate(recorded | {"periods": [version.period for version in choices.vectors]})
    scorer = Scorer(Drafts(backend.objects), project.scores if project and entry else cache_folder() / "scores")
    return SeriesScorer(
        choices.vectors, choices.lm, spec_of(backend.objects.open(choices.vectors.newest.vector)), scorer, task
    )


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
    return Study(study.vectors, study.lm, study.spec, study.scorer, study.task, splits, periods)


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
    reader = study.kind.reader(capped, labels_of(study))
    summary = split(reader, [version.span for version in study.vectors], folder, thin=False)
    return with_splits(
        study, Splits(folder) if trained_here or summary.given_splits else HalvedSplits(folder, held_out)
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
    return Trainer(task, study.spec, folder, study.splits.folder, scratch, drafts)


def labels_of(study: SeriesScorer) -> dict[str, str]:
    """The word for each label that the data may have."""
    return label_words(study.spec.labels, study.task.label_map if study.task else {})
