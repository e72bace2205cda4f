"""One task's finetunes: which there are to do, in what order, and the vectors that they give."""

import math
import shutil
import subprocess
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from datetime import timedelta
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from pipelines.data.samples import Splits
from pipelines.project.bases import ORIGIN
from pipelines.project.layout import Project
from pipelines.project.migration import digest_of_files, is_earlier_result
from pipelines.project.params import RESEEDED, Task
from pipelines.project.splitting import ROWS_FOR_A_CLASS
from pipelines.training.head_rows import MOST_PERIODS, RECENT_PERIODS, ROWS_FOR_EACH_LABEL, HeadRows, head_rows
from pipelines.training.jobs import RECORD, Job, Run, read_run
from registry.data.file_names import SPLITS
from registry.operations.add import base_name_of
from registry.store.files import file_digest, read_json
from registry.tasks import kind
from registry.tasks.base import Row
from registry.values.display import LEAST_TO_COMPARE
from registry.values.documents import digest
from registry.values.labels import LabelMap, label_key, same_label
from registry.values.lineage import Lineage
from registry.values.manifest import TaskSpec
from registry.values.period import Period
from registry.values.timeline import Timeline
from registry.values.version import Version
from registry.weights.architecture import LOADING
from registry.weights.ingest.draft import Draft, Drafts, draft_vector
from registry.weights.merge.heads import labels_of

if TYPE_CHECKING:
    from registry.weights.merge.resident import Resident

Watcher = Callable[[], AbstractContextManager[Callable[[Run], None]]]
"""Gives, for each finetune, the function that is shown the run's record after every step."""


_ENOUGH_ROWS = 2000
"""A period with this many rows is never thin, however many the others have."""


class Finetune(NamedTuple):
    """A finished job."""

    run: Run
    versions: list[Version]
    """The job's versions, in order of time. Only the online run has more than one."""


