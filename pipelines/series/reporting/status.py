"""`status`: what is live, how good it is on arrival, and whether anything needs a person. No model is loaded."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from pandas import DataFrame, to_datetime

from pipelines.series.journal.alerts import Alert, exit_status
from pipelines.series.journal.entries import Batch
from pipelines.series.journal.steps import last_tried
from pipelines.series.opened import OpenSeries
from pipelines.series.reporting.trend import Trend
from registry.errors import RegistryError, printable
from registry.tasks.bootstrap import decimals
from registry.values.display import METRICS, Result, beside_baselines, minute, table
from registry.values.version import now

_PERIODS_SHOWN = 8
_WEEKS_SHOWN = 4
_WEEKS_IN_JSON = 52


@dataclass(frozen=True, repr=False)
class Status(Result):
    """How a series is."""

    task: str
    as_of: str
    periods: Sequence[dict[str, Any]]
    """For each period: its `live` version and `since` when, any `staged` one, and how many rows are `waiting`."""
    baselines: str | None
    """What linear models score, beside the latest version for which that was measured."""
    alerts: Sequence[Alert]
    trend: Trend

    @staticmethod
    def of(series: OpenSeries) -> "Status":
        """The status of a series."""
        measured = [version for version in series.own.versions if version.origin.baselines and version.current]
        baselines = None
        if version := max(measured, key=lambda version: version.span, default=None):
            beside = beside_baselines(version.score or 0, version.origin.baselines, version.origin.baseline_lead)
            baselines = f"{version.period}, version {version.number}: {beside}"
        alerts = [*series.alerts(), *unfinished_call(series)]
        return Status(series.named, now(), _periods(series), baselines, alerts, Trend(series))

    @property
    def exit_status(self) -> int:
        """As for `update`."""
        return exit_status(self.alerts)

    @property
    def arrivals(self) -> DataFrame:
        """For each week of the rows' dates: the `rows`, the metric with its interval, and the `accuracy`."""
        columns = ["week", "rows", self.trend.all.kind.metric.name, "low", "high", "accuracy"]
        frame = DataFrame(self._weeks(len(self.trend.weeks)), columns=columns)
        return frame.set_index(to_datetime(frame.pop("week")))

    @property
    def metric(self) -> str:
        """The metric, as people call it."""
        name = self.trend.all.kind.metric.name
        return METRICS.get(name, name)

    def to_dict(self) -> dict[str, Any]:
        gain = self.trend.gain()
        return {name: getattr(self, name) for name in ("task", "as_of", "exit_status", "periods", "baselines")} | {
            "on_arrival": self.trend.recent.figures() if self.trend.weeks else None,
            "trend": gain and gain.to_dict(),
            "arrivals": self._weeks(_WEEKS_IN_JSON),
            "alerts": [alert._asdict() for alert in self.alerts],
        }

    def records(self) -> list[dict[str, Any]]:
        return list(self.periods)

    def shown(self) -> list[dict[str, Any]]:
        """The latest periods, and any earlier one that is not at rest."""
        periods = [own for own in self.periods[:-_PERIODS_SHOWN] if own["staged"]] + [*self.periods[-_PERIODS_SHOWN:]]
        return [
            {"period": own["period"], "live version": own["live"], "since": own["since"] and minute(own["since"])}
            | {"staged version": own["staged"], "rows waiting": own["waiting"]}
            for own in periods
        ]

    def shown_weeks(self, count: int) -> list[dict[str, Any]]:
        """The latest weeks, as they are printed."""
        return [
            {"week": str(monday), "rows": len(own.counts), f"{self.metric} on arrival": str(own.estimate())}
            | ({} if own.accuracy is None else {"accuracy": decimals(own.accuracy)})
            for monday, own in list(self.trend.weeks.items())[-count:]
        ]

    def summary(self) -> list[str]:
        """The score on arrival, its trend, and the baselines."""
        recent = self.trend.recent
        sentences = ["No labelled row has come since the first training, so there is no score on arrival yet."]
        if self.trend.weeks:
            accuracy = "" if recent.accuracy is None else f" and accuracy {decimals(recent.accuracy)}"
            rows = f"the latest {len(recent.counts)} rows"
            sentences = [f"On arrival, {self.metric} is {recent.estimate()}{accuracy}, on {rows}."]
        if gain := self.trend.gain():
            rows = f"the {len(self.trend.before.counts)} before them"
            sentences.append(f"Against {rows} that is {gain.verdict}: a gain of {gain}.")
        return [*sentences, *filter(None, [self.baselines])]

    def notes(self) -> list[str]:
        return [*self.summary(), *(map(str, self.alerts) if self.alerts else ["Nothing needs you."])]

    def __repr__(self) -> str:
        return printable(f"{self.task}, as of {minute(self.as_of)} UTC\n") + super().__repr__()

    def _tables(self, form: str) -> list[str]:
        weeks = self.shown_weeks(_WEEKS_SHOWN)
        own = [table(list(weeks[0]), (list(week.values()) for week in weeks), form)] if weeks else []
        return [*super()._tables(form), *own]

    def _weeks(self, count: int) -> list[dict[str, Any]]:
        return [{"week": str(monday), **own.figures()} for monday, own in list(self.trend.weeks.items())[-count:]]


class Statuses(list[Status]):
    """The status of each series of a registry."""

    @property
    def alerts(self) -> list[Alert]:
        """All of their alerts."""
        return [alert for status in self for alert in status.alerts]

    @property
    def exit_status(self) -> int:
        """As for `update`, over all of them."""
        return exit_status(self.alerts)

    def to_dict(self) -> dict[str, Any]:
        """Everything, as plain JSON values."""
        return {"exit_status": self.exit_status, "series": [status.to_dict() for status in self]}

    def __repr__(self) -> str:
        return "\n\n".join(map(repr, self)) or "There is no series yet. To start one, run `tvec train`."


def unfinished_call(series: OpenSeries) -> list[Alert]:
    """An alert, if the last call neither came to rest nor failed, and no call holds the series now."""
    state = series.state
    if state.call.number > state.last_rest and not state.failed:
        with suppress(RegistryError, OSError), series.journal.store.lock(wait=False):
            if not series.journal.has_grown():
                message = f"The call to `{state.call.command}` of {minute(state.call.time)} did not end."
                return [Alert("failed", message, f"tvec update {series.named}")]
    return []


def _periods(series: OpenSeries) -> list[dict[str, Any]]:
    state = series.state
    sizes = series.rows().table.value_counts(["period", "batch"]).to_dict()
    periods = []
    for period in state.in_order():
        own = state.periods[period]
        live = series.version_of(own.live) if own.live else None
        tried = last_tried(state, series, period)
        is_staged = tried and tried is not own.live and tried.vector not in own.retired
        staged = series.version_of(tried) if tried and is_staged else None
        unread = (a.entry for a in own.arrivals if not (tried and a.was_read_by(tried, [period])))
        waiting = sum(sizes.get((period, entry.id), 0) for entry in unread if isinstance(entry, Batch))
        if live or staged or waiting:
            since = own.since.time if live and own.since else None
            numbers = {"live": live and live.number, "staged": staged and staged.number}
            periods.append({"period": period, "since": since, "waiting": waiting} | numbers)
    return periods
