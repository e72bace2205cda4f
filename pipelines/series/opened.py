"""A series as one call sees it: its journal, its rows and its versions. It gives the facts that steps depend on."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from functools import cached_property, partial
from pathlib import Path

from pandas import DataFrame

from pipelines.data.split import Summary
from pipelines.evidence.inputs import registered
from pipelines.project.bases import fetch_base, write_stored_base
from pipelines.project.params import Task
from pipelines.project.record import keys_in, recorded_task
from pipelines.project.splitting import labels_found
from pipelines.scoring.scorer import Scorer
from pipelines.scoring.series import SeriesScorer
from pipelines.series.journal.alerts import Alert, alerts_of, silence
from pipelines.series.journal.entries import Batch, Settings, Trained
from pipelines.series.journal.state import Arrival, State
from pipelines.series.journal.steps import Difference
from pipelines.series.journal.storage import Journal
from pipelines.series.kept import KeptRows, are_forgotten
from pipelines.series.rows import Rows
from pipelines.training.head_rows import RECENT_PERIODS
from pipelines.training.tracking import live
from pipelines.training.trainer import Trainer
from registry.backend import Backend, recorded
from registry.data.history import History, Records
from registry.data.reader import Reader
from registry.data.sources import Source
from registry.errors import InputError
from registry.planning.query import Query
from registry.store.files import cache_folder
from registry.tasks import kind
from registry.tasks.base import Kind
from registry.tasks.model import spec_of
from registry.values.display import LEAST_TO_COMPARE
from registry.values.documents import digest
from registry.values.index import Index
from registry.values.labels import LabelMap
from registry.values.names import key
from registry.values.period import Period
from registry.values.relabelling import Relabelling, label_map_of
from registry.values.timeline import Timeline
from registry.values.version import Series, Version
from registry.weights.ingest.draft import Drafts

_WORTH_TRAINING = 0.02
"""The share of a period's rows that have to change for it to be trained again."""


def scratch_of(backend: Backend, task: str, work: str = "") -> Path:
    """Where a task's scores and unfinished training are kept, for a later call to take up."""
    return cache_folder() / "tasks" / digest([backend.location.address, key(task), work])[:32]


def reader_for(task: Task, changes: LabelMap, source: Source, optional: bool = False) -> Reader:
    """A reader that leaves labels as they were given, so that a change of labels can be undone."""
    names = [name for word in task.label_map.values() for name in (word, changes.name(word))]
    return kind(task.kind).reader(source, {name: name for name in names} | task.label_map, optional)


