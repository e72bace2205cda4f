"""Commands that score a model, and look at what was measured."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from registry.cli.shell import (
    Base,
    Domain,
    Encoding,
    Json,
    LabelColumn,
    Query,
    SummaryColumn,
    TextColumn,
    Variant,
    Where,
    check_new,
    emit,
    named,
    opened,
)


def score(
    query: Annotated[str, Argument(help='"TASK", "TASK, PERIOD" or "TASK, PERIOD@VERSION".')],
    data: Annotated[str, Option(help="A table of texts with their answers.")],
    against: Annotated[
        str | None, Option(help="`current`, for what that period resolves to now; or another query.")
    ] = None,
    method: Annotated[str | None, Option(help="As for `tvec resolve`.")] = None,
    errors: Annotated[Path | None, Option(help="Write a classifier's wrong rows to this new table.")] = None,
    text: TextColumn = None, label: LabelColumn = None, summary: SummaryColumn = None, encoding: Encoding = "utf-8-sig",
    domain: Domain = None, base: Base = None, variant: Variant = None, registry: Where = None, as_json: Json = False,
) -> None:  # fmt: skip
    """Measure a model on your rows, beside its baseline or another model."""
    from registry.tables.write import write_table

    check_new(errors)
    where = opened(registry)
    found, rival = where.resolve(query, method=method, domain=domain, base=base, variant=variant), None
    if against == "current":
        plan = found.plan
        rival = where.resolve(plan.task, plan.period, domain=plan.domain, base=plan.base, variant=plan.variant)
    elif against:
        rival = where.resolve(against, domain=domain, base=base, variant=variant)
    result = found.score(data, against=rival, columns=named(text=text, label=label, summary=summary), encoding=encoding)
    if errors:
        write_table(errors, result.wrong_rows)
    emit(as_json, result.to_dict() | {"plan": found.plan.to_dict()}, f"{found.plan.formula}\n{result}")


def evidence(
    task: Query = None, domain: Domain = None, base: Base = None, registry: Where = None, as_json: Json = False
) -> None:
    """List the backtests and tuning that `resolve` follows."""
    found = opened(registry).evidence(task, domain=domain, base=base)
    lines = [f"{e.id[:12]}  {e.series.task}, {e.subject}: {e.summary}" for e in found]
    fields = [{"id": e.id, **e.model_dump(mode="json")} for e in found]
    emit(as_json, fields, "\n".join(lines) or "There is none that holds. `tvec backtest` records some.")


def withdraw(
    which: Annotated[str, Argument(help='An id, "TASK, PERIOD" for its tuning, or "TASK" for all.')],
    domain: Domain = None, base: Base = None, registry: Where = None, as_json: Json = False,
) -> None:  # fmt: skip
    """Stop `resolve` from following some evidence."""
    found = opened(registry).withdraw(which, domain=domain, base=base)
    emit(as_json, [e.id for e in found], "\n".join(f"Withdrew the {e.subject}, {e.id[:12]}." for e in found))
