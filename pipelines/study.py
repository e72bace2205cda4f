"""A series with its data: what evaluation, the experiments and backtests work on."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache

from pipelines.bootstrap import Draws, resampled, score
from pipelines.data.samples import Sample, read_split
from pipelines.params import Precision
from pipelines.scoring import Scorer, Trial
from pipelines.trained import Trained
from registry.manifest import TaskSpec
from registry.plan import Plan, Term
from registry.rules import term
from registry.tasks import Kind, Metric, kind
from registry.vector import Version
from registry.weights.geometry import gram
from registry.weights.tensor import Array

Terms = Sequence[Term]


@dataclass(frozen=True)
class Study:
    vectors: Sequence[Version]
    """In order of time."""
    lm: Sequence[Version]
    spec: TaskSpec
    scorer: Scorer
    sample: Callable[[str, str], Sample]
    """Of a period and a split."""
    precision: Precision = "fp32"

    @property
    def kind(self) -> Kind:
        return kind(self.spec.kind)

    @property
    def metric(self) -> Metric:
        return self.kind.METRIC

    def plan(self, terms: Terms) -> Plan:
        first = self.vectors[0]
        return Plan(
            domain=first.domain,
            task=first.task,
            period=first.period,
            method="fitted",
            base=first.base,
            terms=tuple(terms),
        )

    def counts(self, pairs: Iterable[tuple[Terms, Sample]]) -> list[Array]:
        return self.scorer.counts(
            [Trial(self.plan(terms), self.spec, sample, self.precision) for terms, sample in pairs]
        )

    def scores(self, pairs: Iterable[tuple[Terms, Sample]]) -> list[float]:
        return [float(score(self.kind, counts.sum(0))) for counts in self.counts(pairs)]

    def draws(self, pairs: Iterable[tuple[Terms, Sample]]) -> list[Draws]:
        listed = list(pairs)
        return [
            resampled(self.kind, counts, sample.id)
            for counts, (_, sample) in zip(self.counts(listed), listed, strict=True)
        ]

    def gram(self, versions: Sequence[Version]) -> dict[str, Array]:
        return gram([self.scorer.objects.open(version.vector) for version in versions])


def alone(version: Version) -> Terms:
    return (term(version, 1),)


def study_of(trained: Trained, entry: str, scorer: Scorer, with_lm: bool = False) -> Study:
    project = trained.project
    most = {"validation": project.task(entry).evaluation.rows, "test": None}
    language = project.params.language_models(entry) if with_lm else []
    return Study(
        vectors=trained.series(entry),
        lm=[version for other in language for version in trained.series(other)],
        spec=project.spec(entry),
        scorer=scorer,
        sample=cache(lambda period, split: read_split(project.splits(entry), period, split, most[split])),
        precision=project.task(entry).evaluation.precision,
    )
