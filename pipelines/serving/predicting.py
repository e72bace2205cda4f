"""Answer each text with the model for its date, from one loaded model."""

import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from itertools import compress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from pipelines.scoring.model import LiveModel
from pipelines.serving.mixing import Mixable, VectorSets, mixed_logits
from registry.backend import Backend
from registry.errors import InputError, warn
from registry.judging import least_confidence
from registry.onnx_export import OnnxModel
from registry.planning.query import Query
from registry.resolved import Resolved, float_type, merge_of, task_in
from registry.rows.settings import Data
from registry.rows.sources import Source
from registry.tasks import kind
from registry.tasks.labelled import Labelled
from registry.tasks.model import TaskModel
from registry.values.manifest import TaskSpec
from registry.values.period import Period
from registry.values.plan import Plan, Term
from registry.weights.reader import ObjectReader
from registry.weights.tensor import Array

_WORTH_A_SWITCH, _STREAK = 128, 3
"""Building a plan's weights pays for this many rows at once, or when this many batches in turn have only that plan."""
_ONNX_MODELS = 8
KEPT_BYTES = 2 << 30
"""Of vectors and their base, in memory."""


class Prediction(NamedTuple):
    """What a model said of one text. The rest is for a classifier whose probabilities were asked for."""

    answer: str
    probabilities: dict[str, float] | None = None
    confidence: float = 1
    labels: Sequence[str] = ()
    """Those in a classifier's answer."""


class Predictor:
    """One task's models for all dates. Threads take turns at it."""

    def __init__(self, backend: Backend, query: Query, device: str | None = None, dtype: str | None = None) -> None:
        self.backend, self.query, self.objects = backend, query, ObjectReader(backend.location.store, KEPT_BYTES)
        self._live, self._lock = LiveModel(device, dtype), threading.Lock()
        self._sets, self._bare = VectorSets(self.objects, float_type(dtype)), dict[str, Plan]()
        self._streak: tuple[object, int] = (None, 0)
        self._thresholds = lru_cache(4096)(self._threshold)

    def warm_up(self) -> Plan:
        """Load the model, and fail now if the task cannot predict."""
        (plan,) = self.backend.plans([replace(self.query, latest=True)])
        self.answer(["a"], [plan])
        return plan

    @cached_property
    def converses(self) -> bool:
        """Whether its texts are conversations."""
        (plan,) = self.backend.plans([replace(self.query, latest=True)])
        return kind(self._spec(plan).kind).converses

    @contextmanager
    def holding(self, plan: Plan) -> Iterator[TaskModel]:
        """A plan's model, which no other thread switches meanwhile."""
        with self._lock:
            yield self._live.become(plan, self.objects)

    def plans(self, dates: Iterable[Period]) -> dict[Period, Plan]:
        """The plan for each date, as the catalog stands now."""
        distinct = sorted(set(dates))
        return dict(zip(distinct, self.backend.plans([replace(self.query, period=d) for d in distinct]), strict=True))

    def reading(self, file: Path, given: Mapping[str, Any]) -> Data:
        """How a file is read: as `given`, and for the rest as the series' own table was."""
        vectors = self.backend.planner().choices(self.query).vectors
        return Source.inheriting(file, given, vectors.newest.origin.settings.get("data", {})).data

    def labels(self, plans: Iterable[Plan]) -> list[str]:
        """Every label that these plans' models can give. Other kinds of task have none."""
        distinct = {tuple(term.vector for term in plan.terms): plan for plan in plans}.values()
        return list(dict.fromkeys(label for plan in distinct for label in self._spec(plan).labels))

    def is_sure(self, found: Prediction, plan: Plan, min_accuracy: float | None) -> bool:
        """Whether a prediction, made with its probabilities, may be given if answers are to have that accuracy."""
        return min_accuracy is None or found.confidence >= self._thresholds(ModelKey.of(plan), min_accuracy)

    def answer(self, texts: Sequence[str], plans: Sequence[Plan], probabilities: bool = False) -> list[Prediction]:
        """Each text's prediction by its own plan."""
        groups, found = defaultdict[ModelKey, list[int]](list), dict[int, Prediction]()
        for number, plan in enumerate(plans):
            groups[ModelKey.of(plan)].append(number)
        # There is one set of weights, so it is held from a switch until the last prediction.
        with self._lock:
            families = defaultdict[str, dict[int, Mixable]](dict)
            for key, numbers in groups.items():
                if mixable := self._mixable(key, len(numbers), alone=len(groups) == 1):
                    families[mixable.among.family] |= dict.fromkeys(numbers, mixable)
                else:
                    found.update(
                        zip(numbers, self._built(key.plan, [texts[n] for n in numbers], probabilities), strict=True)
                    )
            for family, rows in families.items():
                model = self._live.become(
                    self._bare.setdefault(family, next(iter(rows.values())).among.bare), self.objects
                )
                logits = mixed_logits(model, [texts[number] for number in rows], list(rows.values()))
                for (number, mixable), row in zip(rows.items(), logits, strict=True):
                    (found[number],) = predictions(mixable.among.spec, row[None])
        return [found[number] for number in range(len(texts))]

    def _mixable(self, key: "ModelKey", rows: int, alone: bool) -> Mixable | None:
        self._streak = (key, 1 + self._streak[1] * (self._streak[0] == key)) if alone else (None, 0)
        if rows >= _WORTH_A_SWITCH or self._streak[1] >= _STREAK or (alone and self._live.holds(key.plan)):
            return None
        return self._sets.mixable(key.plan)

    def _built(self, plan: Plan, texts: list[str], probabilities: bool) -> list[Prediction]:
        model = self._live.become(plan, self.objects)
        if not (model.spec.labels and (probabilities or model.runner.has_classifier)):
            return [Prediction(answer, labels=[answer] * bool(model.spec.labels)) for answer in model.predict(texts)]
        if isinstance(model.kind, Labelled):
            return predictions(model.spec, model.logits(texts))
        return list(map(Prediction, model.predict(texts), model.predict_proba(texts)))

    def _spec(self, plan: Plan) -> TaskSpec:
        return task_in(merge_of(plan, self.objects, fetch=False))

    def _threshold(self, key: "ModelKey", min_accuracy: float) -> float:
        return least_confidence(self.backend.history(), key.plan, self._spec(key.plan), min_accuracy)


