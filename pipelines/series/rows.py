"""A series' table as some of its batches make it: the rows that training uses, and how they differ from a version's."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from pandas import DataFrame
from xxhash import xxh3_64_intdigest

from pipelines.data.samples import Splits
from pipelines.data.split import assign_splits, write_period
from pipelines.data.table import hashed
from pipelines.project.params import Task
from pipelines.series.journal.steps import Difference
from pipelines.training.jobs import Job
from registry.data.kept import RecordHeader, RowRecord
from registry.data.sampling import text_hash
from registry.tasks import kind
from registry.values.labels import LabelMap, same_label
from registry.weights.tensor import Array


@dataclass
class Rows:
    """The latest state of each row, with the settings and labels that it is read by."""

    table: DataFrame
    task: Task
    changes: LabelMap
    folder: Path
    """Where the splits are written."""

    def __post_init__(self) -> None:
        self.kind = kind(self.task.kind)

    def label_key(self, label: str) -> str | None:
        """What is equal for all names and spellings of a label. One that is retired, or not listed, has none."""
        key = same_label(self.changes.name(label))
        return None if self.changes.is_retired(label) or (self._listed and key not in self._listed) else key

    def answered(self, rows: DataFrame, as_given: bool = False) -> DataFrame:
        """Rows with an `answer` to compare: their labels, or else a hash of their summary."""
        if self.kind.answer == "label":
            name = same_label if as_given else self.label_key
            return rows.assign(answer=self.kind.cleaner.renamed_column(rows["label"], name))
        return rows.assign(answer=[str(xxh3_64_intdigest(text.encode()) >> 32) for text in rows["summary"].tolist()])

    @cached_property
    def used(self) -> DataFrame:
        """The rows that training uses, each with its `split`, its `answer`, and its labels as they are called now."""
        rows = self.answered(self.table)
        rows = rows[rows["answer"] != ""]
        rows = rows.assign(label=self.kind.cleaner.renamed_column(rows["label"], self.changes.served_name))
        repeats = "keep" if self.task.data.repeats == "keep" else "correct"
        return assign_splits(rows, self.task.data.model_copy(update={"repeats": repeats}))

    def of(self, period: str) -> DataFrame:
        """One period's part of the used rows."""
        return self._by_period[period] if period in self._by_period else self.used[:0]

    @cached_property
    def splits(self) -> Splits:
        """The used rows as splits. A period's files are written when they are first asked for."""

        def write(period: str) -> None:
            rows = self.of(period)
            in_lower_case = self.kind.answer == "label" and not self.task.labels
            write_period(rows.assign(label=rows["answer"]) if in_lower_case else rows, self.folder / period)

        return Splits(self.folder, write=write)

    def record_of(self, period: str) -> RowRecord:
        """The record for a vector that is trained on a period's rows."""
        rows = self.of(period)
        return RowRecord(rows[["text_hash", "origin", "answer"]].assign(trained=rows["split"] == "train"))

    def record_of_job(self, job: Job, inherited: Array, splits: Splits) -> RowRecord:
        """The record of a job's vector: its period's rows, and the earlier ones that no ancestor has learnt from."""
        earlier = [row for period in job.earlier for row in splits.rows(period, "train")]
        earlier += [
            row for p, own in (job.head.by_period if job.head else {}).items() if p != job.period for row in own
        ]
        texts = {text_hash(row["text"]) for row in earlier}.difference(inherited.tolist())
        return self.record_of(job.period)._replace(header=RecordHeader(earlier_texts=tuple(sorted(texts))))

    def difference(self, period: str, record: RowRecord | None) -> Difference:
        """How a period's rows have changed since a record was made. Without one, all are new."""
        rows = self.of(period)
        if not record:
            return Difference(len(rows), matters=bool(len(rows)))
        had = record.rows
        if self.kind.answer == "label":
            had = had.assign(answer=self.kind.cleaner.renamed_column(had["answer"], self.label_key))
            had = had[had["answer"] != ""]
        now, then = (hashed(each[["text_hash", "answer"]]) for each in (rows, had))
        changed = rows[~now.isin(then)]
        corrected = int(changed["origin"].isin(had["origin"]).sum())
        lacking = had[had["trained"] & ~then.isin(now[rows["split"] == "train"])]
        deleted = len(lacking) and (~lacking["origin"].isin(self.table["origin"][self.table["period"] == period])).sum()
        matters = len(lacking) or (changed["split"] == "train").any()
        return Difference(len(changed) - corrected, corrected, int(deleted), bool(matters))

    @cached_property
    def _by_period(self) -> dict[str, DataFrame]:
        return dict(list(self.used.groupby("period")))

    @cached_property
    def _listed(self) -> set[str]:
        return {same_label(self.changes.name(label)) for label in self.task.labels}
