"""Gather findings and write the page."""

from base64 import b64encode
from collections.abc import Mapping, Sequence
from pathlib import Path

from jinja2 import Environment, PackageLoader

from pipelines.experiments import misalignment, seasonality, similarity
from pipelines.experiments.findings import Finding
from pipelines.experiments.score_tables import read_matrix
from pipelines.project.layout import Project
from pipelines.report.figures import png
from pipelines.scoring.matrix import Matrix
from registry.errors import InputError
from registry.files import read_at_most, write_file


def findings_of(project: Project, entry: str) -> list[Finding]:
    """The misalignment matrix is always there, since it costs nothing."""
    results = project.results(entry)
    paths = [results / f"{name}.json" for name in project.task(entry).experiments if name != "misalignment"]
    if missing := [path for path in (results / "scores.csv", *paths) if not path.is_file()]:
        raise InputError(f"There is no {missing[0]} yet. Run `dvc repro`.")
    stored = [Finding.parse(read_at_most(path, Finding.limit), path) for path in paths]
    return [misalignment.of_matrix(read_matrix(results / "scores.csv")), *stored]


def findings_in(matrix: Matrix) -> list[Finding]:
    return [experiment.of_matrix(matrix) for experiment in (misalignment, seasonality, similarity)]


def write_page(path: Path, title: str, sections: Mapping[str, Sequence[Finding]]) -> None:
    templates = Environment(loader=PackageLoader(__package__, ""), autoescape=True, trim_blocks=True)
    templates.filters["image"] = lambda figure: f"data:image/png;base64,{b64encode(png(figure)).decode()}"
    write_file(path, templates.get_template("page.jinja").render(title=title, sections=sections).encode())


def write_report(project: Project, path: Path, more: Mapping[str, Sequence[Finding]]) -> None:
    sections = {entry: [*findings_of(project, entry), *more.get(entry, ())] for entry in project.params.tasks}
    write_page(path, f"{project.params.domain} on {Path(project.params.base.model).name}", sections)
