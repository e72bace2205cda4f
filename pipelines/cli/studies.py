"""Commands for the report and the paper's experiments."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from registry.cli.options import InSeries, Opened
from registry.cli.shell import Printed
from registry.errors import InputError, say
from registry.values.display import table

SCORES = "A table with train_period, eval_period, one metric and optionally cosine."
Metric = Annotated[str | None, Option(help="The metric's column, if there are several.")]
Direction = Annotated[bool | None, Option("--higher-is-better/--lower-is-better", help="If its name does not say.")]


def analyze(
    scores: Annotated[Path, Argument(help=SCORES)],
    metric: Metric = None,
    higher: Direction = None,
) -> Printed:
    """TD score, seasonality and correlation with cosine, from any table of scores."""
    from pipelines.experiments.score_tables import read_matrix

    found = read_matrix(scores, metric, higher).summary()
    flat = found | {f"seasonality.{name}": value for name, value in found["seasonality"].items()}
    flat |= {name: f"{flat[name]:.3f} ({low:.3f} to {high:.3f})" for name, (low, high) in found["intervals"].items()}
    rows = [(n, f"{v:.3f}" if isinstance(v, float) else v) for n, v in flat.items() if not isinstance(v, dict)]
    return Printed(found, table(rows[0], rows[1:]))


def report(
    series: InSeries,
    source: Annotated[
        str | None, Argument(metavar="[TASK or SCORES]", help=f"A task. Or: {SCORES} Default: this project's results.")
    ] = None,
    out: Annotated[Path | None, Option(help="Default: report.html, or a project's outputs/report.html.")] = None,
    metric: Metric = None,
    higher: Direction = None,
) -> Printed:
    """Write one HTML page that says how the models are and what to do. A project's is also logged to MLflow."""
    from pipelines.experiments.score_tables import read_matrix
    from pipelines.project.layout import Project
    from pipelines.report import page, sections
    from pipelines.stages.register import log_report
    from pipelines.stages.report import status_section, write_report
    from registry.api import backend_of
    from registry.planning.query import Query

    backend = backend_of(series["registry"])
    out = out or (Path("report.html") if source else Project().report)
    if not source:
        write_report(project := Project(), out, backend)
        log_report(backend, project, out)
    elif (scores := Path(source)).suffix or scores.is_file():
        page.write_page(out, scores.name, [sections.of_table(scores.stem, read_matrix(scores, metric, higher))])
    else:
        query = Query.of(task=source, domain=series.get("domain"), base=series.get("base"))
        page.write_page(out, source, [status_section(backend, query)])
    return Printed({"out": str(out)}, f"Wrote {out}, and its figures to {page.figures_of(out)}")


def soup(
    task: Annotated[str, Argument(help="A task of this project that has run the experiment `soups`.")],
    registry: Opened,
    out: Annotated[Path | None, Option(help="Write the model here.")] = None,
    greedy: Annotated[bool, Option("--greedy/--uniform", help="Which soup.")] = True,
) -> object:
    """Print the plan of a task's soup; with --out, build it."""
    from pipelines.project.layout import Project
    from registry.store.files import read_json

    project = Project()
    if "soups" not in project.task(task).experiments or not (path := project.results(task) / "soups.json").is_file():
        raise InputError(f"Add `soups` to tasks.{task}.experiments in params.yaml, and run `dvc repro`.")
    found = registry.build(read_json(path)["values"]["plans"]["greedy" if greedy else "uniform"])
    if out:
        say(f"Wrote {found.save(out)}")
    return found.plan
