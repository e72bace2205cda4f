"""Evidence as text, and as a part of the report."""

from pipelines.bootstrap import Estimate
from pipelines.findings import Finding, Table
from pipelines.project import Project
from registry import planner
from registry.api import Registry
from registry.cli.shell import table
from registry.evidence import Evidence

_TITLES = {"gap": "Backtest of gaps", "future": "Backtest of the future"}


def as_finding(evidence: Evidence) -> Finding:
    rows = [
        [
            row["method"],
            f"{row['score']:.4g}",
            str(Estimate(*row["gain"])),
            "{:.0%} ({:.0%} to {:.0%})".format(*row["gap_closed"]) if row["gap_closed"] else "-",
        ]
        for row in evidence.details.get("table", ())
    ]
    header = ["method", f"mean test {evidence.metric}", "gain over nearest", "share of the gap closed"]
    return Finding(
        title=_TITLES.get(evidence.scope, f"Tuned for {evidence.period}"),
        sentence=evidence.summary,
        tables=[Table(header=header, rows=rows)] if rows else [],
    )


def as_text(evidence: Evidence) -> str:
    finding = as_finding(evidence)
    return "\n".join([*(table(found.header, found.rows) for found in finding.tables), finding.sentence])


def findings_by_entry(project: Project, registry: Registry) -> dict[str, list[Finding]]:
    """The newest evidence of each kind that still holds."""
    index, findings = registry._location.catalog.read().index, {}
    for entry, task in project.params.tasks.items():
        own = [series for series in index.series if (series.domain, series.task) == (task.domain, task.name)]
        held = [e for series in own for e in registry._evidence(index, series) if not planner.lapsed(e, index)]
        newest = {(e.series, e.scope, e.period): e for e in sorted(held, key=lambda e: e.created)}
        findings[entry] = list(map(as_finding, newest.values()))
    return findings
