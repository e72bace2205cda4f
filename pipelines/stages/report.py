"""The stage that writes the report."""

from pipelines.project.layout import Project
from pipelines.report.page import write_report
from registry.api import backend_of


def report(project: Project) -> None:
    """Write the page. If the last stage then keeps a new vector out, that writes it again."""
    write_report(project, project.report, backend_of(project.registry))
