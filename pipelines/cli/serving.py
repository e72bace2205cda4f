"""Commands that answer with the right model for each row's date."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple

from typer import Argument, Option

from pipelines.serving import MAX_WAITING
from registry.cli.options import AnySeries, Dtype, Host, Int8, Opened, Port, Reading, Task
from registry.cli.shell import Printed
from registry.errors import InputError

if TYPE_CHECKING:
    from pipelines.serving.predicting import Predictor
    from registry.backend import Backend
    from registry.planning.query import Query

MinAccuracy = Annotated[float | None, Option(help="As in 0.95: give no answer where a classifier is not sure enough.")]


class _Served(NamedTuple):
    """A task, and how its model is to run."""

    backend: "Backend"
    query: "Query"
    runtime: str
    int8: bool
    device: str | None
    dtype: str | None

    def predictor(self) -> "Predictor":
        from pipelines.serving.onnx_predicting import OnnxPredictor
        from pipelines.serving.predicting import Predictor

        if self.runtime == "onnx":
            return OnnxPredictor(self.backend, self.query, self.int8)
        return Predictor(self.backend, self.query, self.device, self.dtype)


def _served(
    task: Task,
    series: AnySeries,
    registry: Opened,
    runtime: Annotated[Literal["torch", "onnx"], Option(help="onnx is for an encoder.")] = "torch",
    int8: Int8 = False,
    device: Annotated[str | None, Option(help="Such as cpu or cuda:1. Default: the GPU, if there is one.")] = None,
    dtype: Dtype = None,
) -> _Served:
    from registry.api import backend_of
    from registry.planning.query import Query

    if (device or dtype) if runtime == "onnx" else int8:
        raise InputError("--int8 is for --runtime onnx, and --device and --dtype are for torch.")
    return _Served(backend_of(registry), Query.of(task=task, **series), runtime, int8, device, dtype)


ForTask = Annotated[Any, _served]


def serve(
    served: ForTask,
    host: Host = "127.0.0.1",
    port: Port = 5001,
    behind_proxy: Annotated[bool, Option("--behind-proxy", help="Listen beyond loopback with no key.")] = False,
    min_accuracy: MinAccuracy = None,
    max_waiting: Annotated[int, Option(help="Refuse requests while this many rows are waiting.", min=1)] = MAX_WAITING,
    engine: Annotated[str | None, Option(help="The URL of llama-server or vLLM. Only plan, and forward to it.")] = None,
    adapters: Annotated[Path | None, Option(help="For vLLM: a folder that it can read. Default: in the cache.")] = None,
) -> None:
    """Answer /invocations, as MLflow's scoring server does, and OpenAI's routes under /v1.

    Each row has the series' text columns, and a `date` unless it is today's.
    OpenAI's `model` is TASK or TASK@DATE. With TVEC_API_KEY, clients have to send that as a bearer token.
    """
    from pipelines.serving.access import check_host

    check_host(host, behind_proxy)
    if adapters and not engine:
        raise InputError("--adapters is for --engine.")
    if not engine:
        from pipelines.serving import server

        server.serve(served.predictor(), host, port, min_accuracy, max_waiting)
        return
    from pipelines.serving.completions import engines
    from registry.store.files import cache_folder

    if served.runtime != "torch" or served.device or served.dtype or min_accuracy:
        raise InputError("With --engine no model runs here. Leave out --runtime, --device, --dtype and --min-accuracy.")
    engines.serve(served.backend, served.query, engine, adapters or cache_folder() / "adapters", host, port)


def predict(
    served: ForTask,
    file: Annotated[Path, Argument(help="A table of texts. Those without a date are today's.")],
    out: Annotated[Path, Option(help="The same rows with `prediction` and `method`: .csv, .tsv, .jsonl or .parquet.")],
    reading: Reading,
    probabilities: Annotated[bool, Option("--probabilities", help="Add a column for each label.")] = False,
    min_accuracy: MinAccuracy = None,
) -> Printed:
    """Predict each row of a file with the model for its date."""
    from pipelines.serving.files import predict_file

    predictor = served.predictor()
    data = predictor.reading(reading)
    methods, answered = predict_file(predictor, file, out, data, probabilities, min_accuracy)
    share = answered / methods.total()
    text = f"Wrote {out}: {', '.join(f'{count} {method}' for method, count in methods.items())}."
    if min_accuracy:
        text += f" {share:.0%} of the rows got an answer."
    return Printed({"out": str(out), "rows": methods.total(), "methods": methods, "answered": share}, text)
