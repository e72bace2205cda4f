"""A predictor behind MLflow's scoring server."""

import json
from collections.abc import Awaitable, Callable
from typing import Any

import pandas
import uvicorn
from fastapi.responses import JSONResponse
from mlflow.exceptions import MlflowException
from mlflow.models import Model
from mlflow.pyfunc import PyFuncModel, scoring_server

from pipelines.data.settings import Data
from pipelines.serving.predicting import Predictor, dated_texts
from registry.errors import InputError, RegistryError, ResolveError
from registry.tables.cells import Record
from registry.values.documents import MIB

MAX_BYTES, MAX_ROWS = 4 * MIB, 1000
_SHAPE = '{"dataframe_records": [{"text": "...", "date": "2015-03-14"}]}'
Message = dict[str, Any]
Receive = Callable[[], Awaitable[Message]]


class _Refusal(MlflowException):  # type: ignore[misc]
    """MLflow would put the whole request in front of the message."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.body, self.status = _error(message, status), status

    def serialize_as_json(self) -> str:
        return json.dumps(self.body)

    def get_http_status_code(self) -> int:
        return self.status


class _Flavor:
    def __init__(self, predictor: Predictor) -> None:
        self.predictor = predictor

    def predict(self, model_input: Any, params: Any = None) -> list[dict[str, Any]]:
        try:
            rows = pandas.DataFrame(model_input.tolist() if hasattr(model_input, "tolist") else model_input)
        except (ValueError, TypeError):
            rows = pandas.DataFrame()
        if len(rows) > MAX_ROWS:
            raise _Refusal(f"The request has {len(rows)} rows, and the limit is {MAX_ROWS}. Send it in parts.", 413)
        if not {"text", "date"} <= {str(name).strip().lower() for name in rows.columns}:
            raise _Refusal(f"Each row needs a `text` and a `date`, as in {_SHAPE}.", 400)
        records = [Record(number, cells) for number, cells in enumerate(rows.to_dict("records"), 1)]
        try:
            return self.predictor.answer(*dated_texts(records, Data(), "The request", "row"))
        except RegistryError as error:
            raise _Refusal(str(error), 400 if isinstance(error, InputError | ResolveError) else 503) from None


def serve(predictor: Predictor, host: str, port: int) -> None:
    predictor.warm_up()
    metadata = Model(flavors={"python_function": {"loader_module": __name__}})
    app = scoring_server.init(PyFuncModel(metadata, _Flavor(predictor)))

    async def guarded(scope: Message, receive: Receive, send: Any) -> None:
        """MLflow's server reads a body of any size."""
        if scope["type"] != "http" or scope["method"] != "POST":
            await app(scope, receive, send)
            return
        body, more = bytearray(), True
        while more and len(body) <= MAX_BYTES:
            message = await receive()
            body += message.get("body", b"")
            more = message.get("more_body", False)
        pending = [{"type": "http.request", "body": bytes(body)}]

        async def replay() -> Message:
            return pending.pop() if pending else await receive()

        handler = app
        if len(body) > MAX_BYTES:
            handler = JSONResponse(
                _error(f"The request is over the limit of {MAX_BYTES // MIB} MiB. Send it in parts.", 413),
                413,
            )
        elif not dict(scope["headers"]).get(b"content-type", b"").startswith((b"application/json", b"text/csv")):
            handler = JSONResponse(_error("Set Content-Type to application/json or text/csv.", 415), 415)
        await handler(scope, replay, send)

    uvicorn.run(guarded, host=host, port=port, interface="asgi3", access_log=False)


def _error(message: str, status: int) -> dict[str, str]:
    return {"error_code": "BAD_REQUEST" if status < 500 else "TEMPORARILY_UNAVAILABLE", "message": message}
