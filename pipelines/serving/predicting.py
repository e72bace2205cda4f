"""Answer each text with the model for its date, from one loaded model."""

import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import compress
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
from cachetools.func import ttl_cache

from pipelines.serving.vector_sets import Mixture, VectorSet, VectorSets
from registry.backend import Backend
from registry.data.settings import Data
from registry.data.sources import Source
from registry.errors import InputError, ResolveError, not_finite
from registry.planning.query import Query
from registry.resolved import float_type, merge_of, task_in
from registry.tasks import kind
from registry.tasks.base import Kind
from registry.tasks.judging import least_confidence
from registry.tasks.labelled import Labelled
from registry.tasks.model import TaskModel
from registry.tasks.readability import UNREADABLE, Vocabulary
from registry.tasks.replies import ChatAnswer
from registry.values.manifest import TaskSpec
from registry.values.period import Period
from registry.values.plan import Plan, Term
from registry.weights.merge.layout import Merge
from registry.weights.reader import ObjectReader
from registry.weights.tensor import Array

if TYPE_CHECKING:
    from pipelines.serving.models import PlanModels

Way = Literal["merged", "unmerged", "heads"]
"""How rows get their model: one plan in the weights; each row its LoRA terms; or each also its own head."""
_ROWS_WORTH_A_SWITCH = 128
_BATCHES_WORTH_A_SWITCH = 3
"""Writing a plan into float32 weights pays when this many batches in turn have only that plan."""
_BATCHES_AFTER_UNMERGING = 100
_THRESHOLD_SECONDS = 1
"""How long a threshold is trusted. Each `update` may move it."""
KEPT_BYTES = 2 << 30
"""The most bytes of vectors and their base that stay in memory."""


class Prediction(NamedTuple):
    """What a model said of one text. The rest is for a classifier whose probabilities were asked for."""

    answer: str
    probabilities: dict[str, float] | None = None
    confidence: float = 1
    labels: Sequence[str] = ()
    """The labels in a classifier's answer."""

    def extras(self) -> dict[str, Any]:
        """A chat model's reasoning and its calls of tools, as far as it has any."""
        return self.answer.extras() if isinstance(self.answer, ChatAnswer) else {}


