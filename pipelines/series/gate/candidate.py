"""Measure a new vector, and put it to the gate."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import date
from functools import cached_property

import numpy as np

from pipelines.data.samples import Sample
from pipelines.scoring.matrix import Matrix
from pipelines.scoring.profile import profile_of
from pipelines.scoring.scorer import Scorer
from pipelines.scoring.series import Terms, alone
from pipelines.scoring.study import Study
from pipelines.series.gate import comparing as gate
from pipelines.series.gate.comparing import Verdict
from pipelines.training.head_rows import RECENT_PERIODS
from pipelines.training.trainer import Trainer
from registry.backend import Backend
from registry.data.history import History
from registry.planning.query import Query
from registry.tasks.labelled import Labelled
from registry.values.display import LEAST_TO_COMPARE
from registry.values.index import Index
from registry.values.lineage import Lineage
from registry.values.period import Period
from registry.values.plan import Plan
from registry.values.timeline import Timeline
from registry.values.version import Version


@dataclass
class Candidate:
    """A version that may go live, beside the registry as it stood before the version was trained."""

    version: Version
    backend: Backend
    trainer: Trainer
    scorer: Scorer
    history: History
    later: Sequence[Sample] = ()
    """Rows that were scored on arrival, and that it has not learnt from."""
    has_own_rows: bool = True
    """Whether the period's held-out rows count too. They may share the fault for which a version gave way."""

    @cached_property
    def study(self) -> Study:
        """The version with its splits, in which no held-out row is one that a compared model has learnt from."""
        so_far = [self.version, *(version for version in self._current if version.span <= self.version.span)]
        seen = np.append(self.history.seen(so_far), self.history.seen(self._current, by_later_heads=False))
        trainer = self.trainer
        return Study(
            vectors=Timeline([self.version]),
            lm=Timeline(),
            spec=trainer.spec,
            scorer=self.scorer,
            task=trainer.task,
            splits=replace(trainer.splits, seen=seen),
            periods=(),
            changes=trainer.changes,
            history=self.history,
        )

    def measured(self, baselines_from: Sequence[str] = ()) -> Lineage:
        """The version's score, flags and profile, and the scores of linear models that learn from these periods."""
        study = self.study
        version = self.version
        lineage = Lineage(metric=study.metric.name).to_dict()
        if isinstance(study.kind, Labelled) and (held_out := study.splits.held_out(version.period)):
            lineage["profile"] = profile_of(study, alone(version), held_out)
        # Late rows alone are no fair sample of a period, so they give its vector no score.
        if not version.origin.amended and study.splits.has(version.period, "test"):
            lineage |= scores_in(study.matrix([(version, version.span)]), version).to_dict()
            lineage["test_rows"] = len(study.sample(version.period, "test").rows)
            lineage |= study.beside_baselines(alone(version), baselines_from, version.period).to_dict()
        return Lineage.model_validate(lineage)

    def verdict(self, flags: Sequence[str]) -> Verdict:
        """Judge what would be served for its period, and for today."""
        version = self.version
        if not self._current:
            return Verdict(next(iter(flags), None))
        own = self._compared(version.span, version)
        # A flagged vector still takes over from one that does no better, or the series would be stuck in its past.
        if flags and own.gain and own.gain.value < 0:
            return own._replace(objection=flags[0])
        if own.objection or version.span.contains(today := Period.parse(date.today())):
            return own
        newest = self._timeline_with_it.newest
        in_hand = self.study.splits.has(newest.period, "test")
        return own._replace(objection=self._compared(today, newest if in_hand else version).objection)

    def beats(self, before: Index) -> str | None:
        """Why the version is not better beyond noise, on its test split, than what an index serves for its period."""
        if not self.study.splits.has(self.version.period, "test"):
            return "It has no test row that neither model was trained on: too few rows to tell."
        served = self.backend.serving(self.version, before)
        test = self.study.sample(self.version.period, "test")
        found = self.study.score(alone(self.version), test, served.terms if served else None)
        self.backend.tracker().log_gate(self.version, served, found)
        return None if found.wins else " ".join(found.notes())

    @property
    def _current(self) -> Timeline:
        return self.history.index.current(self.version.series)

    @cached_property
    def _index_with_it(self) -> Index:
        return self.history.index.with_versions([self.version.but(current=True, retired=False)])

    @property
    def _timeline_with_it(self) -> Timeline:
        return Timeline.of([self.version, *(v for v in self._current if v.period != self.version.period)])

    def _plan(self, period: Period, index: Index) -> Plan:
        planner = self.backend.planner(index, self.scorer.objects)
        series = self.version.series
        return planner.plan(Query(series.task, period, series.domain, series.base))

    def _terms_with_it(self, period: Period) -> Terms:
        return self._plan(period, self._index_with_it).terms

    def _compared(self, period: Period, rows_of: Version) -> Verdict:
        served = self._plan(period, self.history.index)
        new = self._terms_with_it(period)
        return Verdict() if new == served.terms else gate.compare(self.study, new, served, self._held_out(rows_of))

    def _held_out(self, version: Version) -> list[Sample]:
        """A period's held-out rows, and where those are few, some from the periods before."""
        splits = self.study.splits
        past = [v.period for v in self._current if v.span.end <= version.span.start][-RECENT_PERIODS:]
        if not self.has_own_rows and version is self.version:
            return list(self.later)
        own = [*splits.held_out(version.period), *self.later]
        if (count := sum(len(sample.rows) for sample in own)) >= LEAST_TO_COMPARE:
            return own
        earlier = [row for period in reversed(past) for sample in splits.held_out(period) for row in sample.rows]
        return [*own, Sample(earlier[: 3 * LEAST_TO_COMPARE - count])] if earlier else own


def scores_in(matrix: Matrix, version: Version) -> Lineage:
    """A version's row of a matrix of scores, and its flags."""
    cells = {tested.name: cell for (own, tested), cell in matrix.cells.items() if own == version.span}
    own = cells[version.period]
    return Lineage(
        metric=matrix.metric,
        scores={name: cell.score for name, cell in cells.items()},
        flags=matrix.flags(version.span),
        interval=(own.low, own.high) if own.low <= own.high else None,
    )
