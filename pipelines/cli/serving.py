"""Commands that answer with the right model for each row's date."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from pipelines.cli.options import DateColumn, DateFormat, Encoding, TextColumn, data_at
from registry.cli.sharing import Host, Port
from registry.cli.shell import Base, Domain, Json, Variant, Where, emit, opened

Task = Annotated[str, Argument(help="The task.")]


def serve(
    task: Task, host: Host = "127.0.0.1", port: Port = 5001, domain: Domain = None, base: Base = None,
    variant: Variant = None, registry: Where = None,
) -> None:  # fmt: skip
    """Answer /invocations on MLflow's scoring server. Each row has `text` and `date`."""
    from pipelines.serving.predicting import Predictor
    from pipelines.serving.server import serve
    from registry.planning.query import Query

    serve(
        Predictor(opened(registry), Query.of(task=task, domain=domain, base=base, variant=variant)),
        host,
        port,
    )


def predict(
    task: Task,
    file: Annotated[Path, Argument(help="A table of dated texts.")],
    out: Annotated[Path, Option(help="The same rows with `prediction` and `method`: .csv, .tsv, .jsonl or .parquet.")],
    date: DateColumn = None, text: TextColumn = None, date_format: DateFormat = None, encoding: Encoding = "utf-8-sig",
    domain: Domain = None, base: Base = None, variant: Variant = None, registry: Where = None, as_json: Json = False,
) -> None:  # fmt: skip
    """Predict each row of a file with the model for its date."""
    from pipelines.serving.predicting import Predictor, predict_file
    from registry.planning.query import Query

    predictor = Predictor(opened(registry), Query.of(task=task, domain=domain, base=base, variant=variant))
    methods = predict_file(predictor, file, out, data_at(str(file), date_format, encoding, date=date, text=text))
    summary = ", ".join(f"{count} {method}" for method, count in methods.items())
    emit(as_json, {"out": str(out), "rows": methods.total(), "methods": methods}, f"Wrote {out}: {summary}.")