class OpenSeries:
    """A series, new or not. `folder` is a temporary one, for the base and the splits."""

    task: Task
    """The settings that this call goes by."""

    def __init__(
        self, backend: Backend, series: Series, folder: Path, writable: bool, drafts: Drafts | None = None
    ) -> None:
        self.backend = backend
        self.key = series
        self.query = Query(series.task, domain=series.domain, base=series.base)
        self.folder = folder
        self.records = Records(backend.location.address, lambda: backend.location.store)
        self.journal = Journal(self.records.store_of(series), writable)
        self.scratch = scratch_of(backend, series.task)
        self.drafts = drafts or Drafts()
        self.drafts.behind = backend.objects
        self.scorer = Scorer(self.drafts, self.scratch / "scores")
        self._kept = KeptRows(self.journal.store, writable)
        self._rows: dict[object, Rows] = {}
        self.read_registry()

    def read_registry(self) -> None:
        """Take note that the registry may have changed."""
        self.history = History(self.backend.index(), self.records)
        self.own: Index = self.history.index.only([self.key])
        """The series' part of the index."""
        if not self.journal.writable:
            self.own = recorded(self.own)

    @property
    def state(self) -> State:
        """All that the journal says."""
        return self.journal.state

    @property
    def kind(self) -> Kind:
        """The kind of its task."""
        return kind(self.task.kind)

    @property
    def current(self) -> Timeline:
        """The series' current versions."""
        return self.own.current(self.key)

    @property
    def usual_period(self) -> Period:
        """A period of the length that new ones have."""
        assert self.state.settings
        return Period.parse(self.state.settings.period)

    @property
    def named(self) -> str:
        """How a command names the series."""
        others = [other for other in self.history.index.series if other.task == self.key.task and not other.variant]
        which = f" --domain {self.key.domain} --base {self.key.base[:12]}" if len(others) > 1 else ""
        return self.key.task + which

    def set_to(self, task: Task, period: str) -> list[Settings]:
        """Go by some settings, and give the entry that records them, unless the journal has them."""
        self.task = task
        before = self.state.settings
        is_known = before and (before.task, before.period) == (task.recorded(), period)
        return [] if is_known else [Settings(series=self.key, task=task.recorded(), period=period)]

    def recorded_task(self) -> Task | None:
        """The settings that the journal has."""
        return Task.model_validate(keys_in(self.state.settings.task)) if self.state.settings else None

    @property
    def relabellings(self) -> list[tuple[Relabelling, Arrival]]:
        """The series' changes of labels, oldest first."""
        changes = ((arrival.entry, arrival) for arrival in self.state.arrivals)
        return [(Relabelling.parse(e.change.encode(), e.id), own) for e, own in changes if not isinstance(e, Batch)]

    @property
    def changes(self) -> LabelMap:
        """What has become of its labels."""
        return label_map_of(change for change, arrival in self.relabellings if arrival.status == "accepted")

    @property
    def kept(self) -> KeptRows:
        """The rows of all its batches."""
        self._kept.read([arrival.entry.id for arrival in self.state.arrivals if isinstance(arrival.entry, Batch)])
        return self._kept

    def table(self, counts: Callable[[Arrival], bool] = lambda _: True) -> DataFrame:
        """The latest state of each row over the accepted batches, or over some of those."""
        table = self.kept.table([a.entry.id for a in self.state.arrivals if a.status == "accepted" and counts(a)])
        return table[~are_forgotten(table, self.state.forgotten)]

    def rows(self, reach: int | None = None, by_project: bool = False) -> Rows:
        """The rows as they are now, or those of the batches that were accepted at an entry too, or a project's own."""

        def counts(arrival: Arrival) -> bool:
            is_other = by_project and isinstance(arrival.entry, Batch) and arrival.entry.command != "project"
            return not is_other and (reach is None or arrival.was_accepted(reach))

        state = self.state
        stamp = (reach, by_project, len(state.arrivals), state.last_decision, len(state.forgotten), id(self.task))
        if stamp not in self._rows:
            folder = self.folder / f"splits-{len(self._rows)}"
            self._rows[stamp] = Rows(self.table(counts), self.task, self.changes, folder)
        return self._rows[stamp]

    def trainer(self, rows: Rows) -> Trainer:
        """A trainer on some of the kept rows."""
        task = self.task
        counts = Summary.of(rows.used, self.kind.cleaner).labels
        spec = task.spec(labels_found(task, counts, rows.changes, self.head_labels(), task.name))
        return Trainer(
            task,
            spec,
            self.base_folder,
            rows.splits,
            self.scratch,
            self.drafts,
            watcher=partial(live, self.backend, task, self.scratch),
            changes=rows.changes,
            resident=self.scorer.unloaded,
        )

    def head_labels(self) -> list[str]:
        """The labels of the series' newest vector."""
        return list(spec_of(self.drafts.open(self.current.newest.vector)).labels) if self.current else []

    def served_scorer(self) -> SeriesScorer:
        """What scores the series' current vectors."""
        return replace(registered(self.backend, self.query), scorer=self.scorer)

    @cached_property
    def base_folder(self) -> Path:
        """The folder of the series' base. It comes from the registry itself, unless that has lost it."""
        base = self.folder / "base"
        if not base.exists() and self.key.base in self.history.index.objects:
            write_stored_base(self.backend.objects.open(self.key.base), self.task.base, base)
        elif not base.exists():
            fetch_base(self.task.base, base, link=True)
            if self.drafts.base_in(base).manifest.id != self.key.base:
                raise InputError(
                    f"{self.task.base.model} no longer has the weights that {self.key.task} was trained on."
                )
        return base

    def version_of(self, entry: Trained) -> Version | None:
        """The registry's version for an entry: its current form, or else the exact one."""
        forms = [v for v in self.own.slots.get((self.key, entry.period), ()) if v.exact == entry.vector]
        return max(forms, key=lambda version: version.current, default=None)

    def name(self, entry: Trained) -> str:
        """How a command names a version."""
        return str(((version := self.version_of(entry)) and version.number) or entry.vector[:12])

    def alerts(self) -> Sequence[Alert]:
        """All that needs a person."""
        return [
            *alerts_of(self.state, self, self.named, self.name),
            *silence(self.state, self.named, datetime.now(UTC)),
        ]

    def has(self, version: Trained) -> bool:
        """See `Facts`, as for the methods below."""
        return bool((found := self.version_of(version)) and found.absent != "freed")

    def has_present_settings(self, version: Trained) -> bool:
        found = self.version_of(version)
        return not found or recorded_task(found, self.backend.objects).recipe() == self.task.recipe()

    def difference(self, period: str, version: Trained | None) -> Difference:
        found = self.version_of(version) if version and version.reach else None
        return self.rows().difference(period, self.records.get(found) if found else None)

    def least_changes(self, period: str) -> int:
        return max(self.task.data.least_rows, round(_WORTH_TRAINING * len(self.rows().of(period))))

    def shortfall(self, period: str, reach: int | None, to_judge: bool) -> int:
        rows = self.rows(reach)
        own = rows.of(period)
        least = 1 if period in self.state.call.exact else self.task.data.least_rows
        past = [v.period for v in self.current if v.span.end <= Period.parse(period).start][-RECENT_PERIODS:]
        held_out = sum(int((rows.of(each)["split"] != "train").sum()) for each in (period, *past))
        if to_judge and self.current and held_out < LEAST_TO_COMPARE:
            least = max(least, min(len(own) + 5 * (LEAST_TO_COMPARE - held_out), 10 * LEAST_TO_COMPARE))
        return max(least - len(own), 0 if (own["split"] == "train").any() else 1)
