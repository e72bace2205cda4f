"""A predictor over HTTP, with the routes and the request formats of MLflow's scoring server."""

import asyncio
import json
import logging
import signal
from functools import partial
from importlib.metadata import version

import uvicorn
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Route

from pipelines.serving.gathering import Gatherer
from pipelines.serving.metrics import Metrics
from pipelines.serving.predicting import Prediction, Predictor
from pipelines.serving.requests import read_request
from registry.errors import InputError, RegistryError, ResolveError, gist
from registry.values.documents import MIB

MAX_BYTES, MAX_SECONDS, MAX_WAITING = 4 * MIB, 60, 2000
_GRACE_SECONDS, _QUICKLY_READ = 5, 10_000


def serve(predictor: Predictor, host: str, port: int, min_accuracy: float | None, most_waiting: int) -> None:
    """Answer until the process is ended."""
    predictor.is_sure(Prediction(""), predictor.warm_up(), min_accuracy)  # It refuses a model that cannot abstain.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # After its grace, uvicorn passes it on. No thread may hold that up.
    uvicorn.run(
        application(predictor, min_accuracy, most_waiting),
        host=host,
        port=port,
        access_log=False,
        timeout_graceful_shutdown=_GRACE_SECONDS,
    )


def application(predictor: Predictor, min_accuracy: float | None = None, most_waiting: int = MAX_WAITING) -> Starlette:
    """The ASGI application."""
    metrics = Metrics(gatherer := Gatherer(predictor, most_waiting))

    async def answered(request: Request) -> Response:
        form = request.headers.get("content-type", "").partition(";")[0].strip().lower()
        if form not in ("application/json", "text/csv"):
            raise HTTPException(415, "Set Content-Type to application/json or text/csv.")
        read = partial(read_request, body := await _body(request), form, min_accuracy)
        asked = read() if len(body) < _QUICKLY_READ else await asyncio.to_thread(read)
        metrics.count(reply := await gatherer.ask(asked))
        share = sum(answer["prediction"] is not None for answer in reply.answers) / len(reply.answers)
        fields = {"predictions": reply.answers} | ({"answered": share} if asked.min_accuracy else {})
        return Response(json.dumps(fields), media_type="application/json")

    async def invocations(request: Request) -> Response:
        with metrics.latency.time():
            try:
                async with asyncio.timeout(MAX_SECONDS):
                    response = await answered(request)
            except Exception as error:  # The server outlives whatever one request does.
                response = _refusal(request, error)
        metrics.requests.labels(response.status_code).inc()
        return response

    def ping(request: Request) -> Response:
        if gatherer.broken:
            gatherer.probe()
        if gatherer.broken:
            return _refusal(request, HTTPException(503, f"The model no longer answers: {gist(gatherer.broken)}"))
        return PlainTextResponse("\n")

    routes = [Route(path, ping) for path in ("/ping", "/health")]
    routes += [Route("/version", lambda _: PlainTextResponse(version("mlflow")))]
    routes += [Route("/metrics", lambda _: Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST))]
    routes += [Route("/invocations", invocations, methods=["POST"])]
    return Starlette(routes=routes, exception_handlers={HTTPException: _refusal})


async def _body(request: Request) -> bytes:
    body = bytearray()
    async for part in request.stream():
        body += part
        if len(body) > MAX_BYTES:
            raise HTTPException(413, f"The request is over the limit of {MAX_BYTES // MIB} MiB. Send it in parts.")
    return bytes(body)


def _refusal(request: Request, error: Exception) -> Response:
    if isinstance(error, TimeoutError):
        error = HTTPException(504, f"The request took over the limit of {MAX_SECONDS} s. Send fewer rows.")
    elif isinstance(error, ClientDisconnect):
        error = HTTPException(400, "The request was cut off.")
    elif not isinstance(error, HTTPException | RegistryError):
        logging.getLogger("uvicorn.error").error("A request failed.", exc_info=error)
        error = HTTPException(500, f"The model failed: {gist(error)}")
    status = getattr(error, "status_code", 400 if isinstance(error, InputError | ResolveError) else 503)
    message = str(getattr(error, "detail", error)).encode(errors="backslashreplace").decode()
    code = "BAD_REQUEST" if status < 500 else "INTERNAL_ERROR" if status == 500 else "TEMPORARILY_UNAVAILABLE"
    return JSONResponse({"error_code": code, "message": message}, status, getattr(error, "headers", None))
