"""Answer each text with the model for its date, from one loaded model."""

import threading
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from pipelines.scoring.model import LiveModel
from registry.interface import Backend
from registry.planning.query import Query
from registry.tasks import classification
from registry.tasks.loading import predict, predict_proba, spec_for
from registry.tasks.runner import Runner
from registry.values.manifest import TaskSpec
from registry.values.period import Period
from registry.values.plan import Plan, Term


class Predictor:
    """One task's models for all dates. Threads take turns at it."""

    def __init__(self, backend: Backend, query: Query, device: str | None = None, dtype: str | None = None) -> None:
        self.backend, self.query = backend, query
        self._live, self._lock = LiveModel(device, dtype), threading.Lock()

    def warm_up(self) -> None:
        """Load the model, and fail now if the task cannot predict."""
        self.answer(["a"], self.backend.plans([replace(self.query, latest=True)]))

    def plans(self, dates: Iterable[Period]) -> dict[Period, Plan]:
        """The plan for each date, as the catalog stands now."""
        distinct = sorted(set(dates))
        return dict(zip(distinct, self.backend.plans([replace(self.query, period=d) for d in distinct]), strict=True))

    def labels(self, plans: Iterable[Plan]) -> list[str]:
        """Every label that these plans' models can give. Other kinds of task have none."""
        kinds, labels = {}, list[str]()
        for plan in plans:
            manifest = self.backend.objects.open(next(t for t in plan.terms if t.task == plan.task).vector).manifest
            kinds[manifest.task, str(manifest.settings.get("id2label"))] = plan
        with self._lock:
            for plan in kinds.values():
                runner, task = self._live.become(plan, self.backend.objects)
                if (spec := spec_for(runner, task)).kind == "classification":
                    labels += classification.labels_of(runner, spec)
        return list(dict.fromkeys(labels))

    def answer(self, texts: Sequence[str], plans: Sequence[Plan], probabilities: bool = False) -> list[dict[str, Any]]:
        """Each text's `prediction` by its plan, and if they are asked for, a classifier's `probabilities`."""
        groups: Mapping[tuple[Term, ...], list[int]] = defaultdict(list)
        for number, plan in enumerate(plans):
            groups[plan.terms].append(number)
        answers: list[dict[str, Any]] = [{} for _ in texts]
        # There is one set of weights, so it is held from the switch until the last prediction.
        with self._lock:
            for numbers in groups.values():
                runner, task = self._live.become(plans[numbers[0]], self.backend.objects)
                batch = [texts[number] for number in numbers]
                for number, answer in zip(numbers, _answers(runner, task, batch, probabilities), strict=True):
                    answers[number] = answer
        return answers


def _answers(runner: Runner, task: TaskSpec | None, texts: list[str], probabilities: bool) -> list[dict[str, Any]]:
    spec = spec_for(runner, task)
    if not (probabilities and spec.kind == "classification" and (runner.has_classifier or spec.labels)):
        return [{"prediction": answer} for answer in predict(runner, task, texts)]
    rows = predict_proba(runner, task, texts)
    best = [max(row, key=row.__getitem__) for row in rows] if runner.picks_one_label else predict(runner, task, texts)
    return [{"prediction": answer, "probabilities": row} for answer, row in zip(best, rows, strict=True)]
