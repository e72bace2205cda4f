"""A series' status where its owner looks: at the top of a report, and in MLflow."""

import math
from collections.abc import Iterable
from datetime import date

from pipelines.experiments.findings import Curves, Finding, TextTable, with_gaps
from pipelines.report.page import Advice, TaskSection, render
from pipelines.series.journal.entries import Batch, Looked, Served, Trained
from pipelines.series.opened import OpenSeries
from pipelines.series.reporting.status import Status
from registry.errors import RegistryError, some, warn
from registry.values.display import minute

_WEEKS_IN_TABLE = 8
_WEEKS_DRAWN = 156


def section_of(series: OpenSeries, status: Status) -> TaskSection:
    """The report's section for a series."""
    findings = [Finding(title="What is live", sentence="", tables=_table(status.shown()))]
    if status.trend.weeks:
        findings.insert(0, _on_arrival(series, status))
    standing = " ".join([f"As of {minute(status.as_of)} UTC.", *status.summary()])
    alerts = list(map(str, status.alerts))
    return TaskSection(series.named, standing, Advice("Nothing needs you.", []), findings, alerts=alerts)


def publish(series: OpenSeries) -> None:
    """Bring the series' report, its score on arrival and its page in MLflow up to date. Nothing depends on those."""
    if not (versions := series.own.versions):
        return
    status = Status.of(series)
    figures = status.trend.recent.figures() if status.trend.weeks else {}
    names = (series.kind.metric.name, "accuracy")
    metrics = {f"{name}_on_arrival": figures[name] for name in names if figures.get(name) is not None}
    live = [f"{own['period']} (version {own['live']})" for own in reversed(status.periods) if own["live"]]
    lines = [f"As of {minute(status.as_of)} UTC, live: {some(live, 8) or 'none'}.", *status.notes()]
    page = render(series.key.task, [section_of(series, status)])
    try:
        series.backend.tracker().log_status(versions[0], lines, page, metrics, len(series.state.arrivals))
    except RegistryError as error:
        warn(f"MLflow's page for {series.key.task} is not up to date. {error}")


def _on_arrival(series: OpenSeries, status: Status) -> Finding:
    weeks = dict(list(status.trend.weeks.items())[-_WEEKS_DRAWN:])
    lines = {status.metric: [own.value for own in weeks.values()]}
    if status.trend.all.accuracy is not None:
        lines["accuracy"] = [own.accuracy or 0 for own in weeks.values()]
    first = min(weeks).toordinal()
    figure = Curves(
        title="The score on arrival, by week",
        x_label="the rows' dates",
        y_label=f"{'higher' if series.kind.metric.higher_is_better else 'lower'} is better",
        x=list(map(date.toordinal, weeks)),
        ticks=list(map(str, weeks)),
        lines=dict(zip(lines, with_gaps(lines.values()), strict=True)),
        marks={name: [day for day in days if day >= first] for name, days in _events(series).items()},
    )
    sentence = "An event is marked at the date of the newest row that had come by then."
    tables = _table(status.shown_weeks(_WEEKS_IN_TABLE))
    return Finding(title="On arrival", sentence=sentence, figures=[figure], tables=tables)


def _events(series: OpenSeries) -> dict[str, list[float]]:
    """The days of promotions, rollbacks and held batches."""
    log = series.kept.log
    latest = log[log["day"] <= date.today().toordinal() + 1].groupby("batch")["day"].max().to_dict()
    held = {arrival.entry.number for arrival in series.state.arrivals if any(s == "held" for _, s in arrival.statuses)}
    events: dict[str, list[float]] = {"went live": [], "rolled back": [], "held": []}
    day = -math.inf
    for entry in series.state.entries:
        match entry:
            case Batch():
                day = max(day, latest.get(entry.id, day))
                events["held"] += [day] if entry.number in held else []
            case Trained(outcome="live") | Looked(verdict="ahead"):
                events["went live"].append(day)
            case Looked(verdict="behind"):
                events["rolled back"].append(day)
            case Served():
                versions = reversed(series.state.periods[entry.period].versions)
                newest = (version.vector for version in versions if version.number < entry.number)
                events["went live" if entry.vector == next(newest, "") else "rolled back"].append(day)
    return events


def _table(rows: Iterable[dict[str, object]]) -> list[TextTable]:
    cells = [{name: "-" if cell is None else str(cell) for name, cell in row.items()} for row in rows]
    return [TextTable(header=list(cells[0]), rows=[list(row.values()) for row in cells])] if cells else []
