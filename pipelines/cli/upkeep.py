"""Commands that keep a series alive: train it once, update it on a schedule, and change its labels."""

from typing import Annotated, Any, Literal

from typer import Exit, Option

import pipelines
from pipelines.cli.adding import Kind
from pipelines.cli.measuring import MaxDrop, Task
from pipelines.cli.options import SOURCE, DateColumn, DateFormat, reading
from registry.cli.shell import Base, Domain, Encoding, Json, LabelColumn, SummaryColumn, TextColumn, Where, emit, opened
from registry.cli.versions import print_versions
from registry.errors import InputError

Data = Annotated[str, Option(help=SOURCE)]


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
    input_tokens: Annotated[int | None, Option(help="Texts are cut to this length.")] = None,
    max_train: Annotated[int | None, Option(help="The most rows that a period trains on.", min=1)] = None,
    promote: Annotated[
        Literal["always", "baseline", "better", "never"] | None, Option(help="When a vector goes live.")
    ] = None,
    date: DateColumn = None, text: TextColumn = None, label: LabelColumn = None, summary: SummaryColumn = None,
    date_format: DateFormat = None, encoding: Encoding = "utf-8-sig",
    domain: Domain = None, registry: Where = None, as_json: Json = False,
) -> None:  # fmt: skip
    """Train each period of a table. Later calls, and `update`, inherit these settings."""
    settings = reading(date_format, encoding, date=date, text=text, label=label, summary=summary)
    keys: dict[str, Any] = {"by": by, "base": base, "kind": kind, "periods": periods and periods.split(",")}
    keys |= {"input_tokens": input_tokens, "promote": promote, "domain": domain}
    keys |= {"data": settings | ({"max_rows": {"train": max_train}} if max_train else {})}
    given = {name: value for name, value in keys.items() if value is not None}
    versions = pipelines.train(data, task=task, registry=opened(registry), **given)
    print_versions(versions, as_json)


def update(
    task: Task, data: Data,
    dry_run: Annotated[bool, Option("--dry-run", help="Only say what would be trained.")] = False,
    max_drop: MaxDrop = None,
    date: DateColumn = None, text: TextColumn = None, label: LabelColumn = None, summary: SummaryColumn = None,
    date_format: DateFormat = None, encoding: Encoding = "utf-8-sig",
    domain: Domain = None, base: Base = None, registry: Where = None, as_json: Json = False,
) -> None:  # fmt: skip
    """Take in new, late and corrected rows, and check those without labels.

    It exits with 4 if a new version was only staged, or else with 3 if the model is stale.
    """
    found = pipelines.update(
        task, data, dry_run=dry_run, max_drop=max_drop,
        data=reading(date_format, encoding, date=date, text=text, label=label, summary=summary),
        domain=domain, base=base, registry=opened(registry),
    )  # fmt: skip
    emit(as_json, found.to_dict(), found)
    raise Exit(found.exit_status)


def labels(
    task: Task,
    rename: Annotated[list[str] | None, Option(help="OLD=NEW. Two labels with one new name are merged.")] = None,
    retire: Annotated[list[str] | None, Option(help="A label that no model is to give any more.")] = None,
    restore: Annotated[list[str] | None, Option(help="A retired label to bring back.")] = None,
    domain: Domain = None, base: Base = None, registry: Where = None, as_json: Json = False,
) -> None:  # fmt: skip
    """List a classifier's labels; or rename, merge or retire some, with no training."""
    if wrong := [pair for pair in rename or () if pair.count("=") != 1]:
        raise InputError(f"--rename takes OLD=NEW, not {wrong[0]!r:.80}. For a name with =, use `pipelines.relabel`.")
    found = pipelines.relabel(
        task, rename=dict(pair.split("=") for pair in rename or ()), retire=retire or (), restore=restore or (),
        domain=domain, base=base, registry=opened(registry),
    )  # fmt: skip
    emit(as_json, found.to_dict(), found)
