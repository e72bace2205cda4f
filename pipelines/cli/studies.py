"""Commands that measure what the arithmetic buys."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from pipelines.cli.options import (
    SOURCE,
    DateColumn,
    DateFormat,
    Encoding,
    LabelColumn,
    SummaryColumn,
    TextColumn,
    data_at,
)
from registry.cli.shell import Base, Domain, Json, Where, emit, opened, say
from registry.errors import InputError
from registry.values.display import table

SCORES = "A table with train_period, eval_period, one metric and optionally cosine."
Metric = Annotated[str | None, Option(help="The metric's column, if there are several.")]
Direction = Annotated[bool | None, Option("--higher-is-better/--lower-is-better", help="If its name does not say.")]
Budget = Annotated[int, Option(help="Evaluations for each search.", min=1)]
Rows = Annotated[int, Option(help="The most rows to use of each split.", min=1)]


def analyze(
    scores: Annotated[Path, Argument(help=SCORES)],
    metric: Metric = None,
    higher: Direction = None,
    as_json: Json = False,
) -> None:
    """TD score, seasonality and correlation with cosine, from any table of scores."""
    from pipelines.experiments.score_tables import read_matrix

    found = read_matrix(scores, metric, higher).summary()
    flat = found | {f"seasonality.{name}": value for name, value in found["seasonality"].items()}
    rows = [(n, f"{v:.3f}" if isinstance(v, float) else v) for n, v in flat.items() if n != "seasonality"]
    emit(as_json, found, table(rows[0], rows[1:]))


def report(
    scores: Annotated[Path | None, Argument(help=f"{SCORES} Default: this project's results.")] = None,
    out: Annotated[Path, Option(help="The page to write.")] = Path("report.html"),
    metric: Metric = None, higher: Direction = None, registry: Where = None, as_json: Json = False,
) -> None:  # fmt: skip
    """Write the project's experiments and backtests as one HTML page, and log it to MLflow."""
    from pipelines.experiments.score_tables import read_matrix
    from pipelines.report import page

    if scores:
        page.write_page(out, scores.name, {scores.stem: page.findings_in(read_matrix(scores, metric, higher))})
    else:
        from pipelines.evidence.results import findings_by_entry
        from pipelines.project.layout import Project
        from pipelines.stages.register import log_report
        from pipelines.tracking import Tracker

        project, where = Project(), opened(registry)
        page.write_report(project, out, findings_by_entry(project, where))
        log_report(Tracker(where._location), project, out)
    emit(as_json, {"out": str(out)}, f"Wrote {out}")


def soup(
    task: Annotated[str, Argument(help="A task of this project that has run the experiment `soups`.")],
    out: Annotated[Path | None, Option(help="Write the model here.")] = None,
    greedy: Annotated[bool, Option("--greedy/--uniform", help="Which soup.")] = True,
    registry: Where = None, as_json: Json = False,
) -> None:  # fmt: skip
    """Print the plan of a task's soup; with --out, build it."""
    from pipelines.project.layout import Project
    from registry.files import read_json

    project = Project()
    if "soups" not in project.task(task).experiments or not (path := project.results(task) / "soups.json").is_file():
        raise InputError(f"Add `soups` to tasks.{task}.experiments in params.yaml, and run `dvc repro`.")
    found = opened(registry).build(read_json(path)["values"]["plans"]["greedy" if greedy else "uniform"])
    if out:
        say(f"Wrote {found.save(out)}")
    emit(as_json, found.plan.to_dict(), found.plan)


def backtest(
    task: Annotated[str, Argument(help="The task.")],
    data: Annotated[str | None, Option(help=f"{SOURCE} Default: this project's splits.")] = None,
    budget: Budget = 24, rows: Rows = 1000,
    date: DateColumn = None, text: TextColumn = None, label: LabelColumn = None, summary: SummaryColumn = None,
    date_format: DateFormat = None, encoding: Encoding = "utf-8-sig",
    domain: Domain = None, base: Base = None, registry: Where = None, as_json: Json = False,
) -> None:  # fmt: skip
    """Hide each period in turn, and record which method resolves gaps and the future best."""
    from pipelines.evidence import backtest as backtesting
    from pipelines.evidence.inputs import Subject
    from pipelines.evidence.results import as_text
    from registry.planning.query import Query

    subject = Subject(opened(registry), Query.of(task=task, domain=domain, base=base))
    source = data_at(data, date_format, encoding, date=date, text=text, label=label, summary=summary) if data else None
    found = backtesting.backtest(*subject.study(source, rows), budget)
    subject.record(found)
    emit(
        as_json,
        {e.scope: {"id": e.id, **e.model_dump(mode="json")} for e in found},
        "\n\n".join(map(as_text, found)),
    )


def tune(
    query: Annotated[str, Argument(help='A task and a period, as in "PoliAff, 2018".')],
    data: Annotated[str, Option(help="A table of texts from that period, with or without their answers.")],
    budget: Budget = 24, rows: Rows = 1000,
    date: DateColumn = None, text: TextColumn = None, label: LabelColumn = None, summary: SummaryColumn = None,
    date_format: DateFormat = None, encoding: Encoding = "utf-8-sig",
    domain: Domain = None, base: Base = None, registry: Where = None, as_json: Json = False,
) -> None:  # fmt: skip
    """Fit the weights for one period, and record them if held-out rows confirm the gain."""
    from pipelines.evidence import tune as tuning
    from pipelines.evidence.inputs import Subject
    from registry.planning.query import Query

    asked = Query.of(query, domain=domain, base=base)
    subject = Subject(opened(registry), asked)
    source = data_at(data, date_format, encoding, date=date, text=text, label=label, summary=summary)
    found = tuning.tune(subject, asked.needs_period(), source, rows, budget)
    subject.record([found])
    (plan,) = subject.registry._plans([asked])
    emit(as_json, {"id": found.id, **found.model_dump(mode="json"), "plan": plan.to_dict()}, plan)
