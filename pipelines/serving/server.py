"""A predictor over HTTP, with the routes of MLflow's scoring server and of OpenAI's API."""

import asyncio
import json
from functools import partial
from importlib.metadata import version

from cachetools.func import ttl_cache
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Route

from pipelines.serving import MAX_WAITING
from pipelines.serving.access import guarded
from pipelines.serving.batching import Batcher
from pipelines.serving.completions.local import LocalCompleter
from pipelines.serving.completions.routes import Completions
from pipelines.serving.http import MAX_SECONDS, body_of, run, status_and_message, unhealthy, while_connected
from pipelines.serving.metrics import Metrics, RowMetrics
from pipelines.serving.predicting import Prediction, Predictor
from pipelines.serving.requests import CONTENT_TYPES, read_request
from registry.errors import some

_QUICKLY_READ = 10_000
_COLUMNS_TRUSTED_SECONDS = 1


def serve(predictor: Predictor, host: str, port: int, min_accuracy: float | None, most_waiting: int) -> None:
    """Answer until the process is ended."""
    predictor.is_sure(Prediction(""), predictor.warm_up(), min_accuracy)  # It refuses a model that cannot abstain.
    run(application(predictor, min_accuracy, most_waiting), host, port)


def application(predictor: Predictor, min_accuracy: float | None = None, most_waiting: int = MAX_WAITING) -> Starlette:
    """The ASGI application."""
    batcher = Batcher(predictor, most_waiting)
    metrics = Metrics(predictor.backend, predictor.query)
    rows = RowMetrics(metrics, batcher)
    reading = ttl_cache(1, _COLUMNS_TRUSTED_SECONDS)(predictor.reading)

    async def answered(request: Request) -> Response:
        content_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
        if content_type not in CONTENT_TYPES:
            raise HTTPException(415, f"Set Content-Type to one of: {some(CONTENT_TYPES)}.")
        if request.url.query:
            raise HTTPException(400, "The URL takes no parameters. A date goes in each row, and options in `params`.")
        body = await body_of(request)
        read = partial(read_request, body, content_type, reading(), predictor.kind.converses, min_accuracy)
        asked = read() if len(body) < _QUICKLY_READ else await asyncio.to_thread(read)
        reply = await while_connected(request, batcher.ask(asked))
        rows.count(reply)
        share = sum(answer["prediction"] is not None for answer in reply.answers) / len(reply.answers)
        fields = {"predictions": reply.answers} | ({"answered": share} if asked.min_accuracy else {})
        return Response(json.dumps(fields), media_type="application/json")

    async def invocations(request: Request) -> Response:
        try:
            async with asyncio.timeout(MAX_SECONDS):
                return await answered(request)
        except Exception as error:  # The server outlives whatever one request does.
            return _refusal(request, error)

    def ping(request: Request) -> Response:
        return unhealthy(error) if (error := predictor.fault()) else PlainTextResponse("\n")

    routes = [Route(path, ping) for path in ("/ping", "/health")]
    routes += [Route("/version", lambda _: PlainTextResponse(version("mlflow")))]
    routes += [metrics.route(), Route("/invocations", invocations, methods=["POST"])]
    routes += Completions(predictor.backend, predictor.query, LocalCompleter(predictor, most_waiting)).routes()
    middleware = [metrics.middleware(), Middleware(guarded)]
    return Starlette(routes=routes, middleware=middleware, exception_handlers={HTTPException: _refusal})


def _refusal(request: Request, error: Exception) -> Response:
    status, message = status_and_message(error)
    code = "BAD_REQUEST" if status < 500 else "INTERNAL_ERROR" if status == 500 else "TEMPORARILY_UNAVAILABLE"
    return JSONResponse({"error_code": code, "message": message}, status, getattr(error, "headers", None))
