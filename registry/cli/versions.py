"""Commands that look at versions and choose among them."""

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from registry.cli.shell import (
    Base,
    Domain,
    Encoding,
    Json,
    LabelColumn,
    Period,
    Query,
    SummaryColumn,
    Task,
    TextColumn,
    Variant,
    Where,
    emit,
    megabytes,
    named,
    opened,
    which,
)
from registry.errors import say
from registry.values.display import table

if TYPE_CHECKING:
    from registry.values.version import Version

_NOT_SHOWN = ("lineage", "current", "retired", "profile", "future_profile", "settings", "job")
Selector = Annotated[str | None, Argument(help='"TASK, PERIOD", "TASK, PERIOD@VERSION" or a vector\'s id.')]
Number = Annotated[str | None, Option("--version", help="A version's number, or the start of its vector's id.")]


def list_versions(
    query: Query = None, task: Task = None, period: Period = None, domain: Domain = None, base: Base = None,
    variant: Variant = None, registry: Where = None, as_json: Json = False,
) -> None:  # fmt: skip
    """List the current vectors."""
    print_versions(opened(registry).list(query, **which(task, period, domain, base, variant)), as_json)


def history(
    query: Query = None, task: Task = None, period: Period = None, domain: Domain = None, base: Base = None,
    variant: Variant = None, registry: Where = None, as_json: Json = False,
) -> None:  # fmt: skip
    """List every version: current, kept and retired."""
    print_versions(opened(registry).history(query, **which(task, period, domain, base, variant)), as_json)


def show(
    query: Selector = None, version: Number = None, task: Task = None, period: Period = None, domain: Domain = None,
    base: Base = None, variant: Variant = None, registry: Where = None, as_json: Json = False,
) -> None:  # fmt: skip
    """Show a version's lineage, run, scores and size."""
    found = opened(registry).show(query, version, **which(task, period, domain, base, variant))
    fields = {**found, **found["lineage"], "size": megabytes(found["size"])}
    shown = [
        (name, json.dumps(value) if isinstance(value, dict | list) or name == "prompt" else value)
        for name, value in fields.items()
        if name not in _NOT_SHOWN and value not in (None, {}, [])
    ]
    emit(as_json, found, table(shown[0], shown[1:]))


def diff(
    first: Annotated[str, Argument(help='"TASK, PERIOD", "TASK, PERIOD@VERSION" or a vector\'s id.')],
    second: Annotated[str, Argument(help="Likewise.")],
    domain: Domain = None, base: Base = None, variant: Variant = None, registry: Where = None, as_json: Json = False,
) -> None:  # fmt: skip
    """Compare two vectors: cosine and norms, by layer group."""
    found = opened(registry).diff(first, second, domain=domain, base=base, variant=variant)
    rows = [
        (group, *(None if n is None else f"{n:.4g}" for n in (row["cosine"], *row["norms"], row["distance"])))
        for group, row in {"all": found, **found["groups"]}.items()
    ]
    emit(as_json, found, table(("group", "cosine", "first norm", "second norm", "distance"), rows))


def promote(
    query: Selector = None, version: Number = None,
    if_better_on: Annotated[
        str | None, Option(help="A labelled table. Unless it beats the current model there, fail and change nothing.")
    ] = None,
    text: TextColumn = None, label: LabelColumn = None, summary: SummaryColumn = None, encoding: Encoding = "utf-8-sig",
    task: Task = None, period: Period = None, domain: Domain = None, base: Base = None, variant: Variant = None,
    registry: Where = None, as_json: Json = False,
) -> None:  # fmt: skip
    """Make a version current: by default, the period's newest."""
    found = opened(registry).promote(
        query, version, if_better_on=if_better_on, columns=named(text=text, label=label, summary=summary),
        encoding=encoding, **which(task, period, domain, base, variant),
    )  # fmt: skip
    print_version(found, as_json)


def retire(
    query: Selector = None, version: Number = None, task: Task = None, period: Period = None, domain: Domain = None,
    base: Base = None, variant: Variant = None, registry: Where = None, as_json: Json = False,
) -> None:  # fmt: skip
    """Withdraw a version: by default, the current one."""
    where = opened(registry)
    found = where.retire(query, version, **which(task, period, domain, base, variant))
    if not any(current.slot == found.slot for current in where.list()):
        say(f"{found.period} now has no current version. To use an older one, run `tvec promote`.")
    print_version(found, as_json)


def print_versions(versions: Sequence["Version"], as_json: bool) -> None:
    """Print some versions as a table, or as a list in JSON."""
    from registry.values.version import Versions

    if not versions:
        say("No vectors found. Add one with `tvec add`, `tvec pull` or `dvc repro`.")
    if versions or as_json:
        emit(as_json, [version.to_dict() for version in versions], Versions(versions))


def print_version(version: "Version", as_json: bool) -> None:
    """Print one version as a table, or as an object in JSON."""
    from registry.values.version import Versions

    emit(as_json, version.to_dict(), Versions([version]))
