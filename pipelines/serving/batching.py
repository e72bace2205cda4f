"""Requests that wait while the model is busy are answered together, in its next pass."""

import asyncio
from collections.abc import Sequence
from itertools import islice
from typing import Any, NamedTuple

from starlette.exceptions import HTTPException

from pipelines.serving.predicting import Prediction, Predictor
from pipelines.serving.requests import ParsedRequest
from registry.values.plan import Plan

_ROWS_AT_ONCE = 128


class Reply(NamedTuple):
    """The answers for one request, and every label that they give."""

    answers: list[dict[str, Any]]
    labels: list[str]


class Batcher:
    """A bounded queue in front of a predictor."""

    def __init__(self, predictor: Predictor, most_waiting: int) -> None:
        self.predictor = predictor
        self.most_waiting = most_waiting
        self._queue: dict[asyncio.Future[Reply], ParsedRequest] = {}
        self._workers: list[asyncio.Task[None]] = []

    @property
    def waiting_rows(self) -> int:
        """How many rows are in the queue."""
        return sum(len(asked.questions) for asked in list(self._queue.values()))

    async def ask(self, asked: ParsedRequest) -> Reply:
        """The answers for one request. If this is cancelled, the request leaves the queue."""
        if self._queue and self.waiting_rows + len(asked.questions) > self.most_waiting:
            message = f"The server is busy: its queue has a limit of {self.most_waiting} rows. Try again shortly."
            raise HTTPException(503, message, {"Retry-After": "1"})
        reply: asyncio.Future[Reply] = asyncio.get_running_loop().create_future()
        self._queue[reply] = asked
        self._workers = [worker for worker in self._workers if not worker.done()]
        if len(self._workers) < self.predictor.batches_at_once:
            self._workers.append(asyncio.create_task(self._work()))
        try:
            return await reply
        finally:
            self._queue.pop(reply, None)

    async def _work(self) -> None:
        while self._queue:
            taken: dict[asyncio.Future[Reply], ParsedRequest] = {}
            rows = 0
            while self._queue and rows < _ROWS_AT_ONCE:
                reply = next(iter(self._queue))
                taken[reply] = self._queue.pop(reply)
                rows += len(taken[reply].questions)
            outcomes = await asyncio.to_thread(self._outcomes, list(taken.values()))
            for reply, outcome in zip(taken, outcomes, strict=True):
                if reply.done():
                    continue
                if isinstance(outcome, Exception):
                    reply.set_exception(outcome)
                else:
                    reply.set_result(outcome)

    def _outcomes(self, requests: Sequence[ParsedRequest]) -> Sequence[Reply | Exception]:
        """Each request's reply or error. If a batch fails, each is tried alone, so a bad row fails only its own."""
        try:
            return self._replies(requests)
        except Exception as error:
            if len(requests) > 1:
                return [outcome for asked in requests for outcome in self._outcomes([asked])]
            self.predictor.note_failure(error)
            return [error]

    def _replies(self, requests: Sequence[ParsedRequest]) -> list[Reply]:
        plan_for = self.predictor.plans(date for asked in requests for date in asked.dates)
        texts = [question.text for asked in requests for question in asked.questions]
        plans = [plan_for[date] for asked in requests for date in asked.dates]
        with_probabilities = any(asked.probabilities or asked.min_accuracy for asked in requests)
        found = zip(self.predictor.answer(texts, plans, with_probabilities), plans, strict=True)
        return [self._reply(asked, list(islice(found, len(asked.questions)))) for asked in requests]

    def _reply(self, asked: ParsedRequest, found: Sequence[tuple[Prediction, Plan]]) -> Reply:
        reply = Reply([], [])
        for question, (prediction, plan) in zip(asked.questions, found, strict=True):
            is_sure = self.predictor.is_sure(prediction, plan, asked.min_accuracy)
            answer: dict[str, Any] = {"prediction": prediction.answer if is_sure else None, **prediction.extras()}
            if self.predictor.kind.answers_with_lists:
                answer["labels"] = sorted(prediction.labels) if is_sure else None
            if asked.probabilities and prediction.probabilities:
                answer["probabilities"] = prediction.probabilities
            answer["period"] = plan.period
            answer["method"] = plan.method
            answer["vectors"] = [term.model_dump(mode="json") for term in plan.terms]
            answer["warnings"] = [
                *plan.warnings,
                *question.warnings,
                *self.predictor.warnings_about(question.text, plan),
            ]
            reply.answers.append(answer)
            reply.labels.extend(prediction.labels if is_sure else ())
        return reply
