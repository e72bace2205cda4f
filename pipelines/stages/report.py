"""The stage that writes the report."""

from pipelines.project.layout import Project
from pipelines.report.page import write_report


def report(project: Project) -> None:
    """Write the page from the project's own results."""
    write_report(project, project.report)
