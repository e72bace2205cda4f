"""Answer each text with the model for its date, from one loaded model."""

import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from pipelines.scoring.model import LiveModel
from pipelines.serving.vector_sets import Mixture, VectorSet, VectorSets
from registry.backend import Backend
from registry.judging import least_confidence
from registry.planning.query import Query
from registry.resolved import float_type, merge_of, task_in
from registry.rows.settings import Data
from registry.rows.sources import Source
from registry.tasks import kind
from registry.tasks.base import Kind
from registry.tasks.labelled import Labelled
from registry.tasks.model import TaskModel
from registry.tasks.readability import UNREADABLE, Vocabulary
from registry.values.manifest import TaskSpec
from registry.values.period import Period
from registry.values.plan import Plan, Term
from registry.weights.reader import ObjectReader
from registry.weights.tensor import Array

_ROWS_WORTH_A_SWITCH = 128
_BATCHES_WORTH_A_SWITCH = 3
"""Building a plan's weights pays when this many batches in turn have only that plan."""
KEPT_BYTES = 2 << 30
"""The most bytes of vectors and their base that stay in memory."""


class Prediction(NamedTuple):
    """What a model said of one text. The rest is for a classifier whose probabilities were asked for."""

    answer: str
    probabilities: dict[str, float] | None = None
    confidence: float = 1
    labels: Sequence[str] = ()
    """The labels in a classifier's answer."""


