"""Completions from the server's own model, in OpenAI's formats."""

import asyncio
import time
import uuid
from collections.abc import AsyncGenerator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from typing import Any

from starlette.exceptions import HTTPException

from pipelines.serving.completions.decoding import Decoder
from pipelines.serving.completions.generation import Ending, Event, Generation, Piece, Token
from pipelines.serving.completions.requests import ChatRequest, CompletionRequest
from pipelines.serving.predicting import Predictor
from registry.values.plan import Plan


class LocalCompleter:
    """Hands requests to a decoder, which runs in a thread of its own and never waits for a client."""

    def __init__(self, predictor: Predictor, most_waiting: int) -> None:
        self._decoder = Decoder(predictor)
        self._most_waiting = most_waiting
        self._waiting = 0
        self._unsent: list[tuple[asyncio.Queue[Event], Event]] = []
        self._thread = ThreadPoolExecutor(1)
        self._worker: asyncio.Task[None] | None = None

    async def replies(self, request: CompletionRequest, plan: Plan) -> AsyncGenerator[dict[str, Any], None]:
        """The chunks of a stream, or the one whole reply."""
        is_chat = isinstance(request, ChatRequest)
        kind = "chat.completion.chunk" if request.stream else "chat.completion"
        opening = {
            "id": f"{'chatcmpl' if is_chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": kind if is_chat else "text_completion",
            "created": int(time.time()),
        }
        pieces: list[Piece] = []
        async with aclosing(self._generated(request, plan)) as events:
            async for event in events:
                if isinstance(event, Ending):
                    ending = event
                    break
                if request.stream:
                    yield opening | {"choices": [_choice(request, [event], None, is_first=not pieces)]}
                pieces.append(event)
        counts = {"prompt_tokens": ending.read, "completion_tokens": ending.written}
        usage = {"usage": counts | {"total_tokens": ending.read + ending.written}}
        if not request.stream:
            yield opening | {"choices": [_choice(request, pieces, ending.reason, is_first=True)]} | usage
            return
        yield opening | {"choices": [_choice(request, [], ending.reason, is_first=not pieces)]}
        if request.stream_options.include_usage:
            yield opening | {"choices": []} | usage

    async def _generated(self, request: CompletionRequest, plan: Plan) -> AsyncGenerator[Piece | Ending, None]:
        if self._waiting >= self._most_waiting:
            raise HTTPException(503, "The server is busy. Try again shortly.", {"Retry-After": "1"})
        events = asyncio.Queue[Event]()
        generation = Generation(request, plan, lambda event: self._unsent.append((events, event)))
        self._decoder.waiting.append(generation)
        if not self._worker or self._worker.done():
            self._worker = asyncio.create_task(self._work())
        self._waiting += 1
        try:
            while not isinstance(event := await events.get(), Exception):
                yield event
            raise event
        finally:
            generation.cancelled = True
            self._waiting -= 1

    async def _work(self) -> None:
        while self._decoder.is_busy:
            await asyncio.get_running_loop().run_in_executor(self._thread, self._decoder.step)
            for events, event in self._unsent:
                events.put_nowait(event)
            self._unsent.clear()
            await asyncio.sleep(0)  # Replies are sent between steps, so that they take no core from a pass.


def _choice(request: CompletionRequest, pieces: Sequence[Piece], reason: str | None, is_first: bool) -> dict[str, Any]:
    text = "".join(piece.text for piece in pieces)
    tokens = [token for piece in pieces for token in piece.tokens]
    choice: dict[str, Any] = {"index": 0, "finish_reason": reason, "logprobs": None}
    if isinstance(request, ChatRequest):
        message: dict[str, Any] = {"role": "assistant", "content": text} if is_first else {"content": text}
        calls = [call for piece in pieces for call in piece.calls]
        numbered = [call | {"index": number} for number, call in enumerate(calls)] if request.stream else calls
        more = {"reasoning_content": "".join(piece.reasoning for piece in pieces), "tool_calls": numbered}
        message |= {name: part for name, part in more.items() if part} | (
            {"content": None} if calls and not text else {}
        )
        choice["delta" if request.stream else "message"] = message
        if request.logprobs:
            choice["logprobs"] = {"content": list(map(_with_alternatives, tokens))}
        return choice
    if request.alternatives is not None:
        choice["logprobs"] = {
            "tokens": [token.text for token in tokens],
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": [None if token.logprob is None else dict(token.alternatives) for token in tokens],
        }
    return choice | {"text": text}


def _with_alternatives(token: Token) -> dict[str, Any]:
    def entry(text: str, logprob: float | None) -> dict[str, Any]:
        return {"token": text, "logprob": logprob, "bytes": list(text.encode())}

    return entry(token.text, token.logprob) | {"top_logprobs": [entry(*other) for other in token.alternatives]}
