"""A series with its data: what evaluation, the experiments, backtests and tuning work on."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from pipelines.data.samples import Sample, Splits
from pipelines.project.layout import Project
from pipelines.project.params import Evaluation, Precision, Task
from pipelines.scoring.matrix import Cell, Matrix
from pipelines.scoring.scorer import Scorer, Trial
from pipelines.training.trainer import Trainer
from registry.errors import WeightsError
from registry.interface import Array, Drafts, geometry, merge_of
from registry.planning.rules import term
from registry.tasks import Kind, Metric, kind
from registry.tasks.bootstrap import Draws, Estimate, resampled, score
from registry.tasks.score import answers_in, commonest_score
from registry.values.manifest import TaskSpec
from registry.values.period import Period
from registry.values.plan import Plan, Term
from registry.values.timeline import Timeline
from registry.values.version import Version

if TYPE_CHECKING:
    from registry.tasks.runner import Runner

Terms = Sequence[Term]


@dataclass(frozen=True)
class Study:
    """A series' vectors and data, and the means to score any sum of the first on any part of the second."""

    vectors: Timeline
    lm: Timeline
    """The language-modelling vectors of the same domain and base."""
    spec: TaskSpec
    scorer: Scorer
    splits: Splits
    periods: Sequence[Period]
    """Those that have test rows."""
    task: Task | None = None
    """How it was trained. That of imported vectors is not known."""
    variants: Mapping[str, Sequence[Version]] = field(default_factory=dict)

    @staticmethod
    def of(project: Project, entry: str, scorer: Scorer | None = None, with_lm: bool = False) -> "Study":
        """One of a project's tasks, read from its outputs."""
        scorer, task = scorer or Scorer(Drafts(), project.scores), project.task(entry)
        drafts = scorer.objects

        def read(entry: str, names: Iterable[str]) -> dict[str, list[Version]]:
            trainer = Trainer.of(project, entry, drafts)
            return {name: trainer.read(project.vectors(entry) / name).versions for name in names}

        own = read(entry, (*task.periods, *task.variants))
        language = [read(e, project.task(e).periods) for e in project.params.language_models(entry) if with_lm]
        return Study(
            vectors=Timeline.of(own[period][0] for period in task.periods),
            lm=Timeline.of(versions[0] for found in language for versions in found.values()),
            spec=project.spec(entry),
            scorer=scorer,
            splits=Splits(project.splits(entry), {"validation": task.evaluation.rows}),
            periods=task.all_periods,
            task=task,
            variants={name: own[name] for name in task.variants},
        )

    @property
    def kind(self) -> Kind:
        """Its kind of task."""
        return kind(self.spec.kind)

    @property
    def metric(self) -> Metric:
        """What its scores measure."""
        return self.kind.METRIC

    @property
    def evaluation(self) -> Evaluation:
        """How it is scored and swept."""
        return self.task.evaluation if self.task else Evaluation()

    @cached_property
    def precision(self) -> Precision:
        """The precision that it is scored in on this machine."""
        if self.evaluation.precision != "auto":
            return self.evaluation.precision
        from pipelines.training.precision import actual

        return actual("auto")

    def sample(self, period: str, split: str) -> Sample:
        """The rows of one period's split."""
        return self.splits.sample(period, split)

    def plan(self, terms: Terms) -> Plan:
        """A plan of this series with these terms."""
        first = self.vectors[0]
        names = first.model_dump(include={"domain", "task", "period", "base"})
        return Plan(**names, method="fitted", terms=tuple(terms))

    def runner(self, terms: Terms) -> "Runner":
        """The loaded model, switched to these terms."""
        return self.scorer.runner(self.plan(terms), self.precision)

    def can_build(self, terms: Terms) -> bool:
        """Whether these terms give a model. An imported head, for one, cannot be scaled."""
        try:
            merge_of(self.plan(terms), self.scorer.objects, fetch=False)
        except WeightsError:
            return False
        return True

    def counts(self, pairs: Iterable[tuple[Terms, Sample]]) -> list[Array]:
        """For each model and sample, the counts of each row."""
        return self.scorer.counts([Trial(self.plan(terms), self.spec, rows, self.precision) for terms, rows in pairs])

    def scores(self, pairs: Iterable[tuple[Terms, Sample]]) -> list[float]:
        """The score of each model on its sample."""
        return [float(score(self.kind, counts.sum(0))) for counts in self.counts(pairs)]

    def draws(self, pairs: Iterable[tuple[Terms, Sample]]) -> list[Draws]:
        """The score of each model on its sample, with its bootstrap."""
        listed = list(pairs)
        return [
            resampled(self.kind, counts, sample.id)
            for counts, (_, sample) in zip(self.counts(listed), listed, strict=True)
        ]

    def gram(self, versions: Sequence[Version]) -> dict[str, Array]:
        """For each changed tensor, the inner products of these vectors."""
        return geometry.gram([self.scorer.objects.open(version.vector) for version in versions])

    def cosines(self, versions: Sequence[Version]) -> Array:
        """The cosine of each pair of these vectors."""
        return geometry.cosines(geometry.total(self.gram(versions).values(), len(versions)))

    def matrix(self, pairs: Sequence[tuple[Version, Period]] | None = None) -> Matrix:
        """These vectors on these periods' test splits. By default, every vector on every period, with their cosines."""
        places = {} if pairs else {version.span: number for number, version in enumerate(self.vectors)}
        similar = self.cosines(self.vectors) if places else np.zeros(0)
        pairs = pairs or [(version, period) for version in self.vectors for period in self.periods]
        trials = [(alone(version), self.sample(period.name, "test")) for version, period in pairs]
        cells: dict[tuple[Period, ...], Cell] = {}
        for (version, period), (_, sample), counts in zip(pairs, trials, self.counts(trials), strict=True):
            cell = Cell(*Estimate.of(resampled(self.kind, counts, sample.id)))
            if period in places:
                cell = cell._replace(cosine=float(similar[places[version.span], places[period]]))
            if self.spec.kind == "classification":
                cell = cell._replace(commonest_label=commonest_score(counts), distinct_answers=answers_in(counts))
            cells[version.span, period] = cell
        return Matrix.of(*self.metric, cells)


def alone(version: Version) -> Terms:
    """The terms of one vector as it is."""
    return (term(version, 1),)
