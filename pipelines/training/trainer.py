"""One task's finetunes: which there are to do, in what order, and the vectors that they give."""

import math
import shutil
import subprocess
import sys
import threading
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from pipelines.data.samples import Splits
from pipelines.project.bases import ORIGIN
from pipelines.project.layout import Project
from pipelines.project.params import Task
from pipelines.training.jobs import RECORD, Job, Run, read_run
from registry.files import file_digest, read_json
from registry.operations.add import base_name_of
from registry.tasks import kind
from registry.tasks.base import Row
from registry.values.documents import digest
from registry.values.labels import LabelMap, label_key, same_label
from registry.values.lineage import Lineage
from registry.values.manifest import TaskSpec
from registry.values.period import Period
from registry.values.timeline import Timeline
from registry.values.version import Version
from registry.weights.ingest.draft import Draft, Drafts, draft_base, draft_vector
from registry.weights.merge.heads import labels_of

Watcher = Callable[[], AbstractContextManager[Callable[[Run], None]]]
"""For each finetune, gives the function that is shown its record after every step."""


_READING = threading.Lock()
"""Reading a checkpoint changes settings that transformers keeps for the whole process."""
_ENOUGH_ROWS = 2000
"""A period with this many rows is never thin, however many the others have."""


class Finetune(NamedTuple):
    """A finished job."""

    run: Run | None
    """None if it is in a registry already."""
    versions: list[Version]
    """In order of time. Only the online run has more than one."""


