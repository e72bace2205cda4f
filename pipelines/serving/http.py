"""What all of a server's routes share: running it, reading a request, and the status for an error."""

import asyncio
import logging
import signal
from collections.abc import Awaitable
from typing import TypeVar

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request

from registry.errors import InputError, RegistryError, ResolveError, gist
from registry.values.documents import MIB

MAX_BYTES = 4 * MIB
MAX_SECONDS = 60
_GRACE_SECONDS = 5
Answer = TypeVar("Answer")


def run(application: Starlette, host: str, port: int) -> None:
    """Answer until the process is ended."""
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # After its grace, uvicorn passes it on. No thread may hold that up.
    uvicorn.run(application, host=host, port=port, access_log=False, timeout_graceful_shutdown=_GRACE_SECONDS)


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


def status_and_message(error: Exception) -> tuple[int, str]:
    """What to tell the client of an error. An unforeseen one is also logged."""
    if isinstance(error, TimeoutError):
        return 504, f"The request took over the limit of {MAX_SECONDS} s. Send less."
    if isinstance(error, ClientDisconnect):
        return 400, "The request was cut off."
    if not isinstance(error, HTTPException | RegistryError):
        logging.getLogger("uvicorn.error").error("A request failed.", exc_info=error)
        error = HTTPException(500, f"The model failed: {gist(error)}")
    status = getattr(error, "status_code", 400 if isinstance(error, InputError | ResolveError) else 503)
    return status, str(getattr(error, "detail", error)).encode(errors="backslashreplace").decode()
