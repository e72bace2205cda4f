"""The stage that writes the report."""

from pathlib import Path

from pipelines.project.layout import Project
from pipelines.report.page import TaskSection, write_page
from pipelines.report.sections import of_task
from pipelines.series.opening import find_series, looking_at
from pipelines.series.reporting.publishing import section_of
from pipelines.series.reporting.status import Status
from pipelines.training.trainer import Trainer
from registry.api import backend_of
from registry.backend import Backend
from registry.planning.query import Query


def report(project: Project) -> None:
    """Write the page. If the last stage then keeps a new vector out, that writes it again."""
    write_report(project, project.report, backend_of(project.registry), with_status=False)


def write_report(project: Project, path: Path, backend: Backend, with_status: bool = True) -> None:
    """Write the page for all of a project's tasks. A stage that runs before they are registered has no status."""
    sections = []
    for entry, task in project.params.tasks.items():
        section = of_task(project, entry, backend)
        base = Trainer.of(project, entry).base.manifest.id
        if with_status and find_series(backend, query := Query(task.name, domain=task.domain, base=base)):
            section = _opened_by(status_section(backend, query), section)
        sections.append(section)
    write_page(path, project.params.domain, sections)


def status_section(backend: Backend, query: Query) -> TaskSection:
    """The section that any series has, with or without a project."""
    with looking_at(backend, query) as series:
        return section_of(series, Status.of(series))


def _opened_by(status: TaskSection, own: TaskSection) -> TaskSection:
    """An alert counts for more than the project's advice."""
    return own._replace(
        standing=f"{status.standing} {own.standing}",
        advice=status.advice if status.advice and status.advice.commands else own.advice,
        findings=[*status.findings, *own.findings],
    )