@dataclass
class Trainer:
    """Trains a task, and reads the results as vectors where they lie. It needs no registry."""

    task: Task
    spec: TaskSpec
    """The task with every known label. A job has only the labels of its own rows and of its parent."""
    base_folder: Path
    splits: Splits
    scratch: Path
    """Where unfinished work is kept, for a later call to take up."""
    drafts: Drafts = field(default_factory=Drafts)
    git_commit: str | None = None
    watcher: Watcher = lambda: nullcontext(lambda _: None)
    outputs: Sequence[Path] = ()
    """A project's folders of finished results. New ones go into the first."""
    changes: LabelMap = field(default_factory=LabelMap)
    """What has become of the series' labels."""
    resident: Callable[[], "Resident"] = field(default_factory=lambda: cache(_new_resident))
    """Gives the place on the device where the base is kept from one finetune to the next."""

    @staticmethod
    def of(project: Project, entry: str, drafts: Drafts | None = None) -> "Trainer":
        """The trainer of one of a project's tasks."""
        return Trainer(
            project.task_with_defaults(entry),
            project.spec(entry),
            project.base_of(entry),
            Splits(project.splits(entry)),
            project.scratch,
            drafts or Drafts(),
            _commit(project.root),
            outputs=(project.vectors(entry), project.earlier_vectors(entry)),
        )

    @cached_property
    def base(self) -> Draft:
        """The base, hashed."""
        return self.drafts.base_in(self.base_folder)

    def job(
        self,
        name: str,
        periods: Sequence[str] = (),
        after: Iterable[Version] = (),
        own: Version | None = None,
        skipped_by_head: Collection[str] = (),
    ) -> Job:
        """The finetune of a period or a variant; or under any other name, one on these periods' data.

        It starts from the period's `own` vector if that is given, or else from the last of the vectors `after` that
        ends before its data begins, or else from the base. Its head learns from the periods of those vectors, unless
        they are `skipped_by_head`.
        """
        training = self.task.training
        data = sorted(map(Period.parse, periods or (self.task.periods if name in self.task.variants else [name])))
        earlier = Timeline.of(version for version in after if version.span.end <= data[0].start)
        start = own or (earlier.newest if earlier else None)
        past = [version.period for version in earlier[-MOST_PERIODS:] if self.splits.has(version.period, "train")]
        rows = [row for period in data for row in self.splits.rows(period.name, "train")]
        labels = self._labels([period.name for period in data], past, start)
        absent = {} if own else self.absent_labels(rows, past, labels)
        replayed = past[-RECENT_PERIODS:] if absent else []
        if training.replay and not own:
            replayed = past

        usual_rows = max((min(rows_of(version), _ENOUGH_ROWS) for version in earlier[-4:]), default=0)
        total_rows = len(rows) + (rows_of(own) if own else 0)
        lineage = Lineage(rows=total_rows, label_rows=self._label_rows(rows, labels, own)).to_dict()
        thin_scale = 1.0
        if total_rows < usual_rows / 2:
            thin_scale = round(math.sqrt(total_rows / usual_rows), 3)
            lineage |= Lineage(lr_scale=thin_scale).to_dict()
        if own:
            lineage |= Lineage(amended=True, follows=own.link).to_dict()

        head = None
        if not own and name != "online" and (most := training.head_rows_for(len(rows))):
            head = self._head_rows(data, earlier, labels, most, skipped_by_head)
        last_day = max(period.end for period in data) - timedelta(days=1)
        is_one_period = len(data) == 1 and name not in self.task.variants
        epochs = training.epochs_for(max(total_rows, usual_rows))
        return Job(
            name=name,
            period=data[0].name if is_one_period else Period.parse(f"{data[0].start.year}-{last_day.year}").name,
            spec=self.spec.model_copy(update={"labels": labels}),
            training=training.model_copy(update={"epochs": epochs, "min_steps": 0}),
            base=self._origin,
            data={period.name: file_digest(self.splits.path(period.name, "train")) for period in data},
            parent=start.vector if start else None,
            earlier=tuple(replayed),
            absent=absent,
            changes=self.changes,
            lr_scale=round(thin_scale * math.sqrt(len(rows) / max(total_rows, 1)), 3),
            from_own_vector=bool(own),
            head=head,
            lineage=lineage,
        )

    def make(self, name: str, run: Callable[[Job], Finetune]) -> None:
        """Have `run` do the finetunes of a variant, or of a period that starts from the base."""
        if name != RESEEDED:
            run(self.job(name))
            return
        training = self.task.training.model_copy(update={"seed": self.task.training.seed + 1})
        other = replace(self, task=self.task.model_copy(update={"training": training}))
        chain: list[Version] = []
        for own in self.task.jobs(name):
            job = other.job(own.partition("/")[2], after=chain if self.task.chained else ())
            chain += run(job.model_copy(update={"name": own})).versions

    def made(self, name: str) -> list[Finetune]:
        """The finished jobs of a project's period or variant."""
        return [self.read(self.outputs[0] / own) for own in self.task.jobs(name)]

    def _label_rows(self, rows: Sequence[Row], labels: Sequence[str], own: Version | None) -> dict[str, int]:
        """How many rows of each label a job's vector will have learnt from."""
        counts = kind(self.spec.kind).label_counts(rows)
        if own:
            for label, count in own.origin.label_rows.items():
                counts[same_label(self.changes.name(label))] += count
        return {label: counts[same_label(label)] for label in labels}

    def absent_labels(self, rows: Sequence[Row], past: Sequence[str], labels: Sequence[str]) -> dict[str, int]:
        """The labels that some rows lack and that were common in the last `past` periods, with the shortfall."""
        task_kind = kind(self.spec.kind)
        before = [row for period in past[-RECENT_PERIODS:] for row in self.splits.rows(period, "train")]
        usual = task_kind.label_counts(before)
        own = task_kind.label_counts(rows)
        expected = {key: usual[key] * len(rows) / len(before) for key in map(same_label, labels) if usual[key] >= 20}
        return {key: round(count) - own[key] for key, count in expected.items() if count >= 5 and own[key] < count / 10}

    def _head_rows(
        self,
        own: Sequence[Period],
        earlier: Timeline,
        labels: Sequence[str],
        most: int,
        skipped_by_head: Collection[str],
    ) -> HeadRows | None:
        """The rows for a job's head. It is not refitted if it would forget a label whose rows are not in hand."""
        task_kind = kind(self.spec.kind)
        periods = [period.name for period in reversed(own)]
        in_hand = task_kind.label_counts(row for period in periods for row in self.splits.rows(period, "train"))
        total = sum(len(self.splits.rows(period, "train")) for period in periods)
        learnt = Counter[str]()
        for version in reversed(earlier):
            counts = self._learnt_labels(version)
            learnt += counts
            is_needed = total < most or any(in_hand[label] < ROWS_FOR_EACH_LABEL for label in counts)
            if is_needed and version.period not in skipped_by_head:
                periods.append(version.period)
                rows = self.splits.rows(version.period, "train")
                in_hand += task_kind.label_counts(rows)
                total += len(rows)
        if any(in_hand[key] < min(learnt[key], ROWS_FOR_EACH_LABEL) // 2 for key in map(same_label, labels)):
            return None
        return head_rows(task_kind, self.splits, periods, labels, most)

    def _learnt_labels(self, version: Version) -> Counter[str]:
        """How many rows of each label a vector has learnt from. An imported one is taken to have had enough."""
        recorded = version.origin.label_rows or dict.fromkeys(
            labels_of(self.drafts.open(version.vector).manifest), _ENOUGH_ROWS
        )
        counts = Counter[str]()
        for label, count in recorded.items():
            counts[same_label(self.changes.name(label))] += count
        return +counts

    def _labels(self, periods: Sequence[str], past: Sequence[str], start: Version | None) -> tuple[str, ...]:
        """A head has the labels of its start and of its own rows, so that a later label changes no earlier job."""
        if self.task.labels or not self.spec.labels:
            return self.spec.labels
        task_kind = kind(self.spec.kind)
        own = task_kind.label_counts(row for period in periods for row in self.splits.rows(period, *SPLITS))
        counts = own + task_kind.label_counts(row for period in past for row in self.splits.rows(period, *SPLITS))
        common = [x for x in self.spec.labels if same_label(x) in own and counts[same_label(x)] >= ROWS_FOR_A_CLASS]
        inherited = labels_of(self.drafts.open(start.vector).manifest) if start else ()
        labels = self.changes.present([*inherited, *common])
        return tuple(sorted(labels, key=label_key)) if len(labels) > 1 else self.spec.labels

    def finish(self, job: Job) -> Finetune:
        """A job's vectors, trained unless they exist. In a project, they then lie among its outputs."""
        result = self.finished(job) or self.train(job)
        if self.outputs and result != (output := self.outputs[0] / job.name):
            output.parent.mkdir(parents=True, exist_ok=True)
            shutil.rmtree(output, ignore_errors=True)
            result = Path(shutil.move(result, output))
            self.discard(job)
        return self.read(result)

    def finished(self, job: Job) -> Path | None:
        """The folder among the outputs that has a job's result."""
        for folder in (outputs / job.name for outputs in self.outputs if (outputs / job.name / RECORD).exists()):
            run = read_run(folder)
            if run.key == job.key or (run.data_hash == job.data_hash and self._is_earlier_result(run, job)):
                return folder
        return None

    def _is_earlier_result(self, run: Run, job: Job) -> bool:
        """Whether an earlier release did this job, under the key that it had then."""
        if is_earlier_result(run.parameters, job.parameters):
            return True
        head = job.head
        if head and len(head.validation) < LEAST_TO_COMPARE:
            head = head.model_copy(update={"validation": []})
        return not run.precision and run.key == job.model_copy(update={"base": self._earlier_origin, "head": head}).key

    @cached_property
    def _earlier_origin(self) -> dict[str, str | None]:
        return self._origin | {"files": digest_of_files(self.base_folder)}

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
            from pipelines.training.models import ResidentBase

            parent = self.drafts.open(job.parent) if job.parent else None
            base = ResidentBase(self.base, self.resident())
            with self.watcher() as watch:
                work = self.result(job).parent
                launch.run(job, base, self.splits.folder, work, self.git_commit, watch, parent)
        return self.result(job)

    def discard(self, job: Job | Run) -> None:
        """Delete what a job left in the scratch folder."""
        shutil.rmtree(self.result(job).parent, ignore_errors=True)

    def read(self, folder: Path) -> Finetune:
        """A finished job's vectors."""
        run = read_run(folder)
        task = self.task
        made = run.name.partition("/")[0]
        versions = []
        facts = run.model_dump(include={"data_hash", "git_commit", "parameters", "examples", "seconds"})
        facts |= run.model_dump(include={"parent"}, exclude_none=True)
        spec = self.spec.model_copy(update={"labels": tuple(run.parameters.get("labels", self.spec.labels))})
        for period, checkpoint in run.checkpoints.items():
            with LOADING:
                draft = self.drafts.keep(draft_vector(folder / checkpoint, self.base, spec))
            versions.append(
                Version(
                    domain=task.domain,
                    task=task.name,
                    variant=made if made in task.variants else None,
                    base=self.base.manifest.id,
                    base_name=base_name_of(task.base.model),
                    period=period,
                    vector=draft.manifest.id,
                    lineage=Lineage(**facts, **run.lineage, job=run.key, settings=task.recorded()).to_dict(),
                )
            )
        return Finetune(run, sorted(versions, key=lambda version: version.span))

    @cached_property
    def _origin(self) -> dict[str, str | None]:
        manifest = self.base.manifest
        files = [manifest.id, {name: file.sha256 for name, file in manifest.files.items()}]
        origin = read_json(self.base_folder / ORIGIN)
        return {"model": origin["model"], "revision": origin["revision"], "files": digest(files)}


def rows_of(version: Version) -> int:
    """How many rows a vector has learnt from. An imported one is taken to have had enough."""
    origin = version.origin
    return origin.rows or (origin.examples or 0) // origin.parameters.get("epochs", 1) or _ENOUGH_ROWS


def _new_resident() -> "Resident":
    from registry.weights.merge.resident import Resident

    return Resident()


def _commit(root: Path) -> str | None:
    if not shutil.which("git"):
        return None
    command = ["git", "rev-parse", "--verify", "--quiet", "HEAD"]
    return subprocess.run(command, cwd=root, capture_output=True, text=True, check=False).stdout.strip() or None
