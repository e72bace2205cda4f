"""Commands that measure a series on data: has it gone stale, and what does the arithmetic buy?"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import pipelines
from pipelines.cli.options import SOURCE, By, Data, MaxDrop
from registry.cli.options import InSeries, Reading, Task
from registry.cli.shell import check_new
from registry.errors import InputError, say

Budget = Annotated[int, Option(help="The most settings to try of each method.", min=1)]
Rows = Annotated[int, Option(help="The most rows to use of each split.", min=1)]
PeriodRows = Annotated[int, Option(help="The most rows to use of each period.", min=20)]


def check(
    task: Task,
    data: Data,
    reading: Reading,
    series: InSeries,
    max_drop: MaxDrop = None,
    to_label: Annotated[int, Option(help="Write this many rows that are worth labelling to --out.", min=0)] = 0,
    out: Annotated[Path | None, Option(help="A new .csv, .tsv, .jsonl or .parquet file.")] = None,
    reference: Annotated[str | None, Option(help="For imported vectors: labelled rows from their own time.")] = None,
    by: By = None,
    rows: PeriodRows = 1000,
) -> object:
    """Estimate from recent text, which needs no labels, whether the model has gone stale, and say what to do."""
    from registry.data.tables.write import write_table

    if bool(to_label) != bool(out):
        raise InputError("--to-label and --out go together: how many rows, and where to write them.")
    check_new(out)
    found = pipelines.check(
        task,
        data,
        reference=reference,
        max_drop=max_drop,
        by=by,
        max_rows=rows,
        to_label=to_label,
        data=reading,
        **series,
    )
    if out:
        write_table(out, found.to_label)
        say(f"Wrote {len(found.to_label)} rows to label to {out}.")
    return found


def changes(
    task: Task,
    before: Annotated[str, Argument(help="A date or a period.")],
    after: Annotated[str, Argument(help="Another.")],
    reading: Reading,
    series: InSeries,
    data: Annotated[str | None, Option(help=f"{SOURCE} Default: the two dates' held-out rows.")] = None,
    out: Annotated[Path | None, Option(help="Write all the texts to a new .csv, .tsv, .jsonl or .parquet.")] = None,
) -> object:
    """Say what changed between two dates: the texts that their models judge differently, the labels, and the words."""
    from registry.data.tables.write import write_table

    check_new(out)
    found = pipelines.changes(task, before, after, data, reading=reading, **series)
    if out:
        write_table(out, found.records())
        say(f"Wrote {len(found.texts)} texts to {out}.")
    return found


def backtest(
    task: Task,
    reading: Reading,
    series: InSeries,
    data: Annotated[str | None, Option(help=f"{SOURCE} Default: this project's splits, or the kept rows.")] = None,
    budget: Budget = 24,
    rows: Rows = 1000,
    retrain: Annotated[bool, Option("--retrain", help="Also train one model on all the earlier periods.")] = False,
) -> object:
    """Hide each period in turn, and record which method resolves gaps and the future best."""
    return pipelines.backtest(
        task, data, retrain=retrain, max_rows=rows, budget=budget, data=reading, project=".", **series
    )


def tune(
    query: Annotated[str, Argument(help='A task and a period, as in "PoliAff, 2018".')],
    data: Data,
    reading: Reading,
    series: InSeries,
    budget: Budget = 24,
    rows: Rows = 1000,
) -> object:
    """Fit the weights for one period to some of its rows, and record them if held-out rows confirm the gain."""
    return pipelines.tune(query, data, max_rows=rows, budget=budget, data=reading, project=".", **series)


def compact(
    task: Task,
    data: Data,
    reading: Reading,
    series: InSeries,
    size: Annotated[float, Option(help="As a share of the exact vector's.")] = 0.1,
    tolerance: Annotated[float, Option(help="The percent of its score that a vector may lose.")] = 0.5,
    rows: PeriodRows = 1000,
) -> object:
    """Derive a small form of each dense vector, and make it current if its score on some rows holds."""
    return pipelines.compact(task, data, size=size, tolerance=tolerance, max_rows=rows, data=reading, **series)
