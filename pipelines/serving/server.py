"""A predictor over HTTP, with the routes and the request formats of MLflow's scoring server."""

import asyncio
import json
import signal
from importlib.metadata import version
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Route

from pipelines.serving.predicting import Predictor
from pipelines.serving.questions import Questions
from registry.errors import InputError, RegistryError, ResolveError, gist
from registry.rows.settings import Data
from registry.tables.cells import Record
from registry.tables.read import read_table
from registry.values.documents import MIB

MAX_BYTES, MAX_ROWS, MAX_SECONDS = 4 * MIB, 1000, 60
_GRACE_SECONDS = 5
_SHAPE = '{"dataframe_records": [{"text": "...", "date": "2015-03-14"}]}'
_FORMS = ("dataframe_records", "dataframe_split", "instances", "inputs")


def serve(predictor: Predictor, host: str, port: int) -> None:
    """Answer until the process is ended."""
    predictor.warm_up()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # After its grace, uvicorn passes it on. No thread may hold that up.
    uvicorn.run(
        application(predictor), host=host, port=port, access_log=False, timeout_graceful_shutdown=_GRACE_SECONDS
    )


def application(predictor: Predictor) -> Starlette:
    """The ASGI application."""
    turn = asyncio.Lock()

    async def invocations(request: Request) -> Response:
        form = request.headers.get("content-type", "").partition(";")[0].strip().lower()
        if form not in ("application/json", "text/csv"):
            raise HTTPException(415, "Set Content-Type to application/json or text/csv.")
        try:
            async with asyncio.timeout(MAX_SECONDS):
                body = await _body(request)
                async with turn:
                    answers = await asyncio.to_thread(_answers, predictor, body, form)
        except TimeoutError:
            raise HTTPException(504, f"The request took over the limit of {MAX_SECONDS} s. Send fewer rows.") from None
        except ClientDisconnect:
            raise HTTPException(400, "The request was cut off.") from None
        return Response(json.dumps({"predictions": answers}), media_type="application/json")

    routes = [Route(path, lambda _: PlainTextResponse("\n")) for path in ("/ping", "/health")]
    routes += [Route("/version", lambda _: PlainTextResponse(version("mlflow")))]
    routes += [Route("/invocations", invocations, methods=["POST"])]
    return Starlette(routes=routes, exception_handlers=dict.fromkeys((HTTPException, RegistryError), _refusal))


async def _body(request: Request) -> bytes:
    body = bytearray()
    async for part in request.stream():
        body += part
        if len(body) > MAX_BYTES:
            raise HTTPException(413, f"The request is over the limit of {MAX_BYTES // MIB} MiB. Send it in parts.")
    return bytes(body)


def _answers(predictor: Predictor, body: bytes, form: str) -> list[dict[str, Any]]:
    records, options = (_csv_records(body), {}) if form == "text/csv" else _json_records(body)
    if len(records) > MAX_ROWS:
        raise HTTPException(413, f"The request has too many rows: the limit is {MAX_ROWS}. Send it in parts.")
    if not records:
        raise InputError(f"The request has no rows. Send some, as in {_SHAPE}.")
    questions = Questions(Data(), "The request", "line" if form == "text/csv" else "row")
    asked, dates = list(map(questions.read, records)), questions.dates.periods()
    plan_for = predictor.plans(dates)
    plans = [plan_for[dates[question.date]] for question in asked]
    answers = predictor.answer([question.text for question in asked], plans, options.get("probabilities") is not False)
    return [
        answer
        | {"period": plan.period, "method": plan.method, "vectors": plan.to_dict()["terms"]}
        | {"warnings": [*plan.warnings, *question.warnings]}
        for question, plan, answer in zip(asked, plans, answers, strict=True)
    ]


def _csv_records(body: bytes) -> list[Record]:
    with TemporaryDirectory() as folder:
        (path := Path(folder) / "request.csv").write_bytes(body)
        try:
            return list(islice(read_table(path, ["text"]), MAX_ROWS + 1))
        except InputError as error:
            raise InputError(str(error).replace(str(path), "The request")) from None


def _json_records(body: bytes) -> tuple[list[Record], dict[str, Any]]:
    """The rows and the `params`. Numbers stay as they were typed, so that 2015.10 is October."""
    try:
        fields = json.loads(body, parse_float=str, parse_int=str)
    except (ValueError, RecursionError) as error:
        raise InputError(f"The request is not valid JSON: {gist(error)}") from None
    try:
        (form,) = (name for name in _FORMS if name in fields)
        rows = fields[form]
        if form == "dataframe_split":
            rows = [dict(zip(rows["columns"], cells, strict=True)) for cells in rows["data"]]
        elif isinstance(rows, dict) and all(isinstance(column, list) for column in rows.values()):
            rows = [dict(zip(rows, cells, strict=True)) for cells in zip(*rows.values(), strict=True)]
        listed = [
            {"text": row} if isinstance(row, str) else {**row} for row in (rows if isinstance(rows, list) else [rows])
        ]
        return [Record(number, cells) for number, cells in enumerate(listed, 1)], {**(fields.get("params") or {})}
    except (ValueError, TypeError, KeyError):
        raise InputError(f"Each row needs a `text`, and may have a `date`, as in {_SHAPE}.") from None


def _refusal(request: Request, error: Exception) -> Response:
    status = getattr(error, "status_code", 400 if isinstance(error, InputError | ResolveError) else 503)
    message = str(getattr(error, "detail", error)).encode(errors="backslashreplace").decode()
    return JSONResponse(
        {"error_code": "BAD_REQUEST" if status < 500 else "TEMPORARILY_UNAVAILABLE", "message": message}, status
    )
