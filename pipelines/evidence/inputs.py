"""A registered series as a study, on a user's data."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from pipelines.data.rows import Reader
from pipelines.data.samples import HalvedSplits, Splits
from pipelines.data.settings import MaxRows
from pipelines.data.sources import Source
from pipelines.data.split import split
from pipelines.project.bases import ORIGIN, settled
from pipelines.project.layout import Project
from pipelines.project.params import Task
from pipelines.scoring.scorer import Scorer
from pipelines.scoring.study import Study, alone
from pipelines.training.trainer import Trainer
from registry.errors import InputError, some, warn
from registry.files import write_json
from registry.interface import Backend, Drafts, cache_folder, config_of, write_base
from registry.planning.query import Query
from registry.tables.cells import label_words
from registry.tasks import Row
from registry.values.documents import digest
from registry.values.manifest import TaskSpec
from registry.values.period import Period
from registry.values.version import Version


def registered(backend: Backend, query: Query, cache: Path | None = None) -> Study:
    """The series that a query means, without data. It has the settings that training recorded, if any."""
    choices, task = backend.planner().choices(query), None
    if recorded := choices.vectors.newest.lineage.get("settings"):
        task = Task.model_validate(recorded | {"periods": [version.period for version in choices.vectors]})
    scorer = Scorer(Drafts(backend.objects), cache or cache_folder() / "scores")
    study = Study(choices.vectors, choices.lm, TaskSpec(kind="lm"), scorer, Splits(scorer.cache), (), task)
    return replace(study, spec=spec_of(study, choices.vectors.newest))


def in_project(backend: Backend, query: Query, needed: bool) -> tuple[Study, Path]:
    """A series with the settings and the folder of splits that the project in the working directory has for it.

    Unless the project is `needed`, one that is missing, broken or about something else does no harm.
    """
    project, series = Project(), backend.planner().choices(query).vectors[0].series
    try:
        tasks = project.params.tasks if (project.root / "params.yaml").exists() else {}
    except InputError:
        if needed:
            raise
        tasks = {}
    entries = [entry for entry, task in tasks.items() if (task.domain, task.name) == (series.domain, series.task)]
    if not entries and needed:
        raise InputError(f"There is no project here with the task {series.task}. Give its dated text with --data.")
    if not entries:
        return registered(backend, query), project.root
    entry = max(entries, key=lambda entry: len(tasks[entry].periods))
    study = registered(backend, query, cache=project.scores)
    # Vectors of the first release record no settings.
    return (study if study.task else replace(study, task=tasks[entry])), project.splits(entry)


def with_splits(study: Study, splits: Splits) -> Study:
    """The study on these splits. It names the periods that have too few rows to be hidden."""
    periods = [v.span for v in study.vectors if splits.has(v.period, "test") and splits.has(v.period, "validation")]
    if without := [v.period for v in study.vectors if v.span not in periods]:
        warn(f"There is no data for {some(without)}, so these are not hidden.")
    return replace(study, splits=splits, periods=periods)


def with_data(study: Study, source: Source, folder: Path, most: int) -> Study:
    """The study on a user's data, which is split into `folder`.

    Data that the vectors may have been trained on is split as it was for training, so that only held-out rows are
    scored.
    """
    trained_here = any("data_hash" in version.lineage for version in study.vectors)
    caps = study.task.data.max_rows if study.task else MaxRows(train=2 * most)
    held_out = {part: min(getattr(caps, part) or most, most) for part in ("validation", "test")}
    capped = source.but(
        max_rows=MaxRows(train=caps.train, **held_out), balance=bool(study.task and study.task.data.balance)
    )
    capped = capped.but(repeats=study.task.data.repeats) if study.task else capped
    reader = Reader(capped, [study.kind.ANSWER] if study.kind.ANSWER else [], labels=labels_of(study))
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


def rows_of(study: Study, period: Period, source: Source, most: int) -> Sequence[Row]:
    """Distinct texts of a period, in random order. If any has its answer, only those that do."""
    answer = study.kind.ANSWER
    named = answer is not None and getattr(source.data.columns, answer) != answer
    fields = [answer] if answer else []
    reader = Reader(source, fields if named else [], [] if named else fields, labels_of(study))
    found = list(reader.rows(period))
    dates = reader.dates.periods()
    rows = {row.fields["text"]: row.fields for row in found if period.contains(dates[row.date])}
    reader.dropped.add(f"a date outside {period}, or a repeated text", count=len(found) - len(rows))
    if labelled := {text: row for text, row in rows.items() if answer in row}:
        reader.dropped.add(f"no {answer}", count=len(rows) - len(labelled))
    reader.dropped.report()
    return sorted((labelled or rows).values(), key=digest)[:most]


def labels_of(study: Study) -> dict[str, str]:
    """The word for each label that the data may have."""
    return label_words(study.spec.labels, study.task.label_map if study.task else {})


def spec_of(study: Study, version: Version) -> TaskSpec:
    """A vector's task. One that records none, or no labels, may still have a classification head."""
    spec = study.scorer.objects.open(version.vector).manifest.task
    if spec and (spec.labels or spec.kind != "classification"):
        return spec
    from registry.tasks.classification import labels_of as labels_of_model
    from registry.tasks.loading import spec_for

    runner = study.runner(alone(version))
    spec = spec_for(runner, spec)
    return spec.model_copy(update={"labels": tuple(labels_of_model(runner, spec))})