class OnnxPredictor(Predictor):
    """The same through onnxruntime. Each model is exported when it is first needed, so this suits a few of them."""

    def __init__(self, backend: Backend, query: Query, int8: bool) -> None:
        super().__init__(backend, query)
        self._int8, self._exported = int8, lru_cache(_ONNX_MODELS)(self._export)

    def _mixable(self, key: "ModelKey", rows: int, alone: bool) -> None:
        return None

    def _built(self, plan: Plan, texts: list[str], probabilities: bool) -> list[Prediction]:
        model = self._exported(ModelKey.of(plan))
        return predictions(model.spec, model.logits(texts))

    def _export(self, key: "ModelKey") -> OnnxModel:
        if self._exported.cache_info().currsize == _ONNX_MODELS:
            warn(
                f"These dates need over {_ONNX_MODELS} models, and each export takes seconds. Leave out --runtime onnx."
            )
        if not isinstance(kind(self._spec(key.plan).kind), Labelled):
            raise InputError("Only a classifier runs on ONNX. Leave out --runtime onnx.")
        with TemporaryDirectory() as folder:
            return OnnxModel(
                Resolved(key.plan, self.backend.objects).save_onnx(Path(folder) / "model", int8=self._int8)
            )


@dataclass(frozen=True)
class ModelKey:
    """Equal for plans that give one model."""

    terms: tuple[Term, ...]
    labels: str
    plan: Plan = field(compare=False)

    @staticmethod
    def of(plan: Plan) -> "ModelKey":
        """That of a plan."""
        return ModelKey(plan.terms, plan.labels.model_dump_json() if plan.labels else "", plan)


def predictions(spec: TaskSpec, logits: Array) -> list[Prediction]:
    """What a classifier's logits say."""
    task = kind(spec.kind)
    assert isinstance(task, Labelled)
    shares = (dict(zip(spec.labels, row, strict=True)) for row in task.probabilities(logits).tolist())
    chosen = task.chosen(logits)
    given = (list(compress(spec.labels, marks)) for marks in chosen)
    return list(map(Prediction, task.answers(spec.labels, chosen), shares, task.confidence(logits).tolist(), given))
