"""A registered series, and the data to measure it on."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from pipelines.data.rows import Reader, label_key
from pipelines.data.samples import Sample, read_split
from pipelines.data.split import split
from pipelines.params import Data, MaxRows
from pipelines.project import Project
from pipelines.scoring import Scorer
from pipelines.study import Study, alone
from pipelines.tracking import Tracker
from registry import planner
from registry.api import Registry
from registry.documents import digest
from registry.errors import InputError, some, warn
from registry.evidence import Evidence
from registry.manifest import TaskSpec
from registry.period import Period
from registry.query import Query
from registry.store.s3 import cache_folder
from registry.tasks import Row, kind
from registry.vector import Version


class Subject:
    def __init__(self, registry: Registry, query: Query) -> None:
        registry._location.check_writable()
        self.registry, self.index = registry, registry._location.read().index
        self.choices = planner.choices_for(replace(query, period=query.period or Period.parse(2000)), self.index)
        self.series, self.project = self.choices.vectors[0].series, Project()
        inside = (self.project.root / "params.yaml").is_file()
        tasks = self.project.params.tasks if inside else {}
        self.entries = [e for e, t in tasks.items() if (t.domain, t.name) == (self.series.domain, self.series.task)]
        self.scorer = Scorer(registry._shelf, self.project.scores if inside else cache_folder() / "scores")
        precision = tasks[self.entries[0]].evaluation.precision if self.entries else "fp32"
        bare = Study(self.choices.vectors, self.choices.lm, TaskSpec(kind="lm"), self.scorer, _no_sample, precision)
        self.bare = replace(bare, spec=spec_of(bare, self.choices.vectors[-1]))
        """The series without data."""

    def study(self, data: Data | None, rows: int) -> tuple[Study, list[Version]]:
        """With the vectors whose periods have data."""
        samples = self._from_file(data, rows) if data else self._from_project(rows)
        if without := [v.period for v in self.bare.vectors if (v.period, "test") not in samples]:
            warn(f"There is no data for {some(without)}, so these are not hidden.")
        study = replace(self.bare, sample=cache(lambda period, part: Sample(samples[period, part])))
        return study, [version for version in study.vectors if version.period not in without]

    def rows_of(self, period: Period, data: Data, most: int) -> Sequence[Row]:
        """Distinct texts of that period, in random order. If any has its answer, only those that do."""
        answer = kind(self.bare.spec.kind).ANSWER
        named = answer is not None and getattr(data.columns, answer) != answer
        fields = [answer] if answer else []
        reader = Reader(data, fields if named else [], [] if named else fields, self._labels())
        found = list(reader.rows(period))
        dates = reader.dates.periods()
        rows = {row.fields["text"]: row.fields for row in found if period.contains(dates[row.date])}
        reader.dropped.add(f"a date outside {period}, or a repeated text", count=len(found) - len(rows))
        if labelled := {text: row for text, row in rows.items() if answer in row}:
            reader.dropped.add(f"no {answer}", count=len(rows) - len(labelled))
        reader.dropped.report()
        return sorted((labelled or rows).values(), key=digest)[:most]

    def recorded(self) -> list[Evidence]:
        """What still holds, newest first."""
        held = [e for e in self.registry._evidence(self.index, self.series) if not planner.lapsed(e, self.index)]
        return sorted(held, key=lambda evidence: evidence.created, reverse=True)

    def record(self, findings: Iterable[Evidence]) -> None:
        listed = list(findings)
        self.registry._record(listed)
        tracker = Tracker(self.registry._location)
        for evidence in listed:
            metrics = dict(zip(("gain", "gain_low", "gain_high"), (evidence.gain, *evidence.interval), strict=True))
            name = f"tune {evidence.period}" if evidence.period else f"backtest {evidence.scope}"
            with TemporaryDirectory() as folder:
                (path := Path(folder) / "evidence.json").write_bytes(evidence.to_bytes())
                tracker.log_file(f"{self.series.domain}.{self.series.task}", evidence.id, name, path, metrics)

    def _labels(self) -> dict[str, str]:
        """The vector's own, and those that the project maps to them."""
        own = {label: label for label in self.bare.spec.labels}
        mapped = (pair for entry in self.entries for pair in self.project.task(entry).labels.items())
        return {raw: word for raw, word in mapped if label_key(word) in map(label_key, own)} | own

    def _from_project(self, rows: int) -> dict[tuple[str, str], Sequence[Row]]:
        if not self.entries:
            raise InputError(f"No params.yaml here trains {self.choices.vectors[0].name}. Give dated data with --data.")
        return {
            (period.name, part): read_split(self.project.splits(entry), period.name, part, rows).rows
            for entry in self.entries
            for period in self.project.task(entry).all_periods
            for part in ("validation", "test")
        }

    def _from_file(self, data: Data, rows: int) -> dict[tuple[str, str], Sequence[Row]]:
        """Nothing is trained here, so each period's rows are halved: one part to choose on, one to confirm on."""
        answer = kind(self.bare.spec.kind).ANSWER
        capped = data.model_copy(update={"max_rows": MaxRows(train=2 * rows, validation=rows, test=rows)})
        samples: dict[tuple[str, str], Sequence[Row]] = {}
        with TemporaryDirectory() as folder:
            reader = Reader(capped, [answer] if answer else [], labels=self._labels())
            for period, counts in split(
                reader, [v.span for v in self.bare.vectors], Path(folder), thin=False
            ).counts.items():
                parts = (read_split(Path(folder), period, part).rows for part, count in counts.items() if count)
                pool = [row for part in parts for row in part][: 2 * rows]
                if len(pool) > 1:
                    samples |= {(period, "validation"): pool[::2], (period, "test"): pool[1::2]}
        return samples


def spec_of(study: Study, version: Version) -> TaskSpec:
    if spec := study.scorer.objects.open(version.vector).manifest.task:
        return spec
    from registry.tasks.loading import spec_for

    return spec_for(study.scorer.runner(study.plan(alone(version))), None)


def _no_sample(period: str, part: str) -> Sample:
    raise InputError(f"There is no {part} data for {period}.")
