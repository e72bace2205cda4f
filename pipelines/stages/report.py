"""Write a project's report."""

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
    """The stage that the `dvc.yaml` of a project from 0.4 or earlier runs before `register`."""
    write_report(project, project.report, backend_of(project.registry))


def write_report(project: Project, path: Path, backend: Backend) -> None:
    """Write the page for all of a project's tasks."""
    sections = []
    for entry, task in project.params.tasks.items():
        section = of_task(project, entry, backend)
        base = Trainer.of(project, entry).base.manifest.id
        if find_series(backend, query := Query(task.name, domain=task.domain, base=base)):
            section = _opened_by(status_section(backend, query), section)
        sections.append(section)
    write_page(path, project.params.domain, sections)


def status_section(backend: Backend, query: Query) -> TaskSection:
    """The section that any series has, with or without a project."""
    with looking_at(backend, query) as series:
        return section_of(series, Status.of(series))


def _opened_by(status: TaskSection, own: TaskSection) -> TaskSection:
    return own._replace(
        standing=f"{status.standing} {own.standing}",
        alerts=status.alerts,
        findings=[*status.findings, *own.findings],
    )
