"""`log`: a series' journal as people read it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pipelines.series.journal import entries as journal
from pipelines.series.opened import OpenSeries
from pipelines.series.reporting.summary import listed
from registry.values.display import Result, minute

_OUTCOMES = {"live": "went live", "repair": "is live", "known": "came from elsewhere"}


@dataclass(frozen=True, repr=False)
class Log(Result):
    """What happened to a series, when, by whom and why."""

    entries: Sequence[dict[str, Any]]

    @staticmethod
    def of(series: OpenSeries) -> "Log":
        """The log of a series. It leaves out the entries that only mark a call's start and end."""
        arrivals = {arrival.entry.number: listed(series, arrival) for arrival in series.state.arrivals}
        found = []
        for entry in series.state.entries:
            batch = arrivals.get(entry.number)
            if what := f"Batch {batch.batch}: {batch.summary}" if batch else _told(series, entry):
                why = None if isinstance(entry, journal.Relabelled) else entry.note
                fields = entry.model_dump(include={"number", "time", "by", "kind"})
                found.append(fields | {"what": what, "why": why})
        return Log(found)

    def to_dict(self) -> dict[str, Any]:
        return {"entries": self.records()}

    def records(self) -> list[dict[str, Any]]:
        return list(self.entries)

    def shown(self) -> list[dict[str, Any]]:
        return [
            {"time": minute(entry["time"]), **{name: entry[name] for name in ("by", "what", "why")}}
            for entry in self.entries
        ]


def _told(series: OpenSeries, entry: journal.Entry) -> str | None:
    def version(period: str, vector: str | None) -> str:
        found = series.state.periods[period].find(vector)
        return f"{period}: version {series.name(found)}" if found else f"{period}: no version"

    match entry:
        case journal.Settings():
            return "The settings were recorded."
        case journal.Decided():
            return f"Batch {entry.batch} was {entry.status}."
        case journal.Forgot():
            return f"Rows were forgotten, by {len(entry.ids)} ids and {len(entry.texts)} texts."
        case journal.Trained():
            return f"{version(entry.period, entry.vector)} {_OUTCOMES.get(entry.outcome, 'was staged')}."
        case journal.Looked(verdict="behind" | "ahead"):
            return f"{version(entry.period, entry.vector)} is live, by the rows that came later."
        case journal.Looked(verdict="dismissed"):
            return f"{version(entry.period, entry.vector)} stays out."
        case journal.Served():
            return f"{version(entry.period, entry.vector)} {'was chosen' if entry.choice else 'is live'}."
        case journal.Retired():
            return f"{version(entry.period, entry.vector)} was retired."
        case journal.Checked():
            rows = "The scores on arrival" if entry.on_arrival else "Rows without labels"
            return f"{rows} showed that the model is {'stale' if entry.stale else 'fresh'}."
        case journal.Resumed():
            return f"{entry.period or 'The series'} was resumed."
    told = {"paused": "The series was paused.", "adopted": "This journal was adopted.", "failed": "A call failed."}
    return told.get(entry.kind)
