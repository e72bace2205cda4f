"""One call's view of a series: its settings, its versions, its kept rows, and whose turn it is."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path

import pandas
from filelock import FileLock, Timeout
from pandas import DataFrame
from xxhash import xxh3_64_intdigest

from pipelines.data.samples import Splits
from pipelines.data.split import Summary, assign_splits, write_period
from pipelines.evidence.inputs import registered
from pipelines.project.bases import write_stored_base
from pipelines.project.params import Task
from pipelines.project.record import recorded_task, settings_source
from pipelines.project.splitting import labels_found
from pipelines.scoring.scorer import Scorer
from pipelines.scoring.series import SeriesScorer
from pipelines.tracking import live
from pipelines.training.jobs import Job
from pipelines.training.trainer import Trainer
from pipelines.upkeep.batches import KeptRows
from registry.backend import Backend
from registry.errors import ResolveError, explaining_a_full_disk, some
from registry.files import cache_folder
from registry.history import History, Records
from registry.planning.query import Query
from registry.rows.kept import RecordHeader, RowRecord
from registry.rows.reader import Reader
from registry.rows.sampling import text_hash
from registry.rows.sources import Source
from registry.store.waiting import attempts
from registry.tasks import kind
from registry.tasks.model import spec_of
from registry.values.documents import digest
from registry.values.labels import LabelMap, same_label
from registry.values.names import key, suggestion
from registry.values.period import Period
from registry.values.relabelling import Relabelling, label_changes
from registry.values.timeline import Timeline
from registry.values.version import Series, Version
from registry.weights.ingest.draft import Drafts


@contextmanager
def turn_at(backend: Backend, task: str, work: str = "") -> Iterator[Path]:
    """Wait until no other call on this machine is changing a task, and give a private, temporary folder.

    What a killed call left there is deleted. Between machines, a version goes live only if its period stands as it did
    when it was judged.
    """
    backend.location.check_writable()
    scratch = scratch_of(backend, task, work)
    folder = scratch.with_suffix(".work")
    with explaining_a_full_disk(), ExitStack() as stack:
        lock = FileLock(scratch.with_suffix(".lock"), is_singleton=True)
        for _ in attempts(f"the task {task}", wait=True, pause=0.1):
            with suppress(Timeout):
                stack.enter_context(lock.acquire(timeout=0))
                break
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(0o700)
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        yield folder


def scratch_of(backend: Backend, task: str, work: str = "") -> Path:
    """Where a task's scores and unfinished training are kept, for a later call to take up."""
    return cache_folder() / "tasks" / digest([backend.location.address, key(task), work])[:32]


def versions_of(backend: Backend, query: Query) -> list[Version]:
    """The versions of the one series that a query means, current or not. None if there is no such series."""
    everything = {series: versions for series, versions in backend.index().series.items() if not series.variant}
    try:
        found = [everything[series] for series in query.matching(everything)]
    except ResolveError:
        return []
    found = [own for own in found if any(v.current for v in own)] or found
    if len(found) > 1:
        raise ResolveError(
            f"The task {query.task!r} fits several series: {some(own[0].name for own in found)}. "
            f"Name the domain or the base."
        )
    return found[0]


