"""Commands that answer with the right model for each row's date."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Option

from pipelines.cli.options import DateColumn, DateFormat, reading
from registry.cli.models import Int8
from registry.cli.sharing import Host, Port
from registry.cli.shell import (
    Base,
    Device,
    Domain,
    Dtype,
    Encoding,
    Json,
    TextColumn,
    Variant,
    Where,
    emit,
    opened,
)
from registry.errors import InputError

if TYPE_CHECKING:
    from pipelines.serving.predicting import Predictor

Task = Annotated[str, Argument(help="The task.")]
Runtime = Annotated[Literal["torch", "onnx"], Option(help="onnx is for an encoder, on a few dates.")]
MinAccuracy = Annotated[float | None, Option(help="As in 0.95: give no answer where a classifier is not sure enough.")]


def serve(
    task: Task, host: Host = "127.0.0.1", port: Port = 5001, domain: Domain = None, base: Base = None,
    min_accuracy: MinAccuracy = None, runtime: Runtime = "torch", int8: Int8 = False,
    max_waiting: Annotated[int, Option(help="Refuse requests while this many rows are waiting.", min=1)] = 2000,
    variant: Variant = None, device: Device = None, dtype: Dtype = None, registry: Where = None,
) -> None:  # fmt: skip
    """Answer /invocations, as MLflow's scoring server does.

    Each row has a `text`, and a `date` unless it is today's.
    """
    from pipelines.serving.server import serve

    serve(
        _predictor(registry, task, domain, base, variant, device, dtype, runtime, int8),
        host,
        port,
        min_accuracy,
        max_waiting,
    )


def predict(
    task: Task,
    file: Annotated[Path, Argument(help="A table of texts. Those without a date are today's.")],
    out: Annotated[Path, Option(help="The same rows with `prediction` and `method`: .csv, .tsv, .jsonl or .parquet.")],
    probabilities: Annotated[bool, Option("--probabilities", help="Add a column for each label.")] = False,
    min_accuracy: MinAccuracy = None, runtime: Runtime = "torch", int8: Int8 = False,
    date: DateColumn = None, text: TextColumn = None, date_format: DateFormat = None, encoding: Encoding = "utf-8-sig",
    device: Device = None, dtype: Dtype = None,
    domain: Domain = None, base: Base = None, variant: Variant = None, registry: Where = None, as_json: Json = False,
) -> None:  # fmt: skip
    """Predict each row of a file with the model for its date."""
    from pipelines.serving.batch import predict_file

    predictor = _predictor(registry, task, domain, base, variant, device, dtype, runtime, int8)
    data = predictor.reading(file, reading(date_format, encoding, date=date, text=text))
    methods, answered = predict_file(predictor, file, out, data, probabilities, min_accuracy)
    summary, share = ", ".join(f"{count} {method}" for method, count in methods.items()), answered / methods.total()
    fields = {"out": str(out), "rows": methods.total(), "methods": methods, "answered": share}
    emit(as_json, fields, f"Wrote {out}: {summary}." + f" {share:.0%} of the rows got an answer." * bool(min_accuracy))


def _predictor(
    registry: Where, task: str, domain: Domain, base: Base, variant: Variant, device: Device, dtype: Dtype,
    runtime: str,
    int8: bool,
) -> "Predictor":  # fmt: skip
    from pipelines.serving.predicting import OnnxPredictor, Predictor
    from registry.api import backend_of
    from registry.planning.query import Query

    if (device or dtype) if runtime == "onnx" else int8:
        raise InputError("--int8 is for --runtime onnx, and --device and --dtype are for torch.")
    backend, query = backend_of(opened(registry)), Query.of(task=task, domain=domain, base=base, variant=variant)
    return OnnxPredictor(backend, query, int8) if runtime == "onnx" else Predictor(backend, query, device, dtype)
