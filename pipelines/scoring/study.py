"""A series with its splits: what evaluation, the experiments and backtests work on."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from pipelines.data.samples import Sample, Splits
from pipelines.project.layout import Project
from pipelines.project.params import RESEEDED
from pipelines.scoring.baselines import Baselines, closest
from pipelines.scoring.matrix import Cell, Matrix
from pipelines.scoring.scorer import Scorer
from pipelines.scoring.series import SeriesScorer, Terms, alone
from pipelines.training.trainer import Trainer
from registry.api import backend_of
from registry.tasks import kind
from registry.tasks.bootstrap import Estimate, resampled, score
from registry.tasks.labelled import Labelled, distinct_answers
from registry.values.lineage import Lineage
from registry.values.period import Period
from registry.values.timeline import Timeline
from registry.values.version import Version
from registry.weights.ingest.draft import Drafts

_FROZEN_ROWS = 4000
"""Outside a backtest, the frozen base reads no more than this, so that the comparison costs less than the training."""


@dataclass(frozen=True)
class Study(SeriesScorer):
    """A series that can be scored on its own periods' splits."""

    splits: Splits
    periods: Sequence[Period]
    """The periods that have test rows."""
    variants: Mapping[str, Sequence[Version]] = field(default_factory=dict)

    @staticmethod
    def of(project: Project, entry: str, scorer: Scorer | None = None, with_lm: bool = False) -> "Study":
        """One of a project's tasks, read from its outputs."""
        scorer = scorer or Scorer(Drafts(), project.scores)
        task = project.task_with_defaults(entry)
        drafts = scorer.objects

        def read(entry: str, names: Iterable[str]) -> dict[str, list[Version]]:
            trainer = Trainer.of(project, entry, drafts)
            return {name: [version for job in trainer.made(name) for version in job.versions] for name in names}

        own = read(entry, (*task.periods, *task.variants))
        language = [read(e, project.task(e).periods) for e in project.params.language_models(entry) if with_lm]
        vectors = Timeline.of(own[period][0] for period in task.periods)
        changes = backend_of(project.registry).label_changes(vectors[0].series)
        relabel = partial(kind(task.kind).relabelled, name=changes.served_name)
        return Study(
            vectors=vectors,
            changes=changes,
            lm=Timeline.of(versions[0] for found in language for versions in found.values()),
            spec=project.spec(entry),
            scorer=scorer,
            splits=Splits(project.splits(entry), {"validation": task.evaluation.rows}, relabel=relabel),
            periods=task.all_periods,
            task=task,
            variants={name: own[name] for name in task.variants},
        )

    def reseeded(self) -> "Study":
        """The same study on the vectors of the other seed."""
        return replace(self, vectors=Timeline.of(self.variants[RESEEDED]))

    def sample(self, period: str, split: str) -> Sample:
        """The rows of one period's split."""
        return self.splits.sample(period, split)

    def beside_baselines(self, terms: Terms, periods: Sequence[str], tested: str) -> Lineage:
        """What linear models score on one period's test split, and how far the best leads a classifier there.

        They are fitted to some periods' training rows, and to the validation rows of all but the tested period.
        """
        if not isinstance(self.kind, Labelled) or not periods:
            return Lineage()
        test = self.sample(tested, "test")
        whole = replace(self.splits, seen=None)
        train = closest(
            Sample(whole.rows(period, "train", *([] if period == tested else ["validation"])))
            for period in sorted(periods, key=Period.parse, reverse=True)
        )
        counts = Baselines(self).counts(train, test, _FROZEN_ROWS)
        if not (draws := {name: resampled(self.kind, own, test.id) for name, own in counts.items()}):
            return Lineage()
        (ours,) = self.draws([(terms, test)])
        lead = Estimate.of(max(draws.values(), key=lambda own: own[0]) - ours, len(test.rows))
        return Lineage(baselines={name: float(own[0]) for name, own in draws.items()}, baseline_lead=lead.interval)

    def matrix(self, pairs: Sequence[tuple[Version, Period]] | None = None) -> Matrix:
        """The scores of these vectors on these periods. By default, of every vector on every period, with cosines."""
        places = {} if pairs else {version.span: number for number, version in enumerate(self.vectors)}
        similar = self.cosines(self.vectors) if places else np.zeros(0)
        pairs = pairs or [(version, period) for version in self.vectors for period in self.periods]
        self.counts((alone(version), self.sample(period.name, "test")) for version, period in pairs)  # All at once.
        cells: dict[tuple[Period, ...], Cell] = {}
        for version, period in pairs:
            cell = self.cell(alone(version), period)
            if period in places:
                cell = cell._replace(cosine=float(similar[places[version.span], places[period]]))
            cells[version.span, period] = cell
        return Matrix.of(*self.metric, cells)

    def cell(self, terms: Terms, period: Period) -> Cell:
        """A model's score on a period's test split."""
        sample = self.sample(period.name, "test")
        (counts,) = self.counts([(terms, sample)])
        cell = Cell(*Estimate.of(resampled(self.kind, counts, sample.id), len(counts)), rows=len(counts))
        if not isinstance(self.kind, Labelled):
            return cell
        baseline = float(score(self.kind, self.kind.baseline_counts(counts).sum(0)))
        return cell._replace(commonest_label=baseline, distinct_answers=distinct_answers(counts))
