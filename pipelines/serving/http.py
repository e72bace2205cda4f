"""What all of a server's routes share: running it, reading a request, and the status for an error."""

import asyncio
import logging
import signal
from collections.abc import Awaitable
from functools import partial
from typing import TypeVar

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.types import Message, Receive, Scope, Send
from uvicorn.protocols.http.auto import AutoHTTPProtocol

from pipelines.serving.access import api_key
from registry.errors import InputError, RegistryError, ResolveError, gist
from registry.values.documents import MIB

MAX_BYTES = 4 * MIB
MAX_SECONDS = 60
HEADER_SECONDS = 10
_GRACE_SECONDS = 5
Answer = TypeVar("Answer")


def run(application: Starlette, host: str, port: int) -> None:
    """Answer until the process is ended."""
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # After its grace, uvicorn passes it on. No thread may hold that up.
    uvicorn.run(
        partial(_answering_when_stopped, application),
        host=host,
        port=port,
        interface="asgi3",
        http=ImpatientProtocol,
        workers=1,  # Or WEB_CONCURRENCY would ask for processes, each with its own copy of the model.
        access_log=False,
        timeout_graceful_shutdown=_GRACE_SECONDS,
    )


class ImpatientProtocol(AutoHTTPProtocol):  # type: ignore[misc, valid-type]
    """uvicorn's protocol, which also closes a connection whose next request's headers do not come to an end."""

    def connection_made(self, transport: asyncio.Transport) -> None:
        """Start watching the connection."""
        super().connection_made(transport)
        self._watch()

    def connection_lost(self, error: Exception | None) -> None:
        """Stop watching the connection."""
        self._timer.cancel()
        super().connection_lost(error)

    def _watch(self) -> None:
        is_idle = self.cycle is None or self.cycle.response_complete
        self._timer = self.loop.call_later(HEADER_SECONDS, self._close_if_still_idle, is_idle, self.cycle)

    def _close_if_still_idle(self, was_idle: bool, last_request: object) -> None:
        if was_idle and self.cycle is last_request:
            self.transport.close()
        else:
            self._watch()


async def _answering_when_stopped(application: Starlette, scope: Scope, receive: Receive, send: Send) -> None:
    """Run the application. A request that outlasts the server's grace gets a 503."""
    has_started = False

    async def sending(message: Message) -> None:
        nonlocal has_started
        has_started = True
        await send(message)

    try:
        await application(scope, receive, sending)
    except asyncio.CancelledError:
        if scope["type"] != "http":
            raise
        if not has_started:
            fields = {"error_code": "TEMPORARILY_UNAVAILABLE", "message": "The server is stopping. Try again shortly."}
            await JSONResponse(fields, 503)(scope, receive, send)


async def body_of(request: Request) -> bytes:
    """A request's body, unless it is over the limit."""
    body = bytearray()
    async for part in request.stream():
        body += part
        if len(body) > MAX_BYTES:
            raise HTTPException(413, f"The request is over the limit of {MAX_BYTES // MIB} MiB. Send it in parts.")
    return bytes(body)


async def while_connected(request: Request, work: Awaitable[Answer]) -> Answer:
    """The result of some work for a request whose body was read. If the client leaves, the work is cancelled."""
    working = asyncio.ensure_future(work)
    leaving = asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise ClientDisconnect
        return working.result()
    finally:
        working.cancel()
        leaving.cancel()


def unhealthy(error: Exception) -> JSONResponse:
    """The answer of a `/ping` that fails. That route needs no key, so with one the cause is only logged."""
    logging.getLogger("uvicorn.error").error("Today's model cannot answer: %s", gist(error))
    message = f"Today's model cannot answer: {'see the log.' if api_key() else gist(error)}"
    return JSONResponse({"error_code": "TEMPORARILY_UNAVAILABLE", "message": message}, 503)


def status_and_message(error: Exception) -> tuple[int, str]:
    """What to tell the client of an error. An unforeseen one is also logged."""
    if isinstance(error, TimeoutError):
        return 504, f"The request took over the limit of {MAX_SECONDS} s. Send less."
    if isinstance(error, ClientDisconnect):
        return 499, "The client left."
    if not isinstance(error, HTTPException | RegistryError):
        logging.getLogger("uvicorn.error").error("A request failed.", exc_info=error)
        error = HTTPException(500, f"The model failed: {gist(error)}")
    status = getattr(error, "status_code", 400 if isinstance(error, InputError | ResolveError) else 503)
    return status, str(getattr(error, "detail", error)).encode(errors="backslashreplace").decode()
