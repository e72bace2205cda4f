"""Commands that keep a series alive: train it, update it on a schedule, decide on batches, and change labels."""

from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Exit, Option

import pipelines
from pipelines.cli.adding import Kind
from pipelines.cli.measuring import MaxDrop, Task
from pipelines.cli.options import SOURCE, DateColumn, DateFormat, IdColumn, reading
from registry.cli.shell import Base, Domain, Encoding, Json, LabelColumn, SummaryColumn, TextColumn, Where, emit, opened
from registry.cli.versions import print_versions
from registry.errors import InputError

Data = Annotated[str, Option(help=SOURCE)]
DryRun = Annotated[bool, Option("--dry-run", help="Only say what would be done.")]


def train(
    task: Task, data: Data,
    by: Annotated[
        str | None, Option(help="year, quarter, month, week, day, or as in 3y. Default: the series', or year.")
    ] = None,
    base: Annotated[
        str | None, Option(help="A hub name or a folder. Default: the series', or MiniLM or t5-small.")
    ] = None,
    kind: Kind = None,
    periods: Annotated[str | None, Option(help="As in 2019,2020. Default: all that have enough rows.")] = None,
    labels: Annotated[str | None, Option(help="As in left,right. Rows with other labels are dropped.")] = None,
    input_tokens: Annotated[int | None, Option(help="Texts are cut to this length.")] = None,
    max_train: Annotated[int | None, Option(help="The most rows that a period trains on.", min=1)] = None,
    promote: Annotated[
        Literal["always", "baseline", "better", "never"] | None, Option(help="When a vector goes live.")
    ] = None,
    date: DateColumn = None, text: TextColumn = None, label: LabelColumn = None, summary: SummaryColumn = None,
    row_id: IdColumn = None, date_format: DateFormat = None, encoding: Encoding = "utf-8-sig",
    domain: Domain = None, registry: Where = None, as_json: Json = False,
) -> None:  # fmt: skip
    """Train each period of a table. Later calls, and `update`, inherit these settings."""
    settings = reading(date_format, encoding, date=date, text=text, label=label, summary=summary, id=row_id)
    keys: dict[str, Any] = {"by": by, "base": base, "kind": kind, "periods": periods and periods.split(",")}
    keys |= {"input_tokens": input_tokens, "promote": promote, "domain": domain, "labels": labels and labels.split(",")}
    keys |= {"data": settings | ({"max_rows": {"train": max_train}} if max_train else {})}
    given = {name: value for name, value in keys.items() if value is not None}
    versions = pipelines.train(data, task=task, registry=opened(registry), **given)
    print_versions(versions, as_json)


def update(
    task: Task, data: Data,
    whole: Annotated[bool, Option("--whole", help="Also delete the kept rows that the table lacks.")] = False,
    dry_run: DryRun = False,
    max_drop: MaxDrop = None,
    date: DateColumn = None, text: TextColumn = None, label: LabelColumn = None, summary: SummaryColumn = None,
    row_id: IdColumn = None, date_format: DateFormat = None, encoding: Encoding = "utf-8-sig",
    domain: Domain = None, base: Base = None, registry: Where = None, as_json: Json = False,
) -> None:  # fmt: skip
    """Take in new, late and corrected rows, and check those without labels.

    It exits with 4 if a batch was held or a new version only staged, or else with 3 if the model is stale.
    """
    found = pipelines.update(
        task, data, whole=whole, dry_run=dry_run, max_drop=max_drop,
        data=reading(date_format, encoding, date=date, text=text, label=label, summary=summary, id=row_id),
        domain=domain, base=base, registry=opened(registry),
    )  # fmt: skip
    _finish(found, as_json)


def batches(
    task: Task, domain: Domain = None, base: Base = None, registry: Where = None, as_json: Json = False
) -> None:
    """List what arrived when, what became of it, and the versions that it made."""
    found = pipelines.batches(task, domain=domain, base=base, registry=opened(registry))
    emit(as_json, found.to_dict(), found)


def undo(
    task: Task, batch: Annotated[int | None, Argument(help="Its number. Default: the last.")] = None,
    domain: Domain = None, base: Base = None, registry: Where = None, as_json: Json = False,
) -> None:  # fmt: skip
    """Leave out a batch or a change of labels, and replace what has learnt from it."""
    _finish(pipelines.undo(task, batch, domain=domain, base=base, registry=opened(registry)), as_json)


def accept(
    task: Task, batch: Annotated[int, Argument(help="Its number.")],
    domain: Domain = None, base: Base = None, registry: Where = None, as_json: Json = False,
) -> None:  # fmt: skip
    """Take in a batch that was held or undone."""
    _finish(pipelines.accept(task, batch, domain=domain, base=base, registry=opened(registry)), as_json)


def forget(
    task: Task, data: Annotated[str, Option(help="A table with the texts or the ids of the rows.")],
    text: TextColumn = None, row_id: IdColumn = None, encoding: Encoding = "utf-8-sig",
    domain: Domain = None, base: Base = None, registry: Where = None, as_json: Json = False,
) -> None:  # fmt: skip
    """Erase some kept rows from the disk, and train without them."""
    settings = reading(None, encoding, text=text, id=row_id)
    _finish(pipelines.forget(task, data, data=settings, domain=domain, base=base, registry=opened(registry)), as_json)


def _finish(report: Any, as_json: bool) -> None:
    emit(as_json, report.to_dict(), report)
    raise Exit(report.exit_status)


def labels(
    task: Task,
    rename: Annotated[list[str] | None, Option(help="OLD=NEW. Two labels with one new name are merged.")] = None,
    retire: Annotated[list[str] | None, Option(help="A label that no model is to give any more.")] = None,
    restore: Annotated[list[str] | None, Option(help="A retired or merged label to bring back.")] = None,
    file: Annotated[Path | None, Option(help="YAML with the keys rename, retire and restore.")] = None,
    dry_run: DryRun = False,
    domain: Domain = None, base: Base = None, registry: Where = None, as_json: Json = False,
) -> None:  # fmt: skip
    """List a classifier's labels; or rename, merge or retire some, with no training."""
    if wrong := [pair for pair in rename or () if pair.count("=") != 1]:
        raise InputError(f"--rename takes OLD=NEW, not {wrong[0]!r:.80}. For a name with =, use `pipelines.relabel`.")
    found = pipelines.relabel(
        task, rename=dict(pair.split("=") for pair in rename or ()), retire=retire or (), restore=restore or (),
        file=file, dry_run=dry_run, domain=domain, base=base, registry=opened(registry),
    )  # fmt: skip
    emit(as_json, found.to_dict(), found)
