"""Commands that answer with the right model for each row's date."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from pipelines.cli.options import DateColumn, DateFormat, data_at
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

if TYPE_CHECKING:
    from pipelines.serving.predicting import Predictor

Task = Annotated[str, Argument(help="The task.")]


def serve(
    task: Task, host: Host = "127.0.0.1", port: Port = 5001, domain: Domain = None, base: Base = None,
    variant: Variant = None, device: Device = None, dtype: Dtype = None, registry: Where = None,
) -> None:  # fmt: skip
    """Answer /invocations, as MLflow's scoring server does.

    Each row has a `text`, and a `date` unless it is today's.
    """
    from pipelines.serving.server import serve

    serve(_predictor(registry, task, domain, base, variant, device, dtype), host, port)


def predict(
    task: Task,
    file: Annotated[Path, Argument(help="A table of texts. Those without a date are today's.")],
    out: Annotated[Path, Option(help="The same rows with `prediction` and `method`: .csv, .tsv, .jsonl or .parquet.")],
    probabilities: Annotated[bool, Option("--probabilities", help="Add a column for each label.")] = False,
    date: DateColumn = None, text: TextColumn = None, date_format: DateFormat = None, encoding: Encoding = "utf-8-sig",
    device: Device = None, dtype: Dtype = None,
    domain: Domain = None, base: Base = None, variant: Variant = None, registry: Where = None, as_json: Json = False,
) -> None:  # fmt: skip
    """Predict each row of a file with the model for its date."""
    from pipelines.serving.batch import predict_file

    data = data_at(str(file), date_format, encoding, date=date, text=text).data
    methods = predict_file(
        _predictor(registry, task, domain, base, variant, device, dtype), file, out, data, probabilities
    )
    summary = ", ".join(f"{count} {method}" for method, count in methods.items())
    emit(as_json, {"out": str(out), "rows": methods.total(), "methods": methods}, f"Wrote {out}: {summary}.")


def _predictor(
    registry: Where, task: str, domain: Domain, base: Base, variant: Variant, device: Device, dtype: Dtype
) -> "Predictor":
    from pipelines.serving.predicting import Predictor
    from registry.api import backend_of
    from registry.planning.query import Query

    return Predictor(
        backend_of(opened(registry)), Query.of(task=task, domain=domain, base=base, variant=variant), device, dtype
    )
