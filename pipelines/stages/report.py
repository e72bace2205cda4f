"""The stage that writes the report."""

from pipelines.project.layout import Project
from pipelines.report.page import write_report
from pipelines.stages.train import syncing, train_all
from registry.api import backend_of
from registry.values.index import Index


def report(project: Project) -> None:
    """Write the page. It judges what will be served once the last stage has registered this run's vectors."""

    def index_after_the_gate(entry: str) -> Index:
        with syncing(project, entry, registers=False) as sync:
            train_all(sync, sync.upkeep.trainer.finish)
            return sync.upkeep.history.index

    write_report(project, project.report, backend_of(project.registry), index_after_the_gate)
