"""Commands that answer with the right model for each row's date."""

from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

from registry.cli.options import AnySeries, Dtype, Host, Int8, Opened, Port, Reading, Task
from registry.cli.shell import Printed
from registry.errors import InputError

MinAccuracy = Annotated[float | None, Option(help="As in 0.95: give no answer where a classifier is not sure enough.")]


def _predictor(
    task: Task,
    series: AnySeries,
    registry: Opened,
    runtime: Annotated[Literal["torch", "onnx"], Option(help="onnx is for an encoder, on a few dates.")] = "torch",
    int8: Int8 = False,
    device: Annotated[str | None, Option(help="Such as cpu or cuda:1. Default: the GPU, if there is one.")] = None,
    dtype: Dtype = None,
) -> Any:
    from pipelines.serving.predicting import OnnxPredictor, Predictor
    from registry.api import backend_of
    from registry.planning.query import Query

    if (device or dtype) if runtime == "onnx" else int8:
        raise InputError("--int8 is for --runtime onnx, and --device and --dtype are for torch.")
    backend = backend_of(registry)
    query = Query.of(task=task, **series)
    return OnnxPredictor(backend, query, int8) if runtime == "onnx" else Predictor(backend, query, device, dtype)


ForTask = Annotated[Any, _predictor]


def serve(
    predictor: ForTask,
    host: Host = "127.0.0.1",
    port: Port = 5001,
    min_accuracy: MinAccuracy = None,
    max_waiting: Annotated[int, Option(help="Refuse requests while this many rows are waiting.", min=1)] = 2000,
) -> None:
    """Answer /invocations, as MLflow's scoring server does.

    Each row has a `text`, and a `date` unless it is today's.
    """
    from pipelines.serving.server import serve

    serve(predictor, host, port, min_accuracy, max_waiting)


def predict(
    predictor: ForTask,
    file: Annotated[Path, Argument(help="A table of texts. Those without a date are today's.")],
    out: Annotated[Path, Option(help="The same rows with `prediction` and `method`: .csv, .tsv, .jsonl or .parquet.")],
    reading: Reading,
    probabilities: Annotated[bool, Option("--probabilities", help="Add a column for each label.")] = False,
    min_accuracy: MinAccuracy = None,
) -> Printed:
    """Predict each row of a file with the model for its date."""
    from pipelines.serving.batch import predict_file

    data = predictor.reading(file, reading)
    methods, answered = predict_file(predictor, file, out, data, probabilities, min_accuracy)
    share = answered / methods.total()
    text = f"Wrote {out}: {', '.join(f'{count} {method}' for method, count in methods.items())}."
    if min_accuracy:
        text += f" {share:.0%} of the rows got an answer."
    return Printed({"out": str(out), "rows": methods.total(), "methods": methods, "answered": share}, text)
