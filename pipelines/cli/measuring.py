"""Commands that measure a series on data: has it gone stale, and what does the arithmetic buy?"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

import pipelines
from pipelines.cli.options import SOURCE, DateColumn, DateFormat, reading
from registry.cli.shell import (
    Base,
    Domain,
    Encoding,
    Json,
    LabelColumn,
    SummaryColumn,
    TextColumn,
    Where,
    check_new,
    emit,
    opened,
)
from registry.errors import InputError, say

Task = Annotated[str, Argument(help="The task.")]
Budget = Annotated[int, Option(help="The most settings to try of each method.", min=1)]
Rows = Annotated[int, Option(help="The most rows to use of each split.", min=1)]
STALE = 3
"""The exit code of `check`, apart from those of mistakes."""
MaxDrop = Annotated[
    float | None, Option(help=f"Exit with {STALE} past this many points of accuracy, or percent of perplexity.")
]


def check(
    task: Task,
    data: Annotated[str, Option(help=f"Recent text, which needs no labels. {SOURCE}")],
    max_drop: MaxDrop = None,
    to_label: Annotated[int, Option(help="Write this many rows that are worth labelling to --out.", min=0)] = 0,
    out: Annotated[Path | None, Option(help="A new .csv, .tsv, .jsonl or .parquet file.")] = None,
    reference: Annotated[str | None, Option(help="For imported vectors: labelled rows from their own time.")] = None,
    by: Annotated[str | None, Option(help="year, quarter, month, week or day. Default: as the vectors are.")] = None,
    rows: Annotated[int, Option(help="The most rows to use of each period.", min=20)] = 1000,
    date: DateColumn = None, text: TextColumn = None, label: LabelColumn = None,
    date_format: DateFormat = None, encoding: Encoding = "utf-8-sig",
    domain: Domain = None, base: Base = None, registry: Where = None, as_json: Json = False,
) -> None:  # fmt: skip
    """Estimate from raw text whether the model has gone stale, and say what to do."""
    from registry.tables.write import write_table

    if bool(to_label) != bool(out):
        raise InputError("--to-label and --out go together: how many rows, and where to write them.")
    check_new(out)
    found = pipelines.check(
        task, data, reference=reference, max_drop=max_drop, by=by, max_rows=rows, to_label=to_label,
        data=reading(date_format, encoding, date=date, text=text, label=label),
        domain=domain, base=base, registry=opened(registry),
    )  # fmt: skip
    if out:
        write_table(out, found.to_label)
        say(f"Wrote {len(found.to_label)} rows to label to {out}.")
    emit(as_json, found.to_dict(), found)
    if found.is_past_its_limit:
        raise Exit(STALE)


def backtest(
    task: Task,
    data: Annotated[str | None, Option(help=f"{SOURCE} Default: this project's splits, or the kept rows.")] = None,
    budget: Budget = 24, rows: Rows = 1000,
    retrain: Annotated[bool, Option("--retrain", help="Also train one model on all the earlier periods.")] = False,
    date: DateColumn = None, text: TextColumn = None, label: LabelColumn = None, summary: SummaryColumn = None,
    date_format: DateFormat = None, encoding: Encoding = "utf-8-sig",
    domain: Domain = None, base: Base = None, registry: Where = None, as_json: Json = False,
) -> None:  # fmt: skip
    """Hide each period in turn, and record which method resolves gaps and the future best."""
    found = pipelines.backtest(
        task, data, retrain=retrain, max_rows=rows, budget=budget,
        data=reading(date_format, encoding, date=date, text=text, label=label, summary=summary),
        domain=domain, base=base, registry=opened(registry), project=".",
    )  # fmt: skip
    emit(as_json, found.to_dict(), found)


def tune(
    query: Annotated[str, Argument(help='A task and a period, as in "PoliAff, 2018".')],
    data: Annotated[str, Option(help="A table of texts from that period, with or without their answers.")],
    budget: Budget = 24, rows: Rows = 1000,
    date: DateColumn = None, text: TextColumn = None, label: LabelColumn = None, summary: SummaryColumn = None,
    date_format: DateFormat = None, encoding: Encoding = "utf-8-sig",
    domain: Domain = None, base: Base = None, registry: Where = None, as_json: Json = False,
) -> None:  # fmt: skip
    """Fit the weights for one period, and record them if held-out rows confirm the gain."""
    found = pipelines.tune(
        query, data, max_rows=rows, budget=budget,
        data=reading(date_format, encoding, date=date, text=text, label=label, summary=summary),
        domain=domain, base=base, registry=opened(registry), project=".",
    )  # fmt: skip
    emit(as_json, found.to_dict(), found)


def compact(
    task: Task,
    data: Annotated[str, Option(help=f"Rows to measure each vector on. {SOURCE}")],
    size: Annotated[float, Option(help="As a share of the exact vector's.")] = 0.1,
    tolerance: Annotated[float, Option(help="The percent of its score that a vector may lose.")] = 0.5,
    rows: Annotated[int, Option(help="The most rows to use of each period.", min=20)] = 1000,
    date: DateColumn = None, text: TextColumn = None, label: LabelColumn = None, summary: SummaryColumn = None,
    date_format: DateFormat = None, encoding: Encoding = "utf-8-sig",
    domain: Domain = None, base: Base = None, registry: Where = None, as_json: Json = False,
) -> None:  # fmt: skip
    """Derive a small form of each dense vector, and make it current if its score holds."""
    found = pipelines.compact(
        task, data, size=size, tolerance=tolerance, max_rows=rows,
        data=reading(date_format, encoding, date=date, text=text, label=label, summary=summary),
        domain=domain, base=base, registry=opened(registry),
    )  # fmt: skip
    emit(as_json, found.to_dict(), found)
