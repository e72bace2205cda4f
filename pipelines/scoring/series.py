"""A series, and the means to score any sum of its vectors on any rows."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from pipelines.data.samples import Sample
from pipelines.project.params import Evaluation, Task
from pipelines.scoring.scorer import FloatTypes, Scorer, Trial
from registry.data.history import History
from registry.data.reader import Reader
from registry.data.sources import Source
from registry.data.tables.memory import Table
from registry.errors import WeightsError
from registry.planning.rules import term
from registry.resolved import merge_of, task_in
from registry.tasks import kind
from registry.tasks.base import Kind, Metric
from registry.tasks.bootstrap import Draws, resampled, score
from registry.tasks.labelled import Labelled
from registry.tasks.model import TaskModel
from registry.tasks.score import Score, score_of
from registry.values.labels import LabelMap
from registry.values.manifest import TaskSpec
from registry.values.plan import Plan, Term
from registry.values.timeline import Timeline
from registry.values.version import Version
from registry.weights import geometry
from registry.weights.tensor import Array

Terms = Sequence[Term]


@dataclass(frozen=True)
class SeriesScorer:
    """Scores sums of one series' vectors."""

    vectors: Timeline
    lm: Timeline
    """The language-modelling vectors of the same domain and base."""
    spec: TaskSpec
    scorer: Scorer
    task: Task | None
    """How the series was trained. For imported vectors, that is not known."""
    changes: LabelMap = field(default_factory=LabelMap, kw_only=True)
    """What has become of its labels."""
    history: History = field(default_factory=History, kw_only=True)

    @property
    def kind(self) -> Kind:
        """The series' kind of task."""
        return kind(self.spec.kind)

    @property
    def metric(self) -> Metric:
        """What the series' scores measure."""
        return self.kind.metric

    @property
    def evaluation(self) -> Evaluation:
        """How the series is scored and swept."""
        return self.task.evaluation if self.task else Evaluation()

    @property
    def types(self) -> FloatTypes:
        """The types that the series is scored in on this machine."""
        return self.scorer.types(self.vectors[0].base, self.evaluation.precision)

    def plan(self, terms: Terms) -> Plan:
        """A plan of this series with these terms."""
        first = self.vectors[0]
        names = first.model_dump(include={"domain", "task", "period", "base"})
        return Plan(**names, method="fitted", terms=tuple(terms)).relabelled(self.changes)

    def labels(self, terms: Terms) -> tuple[str, ...]:
        """The labels that these terms' model answers with."""
        return task_in(merge_of(self.plan(terms), self.scorer.objects, fetch=False)).labels if self.spec.labels else ()

    def source(self, table: Table, data: Mapping[str, Any] | None) -> Source:
        """A user's table, which is read as the series' earlier ones were."""
        recorded = self.task.data.model_dump() if self.task else {}
        return Source.inheriting(table, data, recorded)._replace(changes=self.changes)

    def reader(self, source: Source, optional: bool = False) -> Reader:
        """A reader of rows with their answers. With `optional`, a row without one is kept."""
        listed = self.task.label_map if self.task else {}
        return self.kind.reader(source, listed and {word: word for word in listed.values()} | listed, optional)

    @cached_property
    def seen(self) -> Array:
        """The hashes of the texts that any of its vectors, or of their ancestors, was trained on."""
        return self.history.seen(self.vectors)

    def model(self, terms: Terms) -> AbstractContextManager[TaskModel]:
        """A context with the loaded model, switched to these terms."""
        return self.scorer.model(self.plan(terms), self.types, self.spec)

    def logits(self, terms: Terms, sample: Sample) -> Array:
        """A classifier's logits for each row."""
        return self.scorer.logits(*self._trials([(terms, sample)]))

    def can_build(self, terms: Terms) -> bool:
        """Whether these terms give a model. An imported head, for one, cannot be scaled."""
        try:
            merge_of(self.plan(terms), self.scorer.objects, fetch=False)
        except WeightsError:
            return False
        return True

    def counts(self, pairs: Iterable[tuple[Terms, Sample]]) -> list[Array]:
        """For each model and sample, the counts of each row."""
        return self.scorer.counts(self._trials(pairs))

    def _trials(self, pairs: Iterable[tuple[Terms, Sample]]) -> list[Trial]:
        wanted = [(self.plan(terms), self.spec, sample) for terms, sample in pairs]
        return self.scorer.trials(wanted, self.evaluation.precision)

    def pooled(self, terms: Terms, samples: Sequence[Sample]) -> Array:
        """One model's counts for several samples together, each of which is run only once."""
        if not isinstance(self.kind, Labelled):
            return np.concatenate(self.counts((terms, sample) for sample in samples))
        logits = np.concatenate([self.logits(terms, sample) for sample in samples])
        return self.kind.measured(self.labels(terms), [row for s in samples for row in s.rows], logits)["counts"]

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

    def score(self, terms: Terms, sample: Sample, against: Terms | None) -> Score:
        """All that `Resolved.score` gives, from the cache."""
        own, *other = self.counts((each, sample) for each in (terms, against) if each)
        nothing = [term.model_copy(update={"weight": 0.0}) for term in terms]
        return score_of(
            self.kind,
            own,
            sample.rows,
            self.labels(terms),
            lambda: self.counts([(nothing, sample)])[0],
            next(iter(other), None),
        )

    def gram(self, versions: Sequence[Version]) -> dict[str, Array]:
        """For each changed tensor, the inner products of these vectors."""
        return geometry.gram([self.scorer.objects.open(version.vector) for version in versions])

    def cosines(self, versions: Sequence[Version]) -> Array:
        """The cosine of each pair of these vectors."""
        return geometry.cosines(geometry.total(self.gram(versions).values(), len(versions)))


def alone(version: Version) -> Terms:
    """The terms of one vector as it is."""
    return (term(version, 1),)