@dataclass
class Trainer:
    """Trains a task, and reads the results as vectors where they lie. It needs no registry."""

    task: Task
    spec: TaskSpec
    """With every label that is known. A job has only those of its own rows and of its parent."""
    base_folder: Path
    splits: Path
    scratch: Path
    """Where unfinished work is kept, for a later call to take up."""
    drafts: Drafts = field(default_factory=Drafts)
    git_commit: str | None = None
    watcher: Watcher = lambda: nullcontext(lambda _: None)
    outputs: Path | None = None
    """A project's folder for the results."""
    changes: LabelMap = field(default_factory=LabelMap)
    """What has become of the series' labels."""

    @staticmethod
    def of(project: Project, entry: str, drafts: Drafts | None = None) -> "Trainer":
        """The trainer of one of a project's tasks."""
        folders = project.base_of(entry), project.splits(entry), project.scratch
        task, spec, commit = project.settled(entry), project.spec(entry), _commit(project.root)
        return Trainer(task, spec, *folders, drafts or Drafts(), commit, outputs=project.vectors(entry))

    @cached_property
    def base(self) -> Draft:
        """The base, hashed."""
        return self.drafts.keep(draft_base(self.base_folder))

    def all(self, train: Callable[[Job], Path] | None = None) -> dict[str, Finetune]:
        """Finish each period's job in order of time, then each variant's."""
        done: dict[str, Finetune] = {}
        earlier: list[Version] = []
        for period in sorted(map(Period.parse, self.task.periods)):
            done[period.name] = self.finish(self.job(period.name, after=earlier if self.task.chained else ()), train)
            earlier += done[period.name].versions
        return done | {name: self.finish(self.job(name), train) for name in self.task.variants}

    def job(
        self, name: str, periods: Sequence[str] = (), after: Iterable[Version] = (), amends: Version | None = None
    ) -> Job:
        """The finetune of a period or a variant; or under any other name, one on these periods' data.

        It starts from the version that it `amends`, or else from the last of the vectors `after` that ends before its
        data begins, or else from the base.
        """
        data = sorted(map(Period.parse, periods or (self.task.periods if name in self.task.variants else [name])))
        last_day = max(period.end for period in data) - timedelta(days=1)
        earlier = Timeline.of(version for version in after if version.span.end <= data[0].start)
        one_period, start = (
            len(data) == 1 and name not in self.task.variants,
            amends or (earlier.newest if earlier else None),
        )
        splits = Splits(self.splits)
        rows = [row for period in data for row in splits.rows(period.name, "train")]
        held_out = [row for period in data for row in splits.rows(period.name, "validation", "test")]
        labels = self._labels(self._label_rows([*rows, *held_out]), start)
        # A project of the first edition trains as it always has.
        usual = max((min(rows_of(v), _ENOUGH_ROWS) for v in earlier[-4:]), default=0) * (
            self.task.training.edition > 1 or not self.outputs
        )
        total, counts = len(rows) + (rows_of(amends) if amends else 0), self._label_rows(rows)
        for label, count in amends.origin.label_rows.items() if amends else ():
            counts[same_label(self.changes.name(label))] += count
        standing = Lineage(rows=total, label_rows={x: counts[same_label(x)] for x in labels}).to_dict()
        standing |= {"pace": round(math.sqrt(total / usual), 3)} if total < usual / 2 else {}
        standing |= {"amended": True, "follows": amends.link} if amends else {}
        return Job(
            name=name,
            period=data[0].name if one_period else Period.parse(f"{data[0].start.year}-{last_day.year}").name,
            spec=self.spec.model_copy(update={"labels": labels}),
            training=self.task.training.model_copy(update={"epochs": self.task.training.epochs_for(max(total, usual))}),
            base=self._origin,
            data={period.name: file_digest(self.splits / period.name / "train.jsonl") for period in data},
            parent=start.vector if start else None,
            earlier=tuple(
                v.period for v in earlier if v.period in self.task.periods and self.task.training.replay and not amends
            ),
            changes=self.changes,
            pace=round(standing.get("pace", 1) * math.sqrt(len(rows) / max(total, 1)), 3),
            amends=bool(amends),
            standing=standing,
        )

    def _label_rows(self, rows: Sequence[Row]) -> Counter[str]:
        labels_in = kind(self.spec.kind).cleaner.labels_in
        return Counter(same_label(label) for row in rows for label in labels_in(row.get("label", "")))

    def _labels(self, own: Collection[str], start: Version | None) -> tuple[str, ...]:
        """A head has the labels of its rows and of its start, so that a later label changes no earlier job."""
        if self.task.labels or not (self.task.chained or self.task.training.edition > 1):
            return self.spec.labels
        inherited = labels_of(self.drafts.open(start.vector).manifest) if start and self.spec.labels else ()
        labels = self.changes.present([*inherited, *(label for label in self.spec.labels if same_label(label) in own)])
        return tuple(sorted(labels, key=label_key)) if len(labels) > 1 else self.spec.labels

    def finish(self, job: Job, train: Callable[[Job], Path] | None = None) -> Finetune:
        """A job's vectors: those that exist, or else those of training it, here or with `train`."""
        return self.read(self.finished(job) or (train or self.deliver)(job))

    def finished(self, job: Job) -> Path | None:
        """The folder among the outputs that has this job's result. Its head may have labels that the rows lack."""
        if not (self.outputs and (run := self._output(job))):
            return None
        labels = run.parameters.get("labels", ())
        spare = not self.task.labels and set(job.spec.labels) < set(labels) <= set(self.spec.labels)
        return self.outputs / job.name if run.key == (job.with_labels(labels) if spare else job).key else None

    def deliver(self, job: Job) -> Path:
        """Train a job, saying why if it takes the place of another, and move its result among the outputs."""
        if old := self._output(job):
            print(f"Training {job.name} again: {_change(job, old)}.", file=sys.stderr)
        result = self.train(job)
        if self.outputs:
            self.outputs.mkdir(parents=True, exist_ok=True)
            shutil.rmtree(self.outputs / job.name, ignore_errors=True)
            result = Path(shutil.move(result, self.outputs / job.name))
            self.discard(job)
        return result

    def _output(self, job: Job) -> Run | None:
        return (
            read_run(self.outputs / job.name) if self.outputs and (self.outputs / job.name / RECORD).exists() else None
        )

    def result(self, job: Job | Run) -> Path:
        """The folder in which a job's result appears.

        DVC deletes a stage's outputs first, so it is not one of those.
        """
        return self.scratch / "training" / job.key / "result"

    def is_waiting(self, job: Job) -> bool:
        """Whether a job's result lies ready in the scratch folder."""
        return (self.result(job) / RECORD).exists()

    def train(self, job: Job) -> Path:
        """Do a job, unless an earlier call or Ray has, and return its result's folder."""
        if not self.is_waiting(job):
            from pipelines.training import launch

            parent = self.drafts.open(job.parent) if job.parent else None
            with self.watcher() as watch:
                launch.run(job, self.base_folder, self.splits, self.result(job).parent, self.git_commit, watch, parent)
        return self.result(job)

    def discard(self, job: Job | Run) -> None:
        """Delete what a job left in the scratch folder."""
        shutil.rmtree(self.result(job).parent, ignore_errors=True)

    def read(self, folder: Path) -> Finetune:
        """A finished job's vectors."""
        run, task, versions = read_run(folder), self.task, []
        facts = run.model_dump(include={"data_hash", "git_commit", "parameters", "examples", "seconds"})
        facts |= run.model_dump(include={"parent", "profile"}, exclude_none=True)
        spec = self.spec.model_copy(update={"labels": tuple(run.parameters.get("labels", self.spec.labels))})
        for period, checkpoint in run.checkpoints.items():
            with _READING:
                draft = self.drafts.keep(draft_vector(folder / checkpoint, self.base, spec))
            versions.append(
                Version(
                    domain=task.domain,
                    task=task.name,
                    variant=run.name if run.name in task.variants else None,
                    base=self.base.manifest.id,
                    base_name=base_name_of(task.base.model),
                    period=period,
                    vector=draft.manifest.id,
                    lineage=Lineage(**facts, **run.standing, job=run.key, settings=task.recorded()).to_dict(),
                )
            )
        return Finetune(run, sorted(versions, key=lambda version: version.span))

    @cached_property
    def _origin(self) -> dict[str, str | None]:
        files = {path.name: file_digest(path) for path in self.base_folder.iterdir()}
        return read_json(self.base_folder / ORIGIN) | {"files": digest(files)}


def rows_of(version: Version) -> int:
    """How many rows a vector has learnt from. An imported one is taken to have had enough."""
    origin = version.origin
    return origin.rows or (origin.examples or 0) // origin.parameters.get("epochs", 1) or _ENOUGH_ROWS


def _change(job: Job, old: Run) -> str:
    if job.parent != old.parent:
        return "the vector that it starts from has changed"
    same_data = job.data.get(job.name, old.data_hash) == old.data_hash
    return "its settings have changed" if same_data else "its data has changed"


def _commit(root: Path) -> str | None:
    if not shutil.which("git"):
        return None
    command = ["git", "rev-parse", "--verify", "--quiet", "HEAD"]
    return subprocess.run(command, cwd=root, capture_output=True, text=True, check=False).stdout.strip() or None
