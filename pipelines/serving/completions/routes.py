"""The routes under `/v1`. They choose the plan, and leave the tokens to a completer."""

import asyncio
import json
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial
from typing import Any, Protocol

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from pipelines.serving.completions.requests import ChatRequest, CompletionRequest, TextRequest
from pipelines.serving.http import MAX_SECONDS, body_of, status_and_message, while_connected
from registry.backend import Backend
from registry.planning.query import Query
from registry.values.names import fold
from registry.values.plan import Plan

Replies = AsyncGenerator[dict[str, Any], None]


class Completer(Protocol):
    """What writes the answers."""

    def replies(self, request: CompletionRequest, plan: Plan) -> Replies:
        """The chunks of a stream, or the one whole reply."""


@dataclass
class Completions:
    """One task as OpenAI's models `TASK` and `TASK@DATE`."""

    backend: Backend
    query: Query
    completer: Completer

    def routes(self) -> list[Route]:
        """The routes, for a Starlette application."""
        return [
            Route("/v1/chat/completions", partial(self._complete, ChatRequest), methods=["POST"]),
            Route("/v1/completions", partial(self._complete, TextRequest), methods=["POST"]),
            Route("/v1/models", self._models),
            Route("/v1/models/{model}", self._models),
        ]

    async def _complete(self, form: type[CompletionRequest], request: Request) -> Response:
        try:
            async with asyncio.timeout(MAX_SECONDS):
                asked = form.read(await body_of(request))
            plan = await asyncio.to_thread(self._plan, asked.model)
            replies = self.completer.replies(asked, plan)
            # The status goes out with the first chunk, so whatever is wrong with the request shows in it.
            first = await while_connected(request, anext(replies))
        except Exception as error:  # The server outlives whatever one request does.
            return _refusal(error)
        names = {"model": asked.model, "system_fingerprint": plan.model_id}
        if asked.stream:
            return StreamingResponse(_events(first, replies, names), media_type="text/event-stream")
        await replies.aclose()
        return Response(json.dumps(first | names), media_type="application/json")

    def _plan(self, model: str) -> Plan:
        task, _, date = model.partition("@")
        if fold(task) != self.query.task:
            known = self.query.task
            raise HTTPException(404, f"There is no model {model!r:.80}. Ask for {known} or {known}@DATE.")
        period = Query.of(task=task, period=date or "today")
        (plan,) = self.backend.plans([replace(self.query, period=period.period, latest=period.latest)])
        return plan

    def _models(self, request: Request) -> Response:
        try:
            vectors = self.backend.planner().choices(self.query).vectors
            created = int(datetime.fromisoformat(max(version.created for version in vectors)).timestamp())
            fields = {"object": "model", "created": created, "owned_by": "time-vectors"}
            if model := request.path_params.get("model"):
                self._plan(model)
                return JSONResponse({"id": model} | fields)
        except Exception as error:
            return _refusal(error)
        names = [self.query.task, *(f"{version.task}@{version.period}" for version in vectors)]
        return JSONResponse({"object": "list", "data": [{"id": name} | fields for name in names]})


async def _events(first: dict[str, Any], rest: Replies, names: dict[str, str]) -> AsyncIterator[str]:
    async with aclosing(rest):
        yield f"data: {json.dumps(first | names)}\n\n"
        try:
            async for chunk in rest:
                yield f"data: {json.dumps(chunk | names)}\n\n"
        except Exception as error:  # OpenAI's clients raise what a stream holds under `error`.
            yield f"data: {json.dumps(_error(*status_and_message(error)))}\n\n"
    yield "data: [DONE]\n\n"


def _refusal(error: Exception) -> Response:
    status, message = status_and_message(error)
    return JSONResponse(_error(status, message), status, getattr(error, "headers", None))


def _error(status: int, message: str) -> dict[str, Any]:
    kind = "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"message": message, "type": kind, "code": "model_not_found" if status == 404 else None}}
