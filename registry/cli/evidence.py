"""Commands that score a model, and look at what was measured."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from registry.cli.options import AnySeries, Opened, Query, Undated
from registry.cli.shell import Printed, check_new


def score(
    query: Annotated[str, Argument(help='"TASK", "TASK, PERIOD" or "TASK, PERIOD@VERSION".')],
    data: Annotated[str, Option(help="A table of texts with their answers.")],
    reading: Undated,
    series: AnySeries,
    registry: Opened,
    against: Annotated[
        str | None, Option(help="`current`, for what that period resolves to now; or another query.")
    ] = None,
    method: Annotated[str | None, Option(help="As for `tvec resolve`.")] = None,
    errors: Annotated[Path | None, Option(help="Write a classifier's wrong rows to this new table.")] = None,
    rouge: Annotated[bool, Option("--rouge", help="Also have a chat model write each answer, for ROUGE-L.")] = False,
) -> Printed:
    """Measure a model on your rows, beside its baseline or another model."""
    from registry.data.tables.write import write_table

    check_new(errors)
    found = registry.resolve(query, method=method, **series)
    plan = found.plan
    rival = None
    if against == "current":
        rival = registry.resolve(plan.task, plan.period, domain=plan.domain, base=plan.base, variant=plan.variant)
    elif against:
        rival = registry.resolve(against, **series)
    result = found.score(data, against=rival, rouge=rouge, **reading)
    if errors:
        write_table(errors, result.wrong_rows)
    return Printed(result.to_dict() | {"plan": plan.to_dict()}, f"{plan.formula}\n{result}")


def evidence(series: AnySeries, registry: Opened, task: Query = None) -> Printed:
    """List the tuning, backtests and trials of sums that `resolve` follows."""
    found = registry.evidence(task, **series)
    lines = [f"{e.id[:12]}  {e.series.task}, {e.subject}: {e.summary}" for e in found]
    fields = [{"id": e.id, **e.model_dump(mode="json")} for e in found]
    return Printed(fields, "\n".join(lines) or "There is none that holds. `tvec backtest` records some.")


def withdraw(
    which: Annotated[str, Argument(help='An id, "TASK, PERIOD" for its tuning, or "TASK" for all.')],
    series: AnySeries,
    registry: Opened,
) -> Printed:
    """Stop `resolve` from following some evidence."""
    found = registry.withdraw(which, **series)
    return Printed([e.id for e in found], "\n".join(f"Withdrew the {e.subject}, {e.id[:12]}." for e in found))
