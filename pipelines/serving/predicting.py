"""Answer each text with the model for its date, from one loaded model."""

import threading
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from pipelines.scoring.model import LiveModel
from registry.backend import Backend
from registry.planning.query import Query
from registry.resolved import merge_of, task_in
from registry.tasks.labelled import Labelled
from registry.tasks.model import TaskModel, inferring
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
        distinct = {tuple(term.vector for term in plan.terms): plan for plan in plans}.values()
        return list(dict.fromkeys(x for plan in distinct for x in task_in(merge_of(plan, self.backend.objects)).labels))

    def answer(self, texts: Sequence[str], plans: Sequence[Plan], probabilities: bool = False) -> list[dict[str, Any]]:
        """Each text's `prediction` by its plan, and if they are asked for, a classifier's `probabilities`."""
        groups: Mapping[tuple[Term, ...], list[int]] = defaultdict(list)
        for number, plan in enumerate(plans):
            groups[plan.terms].append(number)
        answers: list[dict[str, Any]] = [{} for _ in texts]
        # There is one set of weights, so it is held from the switch until the last prediction.
        with self._lock:
            for numbers in groups.values():
                model = self._live.become(plans[numbers[0]], self.backend.objects)
                batch = [texts[number] for number in numbers]
                for number, answer in zip(numbers, _answers(model, batch, probabilities), strict=True):
                    answers[number] = answer
        return answers


def _answers(model: TaskModel, texts: list[str], probabilities: bool) -> list[dict[str, Any]]:
    kind, labels = model.kind, model.spec.labels
    if not (probabilities and labels):
        return [{"prediction": answer} for answer in model.predict(texts)]
    if isinstance(kind, Labelled):
        with inferring():
            logits = kind.logits(model, texts)
        answers = kind.answers(labels, kind.chosen(logits))
        shares = [dict(zip(labels, row, strict=True)) for row in kind.probabilities(logits).tolist()]
    else:
        answers, shares = model.predict(texts), model.predict_proba(texts)
    return [{"prediction": answer, "probabilities": row} for answer, row in zip(answers, shares, strict=True)]