@dataclass
class Upkeep:
    """A series, new or not, with the settings that this call trains by."""

    backend: Backend
    task: Task
    series: Series
    folder: Path
    """A temporary one, for the base and the splits."""
    project: Trainer | None = None
    """A project's trainer, which has the base, the outputs and a scratch folder of its own."""
    stage_reason: str | None = None
    """Why nothing of this call goes live."""
    drafts: Drafts = field(default_factory=Drafts)
    """The checkpoints that this call has read. A project's trainer has its own."""
    history: History = field(init=False)

    def __post_init__(self) -> None:
        self.records = Records(self.backend.location.address, lambda: self.backend.location.store)
        self.history = History(self.backend.index(), self.records)
        self.kind = kind(self.task.kind)
        self.scratch = self.project.scratch if self.project else scratch_of(self.backend, self.task.name)
        drafts = self.project.drafts if self.project else self.drafts
        drafts.behind = self.backend.objects
        self.scorer = Scorer(drafts, self.scratch / "scores")
        self.rule = self.task.promote
        """What goes live in this call, which need not be what the series goes on to record."""
        if self.rule == "never":
            self.stage_reason = "The task's `promote` is `never`."

    @staticmethod
    def of(backend: Backend, query: Query, folder: Path) -> "Upkeep":
        """A series that exists, with the settings that it has recorded."""
        if not (versions := versions_of(backend, query)):
            known = suggestion(str(query.task), {version.task for version in backend.index().versions})
            raise ResolveError(f"There is no series {query.task!r}. {known} To start one, run `tvec train`.")
        source = settings_source(versions)
        return Upkeep(backend, recorded_task(source, backend.objects), source.series, folder)

    @property
    def query(self) -> Query:
        """The query that names the series."""
        return Query(self.series.task, domain=self.series.domain, base=self.series.base)

    @property
    def versions(self) -> list[Version]:
        """All of the series' versions."""
        return self.history.index.series.get(self.series, [])

    @property
    def current(self) -> Timeline:
        """The series' current versions."""
        return self.history.index.current(self.series)

    @cached_property
    def kept(self) -> KeptRows:
        """The series' batches of rows."""
        return KeptRows(self.records.store_of(self.series))

    @cached_property
    def relabellings(self) -> list[tuple[Relabelling, bool]]:
        """The series' changes of labels, oldest first, each with whether it was undone."""
        return label_changes(self.backend.planner(self.history.index).records(self.series))

    @cached_property
    def changes(self) -> LabelMap:
        """What has become of its labels."""
        return self.backend.planner(self.history.index).labels(self.series)

    def reader(self, source: Source, optional: bool = False) -> Reader:
        """A reader that leaves labels as they were given, so that a change of labels can be undone."""
        names = [name for word in self.task.label_map.values() for name in (word, self.changes.name(word))]
        return self.kind.reader(source, {name: name for name in names} | self.task.label_map, optional)

    def answers(self, rows: DataFrame, name: Callable[[str], str | None]) -> DataFrame:
        """Rows with an `answer` to compare: their labels, each by its `name`, or else a hash of their summary."""
        if self.kind.answer == "label":
            return rows.assign(answer=self.kind.cleaner.renamed_column(rows["label"], name))
        return rows.assign(answer=[str(xxh3_64_intdigest(text.encode()) >> 32) for text in rows["summary"].tolist()])

    def label_key(self, label: str) -> str | None:
        """What is equal for all names and spellings of a label. A retired one has none."""
        return None if self.changes.is_retired(label) else same_label(self.changes.name(label))

    @cached_property
    def table(self) -> DataFrame:
        """The latest state of each kept row."""
        return self.kept.table()

    @cached_property
    def used_rows(self) -> DataFrame:
        """The rows that training uses, each with its `split`, its `answer`, and its labels as they are called now."""
        rows = self.answers(self.table, self.label_key)
        rows = rows[rows["answer"] != ""]
        rows = rows.assign(label=self.kind.cleaner.renamed_column(rows["label"], self.changes.served_name))
        repeats = "keep" if self.task.data.repeats == "keep" else "correct"
        return assign_splits(rows, self.task.data.model_copy(update={"repeats": repeats}))

    def rows_of(self, period: str) -> DataFrame:
        """One period's part of the used rows."""
        return self._by_period[period] if period in self._by_period else self.used_rows[:0]

    @cached_property
    def _by_period(self) -> dict[str, DataFrame]:
        return dict(list(self.used_rows.groupby("period")))

    def origins_of(self, period: str) -> "pandas.Series":
        """What tells all of a period's kept rows apart, used or not, however they were revised."""
        return self.table.loc[self.table["period"] == period, "origin"]

    def record_of(self, period: str) -> RowRecord:
        """The record for a vector that is trained on a period's rows now."""
        rows = self.rows_of(period)
        log = self.kept.log
        batches = [
            b for b in log.loc[log["period"] == period, "batch"].unique() if self.kept.batches[b].state == "accepted"
        ]
        changes = [change.id for change, undone in self.relabellings if not undone]
        columns = rows[["text_hash", "origin", "answer"]].assign(trained=rows["split"] == "train")
        return RowRecord(columns, RecordHeader(sources=(*batches, *changes)))

    def record_of_job(self, job: Job) -> RowRecord:
        """The record of a job's vector: its period's rows, and what its head was the first to learn of earlier ones."""
        record = self.record_of(job.period)
        if not job.head:
            return record
        parents = [version for version in self.versions if job.parent in version.ids]
        texts = {text_hash(row["text"]) for row in job.head.rows}
        rows = self.used_rows[self.used_rows["text_hash"].isin(texts) & (self.used_rows["period"] != job.period)]
        rows = rows[rows["period"].isin(job.head.by_period)]
        batches = set(rows["batch"].unique())
        for inherited in self.history.lineage_records(parents):
            batches -= {*inherited.header.sources, *inherited.header.earlier_batches}
        new_texts = rows.loc[~rows["text_hash"].isin(self.history.seen(parents)), "text_hash"].tolist()
        earlier = {"earlier_texts": tuple(new_texts), "earlier_batches": tuple(sorted(batches))}
        return record._replace(header=record.header.model_copy(update=earlier))

    @property
    def periods(self) -> list[str]:
        """The periods that have kept rows or a version, in order of time."""
        return sorted({*self._by_period, *(version.period for version in self.versions)}, key=Period.parse)

    @cached_property
    def splits(self) -> Splits:
        """The used rows as splits. A period's files are written when they are first asked for."""
        folder = self.folder / "splits"
        shutil.rmtree(folder, ignore_errors=True)

        def write(period: str) -> None:
            rows = self.rows_of(period)
            in_lower_case = self.kind.answer == "label" and not self.task.labels
            write_period(rows.assign(label=rows["answer"]) if in_lower_case else rows, folder / period)

        return Splits(folder, write=write)

    def head_labels(self) -> list[str]:
        """The labels of the series' newest vector."""
        return list(spec_of(self.scorer.objects.open(self.current.newest.vector)).labels) if self.current else []

    def served_scorer(self) -> SeriesScorer:
        """What scores the series' current vectors."""
        return replace(registered(self.backend, self.query), scorer=self.scorer)

    def base_folder(self) -> Path:
        """The folder of the series' base. One that was not fetched comes from the registry itself."""
        if self.project:
            return self.project.base_folder
        base = self.folder / "base"
        if not base.exists():
            write_stored_base(self.backend.objects.open(self.series.base), self.task.base, base)
        return base

    @cached_property
    def trainer(self) -> Trainer:
        """A trainer on the kept rows."""
        task = self.task
        counts = Summary.of(self.used_rows, self.kind.cleaner).labels
        spec = task.spec(labels_found(task, counts, self.changes, self.head_labels(), task.name))
        trainer = self.project or Trainer(
            task, spec, self.base_folder(), self.splits, self.scratch, self.scorer.objects
        )
        watcher = partial(live, self.backend, task, self.scratch)
        return replace(
            trainer, spec=spec, splits=self.splits, watcher=watcher, changes=self.changes, resident=self.scorer.unloaded
        )

    def read_again(self) -> None:
        """Take note that the registry, the batches or the labels have changed."""
        self.history = History(self.backend.index(), self.records)
        for name in ("relabellings", "changes", "table", "used_rows", "_by_period", "splits", "trainer"):
            vars(self).pop(name, None)