class Predictor:
    """One task's models for all dates. Threads take turns at its one set of weights."""

    batches_at_once = 1
    """How many batches a server should have under way."""

    def __init__(self, backend: Backend, query: Query, device: str | None = None, dtype: str | None = None) -> None:
        self.backend = backend
        self.query = query
        self.objects = ObjectReader(backend.location.store, KEPT_BYTES)
        self._live = LiveModel(device, dtype)
        self._lock = threading.Lock()
        self._sets = VectorSets(self.objects, float_type(dtype))
        self._bare_plans: dict[str, Plan] = {}
        self._last_lone_model: ModelKey | None = None
        self._lone_batches = 0
        self._thresholds = lru_cache(256)(self._threshold)
        self._vocabularies: dict[str, Vocabulary] = {}

    def warm_up(self) -> Plan:
        """Load the model, and fail now if the task cannot predict."""
        (plan,) = self.backend.plans([replace(self.query, latest=True)])
        self.answer(["a"], [plan])
        return plan

    @cached_property
    def kind(self) -> Kind:
        """The task's kind."""
        (plan,) = self.backend.plans([replace(self.query, latest=True)])
        return kind(self._spec(plan).kind)

    @contextmanager
    def holding(self, plan: Plan) -> Iterator[TaskModel]:
        """A plan's model, which no other thread switches meanwhile."""
        with self._lock:
            yield self._live.switch_to(plan, self.objects)

    def plans(self, dates: Iterable[Period]) -> dict[Period, Plan]:
        """The plan for each date, as the catalog stands now."""
        distinct = sorted(set(dates))
        return dict(zip(distinct, self.backend.plans([replace(self.query, period=d) for d in distinct]), strict=True))

    def reading(self, given: Mapping[str, Any] | None = None) -> Data:
        """How rows are read: as `given`, and for the rest as the series' own table was."""
        vectors = self.backend.planner().choices(self.query).vectors
        return Source.inheriting([], given, vectors.newest.origin.settings.get("data", {})).data

    def labels(self, plans: Iterable[Plan]) -> list[str]:
        """Every label that these plans' models can give. Other kinds of task have none."""
        distinct = {tuple(term.vector for term in plan.terms): plan for plan in plans}.values()
        return list(dict.fromkeys(label for plan in distinct for label in self._spec(plan).labels))

    def is_sure(self, found: Prediction, plan: Plan, min_accuracy: float | None) -> bool:
        """Whether a prediction, made with its probabilities, may be given if answers are to have that accuracy."""
        return min_accuracy is None or found.confidence >= self._thresholds(ModelKey.of(plan), min_accuracy)

    def warnings_about(self, text: str, plan: Plan) -> list[str]:
        """A warning, if a plan's model cannot read a text."""
        if text.isascii():
            return []
        vector = self.objects.open(plan.terms[0].vector)
        if not (file := vector.manifest.files.get("tokenizer.json")):
            return []
        if file.meaning not in self._vocabularies:
            self._vocabularies[file.meaning] = Vocabulary.in_file(vector.file("tokenizer.json"))
        return [UNREADABLE] if self._vocabularies[file.meaning].cannot_read(text) else []

    def answer(self, texts: Sequence[str], plans: Sequence[Plan], probabilities: bool = False) -> list[Prediction]:
        """Each text's prediction by its own plan."""
        groups = defaultdict[ModelKey, list[int]](list)
        for number, plan in enumerate(plans):
            groups[ModelKey.of(plan)].append(number)
        found: dict[int, Prediction] = {}
        families = defaultdict[str, dict[int, Mixture]](dict)
        for key, numbers in groups.items():
            with self._lock:
                build = self._is_worth_building(key.plan, len(numbers), alone=len(groups) == 1)
                mixture = None if build else self._sets.mixture(key.plan)
            if mixture:
                families[mixture.vector_set.family] |= dict.fromkeys(numbers, mixture)
            else:
                built = self._built(key.plan, [texts[number] for number in numbers], probabilities)
                found.update(zip(numbers, built, strict=True))
        for rows in families.values():
            mixed = self._mixed([texts[number] for number in rows], list(rows.values()))
            found.update(zip(rows, mixed, strict=True))
        return [found[number] for number in range(len(texts))]

    def _is_worth_building(self, plan: Plan, rows: int, alone: bool) -> bool:
        """Whether to switch to a plan's own weights, which saves each later row the work of mixing."""
        key = ModelKey.of(plan) if alone else None
        self._lone_batches = self._lone_batches + 1 if key and key == self._last_lone_model else 1
        self._last_lone_model = key
        is_steady = alone and (self._lone_batches >= _BATCHES_WORTH_A_SWITCH or self._live.holds(plan))
        return is_steady or rows >= _ROWS_WORTH_A_SWITCH

    def _mixed(self, texts: Sequence[str], mixtures: Sequence[Mixture]) -> list[Prediction]:
        """The predictions of one family's mixtures."""
        features = self._features(texts, mixtures)
        by_set = defaultdict[VectorSet, list[int]](list)
        for number, mixture in enumerate(mixtures):
            by_set[mixture.vector_set].append(number)
        found: dict[int, Prediction] = {}
        for vector_set, numbers in by_set.items():
            logits = vector_set.logits(features[numbers], np.array([mixtures[number].weights for number in numbers]))
            found.update(zip(numbers, predictions(vector_set.spec, logits), strict=True))
        return [found[number] for number in range(len(texts))]

    def _features(self, texts: Sequence[str], mixtures: Sequence[Mixture]) -> Array:
        from pipelines.serving.mixing import mixed_features

        first = mixtures[0].vector_set
        with self.holding(self._bare_plans.setdefault(first.family, first.bare_plan)) as model:
            return mixed_features(model, texts, mixtures)

    def _built(self, plan: Plan, texts: list[str], probabilities: bool) -> list[Prediction]:
        with self.holding(plan) as model:
            if not (model.spec.labels and (probabilities or model.runner.has_classifier)):
                answers = model.predict(texts)
                return [Prediction(answer, labels=[answer] if model.spec.labels else []) for answer in answers]
            if isinstance(model.kind, Labelled):
                return predictions(model.spec, model.logits(texts))
            return list(map(Prediction, model.predict(texts), model.predict_proba(texts)))

    def _spec(self, plan: Plan) -> TaskSpec:
        return task_in(merge_of(plan, self.objects, fetch=False))

    def _threshold(self, key: "ModelKey", min_accuracy: float) -> float:
        return least_confidence(self.backend.history(), key.plan, self._spec(key.plan), min_accuracy)


@dataclass(frozen=True)
class ModelKey:
    """A key that is equal for plans that give one model."""

    terms: tuple[Term, ...]
    labels: str
    plan: Plan = field(compare=False)

    @staticmethod
    def of(plan: Plan) -> "ModelKey":
        """The key of a plan."""
        return ModelKey(plan.terms, plan.labels.model_dump_json() if plan.labels else "", plan)


def predictions(spec: TaskSpec, logits: Array) -> list[Prediction]:
    """What a classifier's logits say."""
    task = kind(spec.kind)
    assert isinstance(task, Labelled)
    shares = (dict(zip(spec.labels, row, strict=True)) for row in task.probabilities(logits).tolist())
    chosen = task.chosen(logits)
    given = (list(compress(spec.labels, marks)) for marks in chosen)
    return list(map(Prediction, task.answers(spec.labels, chosen), shares, task.confidence(logits).tolist(), given))
