"""A first look at some data: the kind of task that its columns suggest, and the periods that can be trained."""

from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from pipelines.data.rows import Reader
from pipelines.data.samples import Splits
from pipelines.data.sources import Source
from pipelines.data.split import Summary, split
from registry.errors import InputError, some, warn
from registry.tasks import Row, kind
from registry.values.period import Period

LEAST_ROWS = 20
"""A period with fewer training rows, unless they were capped, is most likely some stray dates."""


class Survey(NamedTuple):
    """What the data holds."""

    periods: list[str]
    """Those with enough rows to train and to test on."""
    summary: Summary
    rows: list[Row]
    """Some of the last such period's."""


def kind_of(source: Source) -> str:
    """The kind of task that the first rows' columns suggest."""
    fields = {name for row in islice(Reader(source, may_have=("label", "summary")).rows(), 1000) for name in row.fields}
    return "classification" if "label" in fields else "summarization" if "summary" in fields else "lm"


def survey(source: Source, by: str | Sequence[Period], task_kind: str, labels: dict[str, str] | None = None) -> Survey:
    """Split the data by these periods, or by periods of one length. Thin periods are left out, with a warning."""
    answer, least = kind(task_kind).ANSWER, min(LEAST_ROWS, source.data.max_rows.train or LEAST_ROWS)
    with TemporaryDirectory() as folder:
        summary = split(Reader(source, [answer] if answer else [], labels=labels), by, Path(folder), thin=False)
        usable = [period for period, rows in summary.counts.items() if rows["train"] >= least and rows["test"]]
        if not usable:
            raise InputError(
                f"No period of {source.data.origin} has {least} rows to train on and some to test on. "
                "Choose longer periods with --by, or add data."
            )
        rows = Splits(Path(folder), {"train": 200}).sample(usable[-1], "train").rows
    if thin := [f"{period} ({sum(n.values())})" for period, n in summary.counts.items() if period not in usable]:
        warn(f"Left out, with under {least} training rows or no test row: {some(thin, 12)}.")
    return Survey(usable, summary, list(rows))
