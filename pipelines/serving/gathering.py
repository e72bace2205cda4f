"""Requests that wait while the model is busy are answered together, in its next pass."""

import asyncio
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

from starlette.exceptions import HTTPException

from pipelines.serving.predicting import Predictor
from pipelines.serving.requests import Asked
from registry.errors import RegistryError

_ROWS_AT_ONCE = 128


class Reply(NamedTuple):
    """The answers for one request, and every label that they give."""

    answers: list[dict[str, Any]]
    labels: list[str]


class Gatherer:
    """A bounded queue in front of a predictor."""

    def __init__(self, predictor: Predictor, most_waiting: int) -> None:
        self.predictor, self.most_waiting, self.waiting_rows = predictor, most_waiting, 0
        self.broken: Exception | None = None
        """Why the model last failed on a plain text, until it answers again."""
        self._queue = deque[tuple[Asked, asyncio.Future[Reply]]]()
        self._worker: asyncio.Task[None] | None = None

    async def ask(self, asked: Asked) -> Reply:
        """The answers for one request."""
        rows = len(asked.questions)
        if self.waiting_rows and self.waiting_rows + rows > self.most_waiting:
            message = f"The server is busy: its queue has a limit of {self.most_waiting} rows. Try again shortly."
            raise HTTPException(503, message, {"Retry-After": "1"})
        reply: asyncio.Future[Reply] = asyncio.get_running_loop().create_future()
        self._queue.append((asked, reply))
        self.waiting_rows += rows
        if not self._worker or self._worker.done():
            self._worker = asyncio.create_task(self._work())
        return await reply

    def probe(self) -> None:
        """Find out whether the model still works. After an error on a GPU, it may never again."""
        try:
            self.predictor.warm_up()
            self.broken = None
        except Exception as error:  # Whatever the cause, it cannot serve.
            self.broken = error

    async def _work(self) -> None:
        while self._queue:
            taken, rows = [], 0
            while self._queue and rows < _ROWS_AT_ONCE:
                asked, reply = self._queue.popleft()
                rows += len(asked.questions)
                taken += [(asked, reply)] * (not reply.done())
            self.waiting_rows -= rows
            outcomes = await asyncio.to_thread(self._outcomes, [asked for asked, _ in taken]) if taken else []
            for (_, reply), outcome in zip(taken, outcomes, strict=True):
                if not reply.done():
                    reply.set_exception(outcome) if isinstance(outcome, Exception) else reply.set_result(outcome)

    def _outcomes(self, requests: Sequence[Asked]) -> Sequence[Reply | Exception]:
        """If a batch fails, each of its requests is tried alone, so that a bad row fails only its own."""
        try:
            return self._replies(requests)
        except Exception as error:
            if len(requests) > 1:
                return [outcome for asked in requests for outcome in self._outcomes([asked])]
            if not isinstance(error, RegistryError):
                self.probe()
            return [error]

    def _replies(self, requests: Sequence[Asked]) -> list[Reply]:
        predictor = self.predictor
        plan_for = predictor.plans(date for asked in requests for date in asked.dates)
        rows = [
            (asked, question, plan_for[date]) for asked in requests for question, date in zip(*asked[:2], strict=True)
        ]
        wanted = any(asked.probabilities or asked.min_accuracy for asked in requests)
        found = predictor.answer([question.text for _, question, _ in rows], [plan for _, _, plan in rows], wanted)
        replies = {id(asked): Reply([], []) for asked in requests}
        for (asked, question, plan), own in zip(rows, found, strict=True):
            reply, sure = replies[id(asked)], predictor.is_sure(own, plan, asked.min_accuracy)
            reply.labels.extend(own.labels if sure else ())
            reply.answers.append(
                {"prediction": own.answer if sure else None}
                | ({"probabilities": own.probabilities} if asked.probabilities and own.probabilities else {})
                | {
                    "period": plan.period,
                    "method": plan.method,
                    "vectors": [t.model_dump(mode="json") for t in plan.terms],
                }
                | {"warnings": [*plan.warnings, *question.warnings]}
            )
        return list(replies.values())
