"""Commands that look at versions and choose among them."""

import json
from typing import Annotated, Any

from typer import Argument, Option

from registry.cli.options import AnySeries, Opened, Query, Undated, Which, Why
from registry.cli.shell import Printed, megabytes
from registry.errors import say
from registry.values.display import table

_NOT_SHOWN = ("lineage", "current", "retired", "profile", "future_profile", "settings", "job", "losses")
_SELECTOR = """"TASK, PERIOD", "TASK, PERIOD@VERSION" or a vector's id."""
Selector = Annotated[str | None, Argument(help=_SELECTOR)]
Number = Annotated[str | None, Option("--version", help="A version's number, or the start of its vector's id.")]


def list_versions(which: Which, registry: Opened, query: Query = None) -> Printed:
    """List the current vectors."""
    return listed(registry.list(query, **which))


def history(which: Which, registry: Opened, query: Query = None) -> Printed:
    """List every version: current, kept and retired."""
    return listed(registry.history(query, **which))


def show(which: Which, registry: Opened, query: Selector = None, version: Number = None) -> Printed:
    """Show a version's lineage, run, scores and size."""
    found = registry.show(query, version, **which)
    fields = {**found, **found["lineage"], "size": megabytes(found["size"])}
    shown = [
        (name, json.dumps(value) if isinstance(value, dict | list) or name == "prompt" else value)
        for name, value in fields.items()
        if name not in _NOT_SHOWN and value not in (None, {}, [])
    ]
    return Printed(found, table(shown[0], shown[1:]))


def diff(
    first: Annotated[str, Argument(help=_SELECTOR)],
    second: Annotated[str, Argument(help="Likewise.")],
    series: AnySeries,
    registry: Opened,
) -> Printed:
    """Compare two vectors: cosine and norms, by layer group."""
    found = registry.diff(first, second, **series)
    rows = [
        (group, *(None if n is None else f"{n:.4g}" for n in (row["cosine"], *row["norms"], row["distance"])))
        for group, row in {"all": found, **found["groups"]}.items()
    ]
    return Printed(found, table(("group", "cosine", "first norm", "second norm", "distance"), rows))


def promote(
    which: Which,
    reading: Undated,
    registry: Opened,
    query: Selector = None,
    version: Number = None,
    if_better_on: Annotated[
        str | None, Option(help="A labelled table. Unless it beats the current model there, fail and change nothing.")
    ] = None,
    fresh: Annotated[bool, Option("--fresh", help="Vouch that neither model has learnt from that table.")] = False,
    why: Why = None,
) -> Printed:
    """Make a version current: by default, the period's newest."""
    return listed(registry.promote(query, version, if_better_on=if_better_on, fresh=fresh, why=why, **reading, **which))


def retire(which: Which, registry: Opened, query: Selector = None, version: Number = None, why: Why = None) -> Printed:
    """Withdraw a version: by default, the current one."""
    found = registry.retire(query, version, why=why, **which)
    if not any(current.slot == found.slot for current in registry.list()):
        say(f"{found.period} now has no current version. To use an older one, run `tvec promote`.")
    return listed(found)


def listed(versions: Any) -> Printed:
    """A version, or a list of them, as a table."""
    from registry.values.version import Versions

    if not isinstance(versions, list):
        return Printed(versions.to_dict(), Versions([versions]))
    if not versions:
        say("No vectors found. Add one with `tvec add`, `tvec pull` or `dvc repro`.")
    return Printed([version.to_dict() for version in versions], Versions(versions))