class Predictor:
    """One task's models for all dates. Threads take turns at its one set of weights."""

    batches_at_once = 1
    """How many batches a server should have under way."""

    def __init__(self, backend: Backend, query: Query, device: str | None = None, dtype: str | None = None) -> None:
        self.backend = backend
        self.query = query
        self.objects = ObjectReader(backend.location.store, KEPT_BYTES)
        self._proven: ModelKey | None = None
        self._device = device
        self._dtype = float_type(dtype)
        self._lock = threading.Lock()
        self._sets = VectorSets(self.objects, self._dtype)
        self._merged: ModelKey | None = None
        """The plan that the weights hold whole, if any."""
        self._last_lone_model: ModelKey | None = None
        self._lone_batches = 0
        self._thresholds = ttl_cache(256, _THRESHOLD_SECONDS)(self._threshold)
        self._vocabularies: dict[str, Vocabulary] = {}

    def warm_up(self) -> Plan:
        """Have today's model answer, unless it has since the last failure. That fails if the task cannot predict."""
        (plan,) = self.backend.plans([self.query])
        if self._proven != (key := ModelKey.of(plan)):
            self.answer(["a"], [plan])
            self._proven = key
        return plan

    def fault(self) -> Exception | None:
        """Why today's model cannot answer, if it cannot."""
        try:
            self.warm_up()
        except Exception as error:  # Whatever the cause, it cannot serve.
            return error
        return None

    def note_failure(self, error: Exception) -> None:
        """Doubt the model after an error that is not a request's own. After one on a GPU, it may never work again."""
        if not isinstance(error, InputError | ResolveError):
            self._proven = None

    @cached_property
    def _models(self) -> "PlanModels":
        from pipelines.serving.models import PlanModels

        return PlanModels(self.objects, self._device, self._dtype)

    @cached_property
    def kind(self) -> Kind:
        """The task's kind."""
        (plan,) = self.backend.plans([replace(self.query, latest=True)])
        return kind(self._spec(plan).kind)

    def laid_out(self, plan: Plan) -> tuple[Merge, str]:
        """A plan's merge, and a hash that is equal for plans whose rows can share a pass."""
        with self._lock:
            merge = self._models.merge(plan)
            return merge, self._models.live.family(merge)

    @contextmanager
    def holding(self, merges: Sequence[Merge]) -> Iterator[TaskModel]:
        """The model for one merge, or for one of a family for each text. No other thread switches it meanwhile."""
        with self._lock:
            if self._merged:  # Routes that take turns would otherwise have it merged again for every request.
                self._lone_batches = -_BATCHES_AFTER_UNMERGING
            self._merged = None
            yield self._models.live.switch_to(merges)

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

    def has_extras(self, plan: Plan) -> bool:
        """Whether a plan's model may reason, or call tools."""
        if not self.kind.converses:
            return False
        with self.holding([self.laid_out(plan)[0]]) as model:
            return bool(model.template and model.template.schema)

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
        ways = defaultdict[tuple[Way, object], list[int]](list)
        mixtures: dict[int, Mixture] = {}
        for key, numbers in groups.items():
            with self._lock:
                is_merged = self._is_worth_merging(key, len(numbers), alone=len(groups) == 1)
                mixture = None if is_merged else self._mixture(key.plan)
            if mixture:
                mixtures |= dict.fromkeys(numbers, mixture)
                ways["heads", mixture.vector_set.family] += numbers
            else:
                ways[("merged", key) if is_merged else ("unmerged", self._family(key))] += numbers
        found: dict[int, Prediction] = {}
        for (way, _), numbers in ways.items():
            own_texts = [texts[number] for number in numbers]
            if way == "heads":
                answers = self._mixed(own_texts, [mixtures[number] for number in numbers])
            elif way == "merged":
                answers = self._by_merged([plans[number] for number in numbers], own_texts, probabilities)
            else:
                answers = self._by_unmerged([plans[number] for number in numbers], own_texts, probabilities)
            found.update(zip(numbers, answers, strict=True))
        return [found[number] for number in range(len(texts))]

    def _is_worth_merging(self, key: "ModelKey", rows: int, alone: bool) -> bool:
        """Whether to write a plan into the weights, which saves each later row the work of mixing."""
        self._lone_batches = self._lone_batches + 1 if alone and key == self._last_lone_model else 1
        self._last_lone_model = key if alone else None
        is_steady = alone and (self._lone_batches >= _BATCHES_WORTH_A_SWITCH or key == self._merged)
        return (is_steady or rows >= _ROWS_WORTH_A_SWITCH) and self._models.merge(key.plan).dtype == "F32"

    def _mixture(self, plan: Plan) -> Mixture | None:
        mixture = self._sets.mixture(plan)
        return mixture if mixture and self._models.can_mix(mixture.vector_set) else None

    def _family(self, key: "ModelKey") -> object:
        return self.laid_out(key.plan)[1]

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
        with self._lock:
            self._merged = None
            return self._models.features(texts, mixtures)

    def _by_merged(self, plans: Sequence[Plan], texts: list[str], probabilities: bool) -> list[Prediction]:
        plan = plans[0]
        with self._lock:
            self._merged = ModelKey.of(plan)
            return _answers(self._models.live.merged(self._models.merge(plan)), texts, plans, probabilities)

    def _by_unmerged(self, plans: Sequence[Plan], texts: list[str], probabilities: bool) -> list[Prediction]:
        merges = {key: self.laid_out(key.plan)[0] for key in set(map(ModelKey.of, plans))}
        with self.holding([merges[ModelKey.of(plan)] for plan in plans]) as model:
            return _answers(model, texts, plans, probabilities)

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


def _answers(model: TaskModel, texts: list[str], plans: Sequence[Plan], probabilities: bool) -> list[Prediction]:
    if not (model.spec.labels and (probabilities or model.runner.has_classifier)):
        answers = model.predict(texts, (Period.parse(plan.period).start for plan in plans))
        return [Prediction(answer, labels=[answer] if model.spec.labels else []) for answer in answers]
    if isinstance(model.kind, Labelled):
        return predictions(model.spec, model.logits(texts))
    return list(map(Prediction, model.predict(texts), model.predict_proba(texts)))


def predictions(spec: TaskSpec, logits: Array) -> list[Prediction]:
    """What a classifier's logits say."""
    task = kind(spec.kind)
    assert isinstance(task, Labelled)
    if not np.isfinite(logits).all():
        raise not_finite(logits.dtype)
    shares = (dict(zip(spec.labels, row, strict=True)) for row in task.probabilities(logits).tolist())
    chosen = task.chosen(logits)
    given = (list(compress(spec.labels, marks)) for marks in chosen)
    return list(map(Prediction, task.answers(spec.labels, chosen), shares, task.confidence(logits).tolist(), given))
