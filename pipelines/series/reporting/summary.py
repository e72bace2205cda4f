"""What a call did to a series, and what has become of its batches, as they are printed."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from pipelines.evidence.check_result import Check
from pipelines.series.gate.comparing import Verdict
from pipelines.series.journal.alerts import Alert, exit_status
from pipelines.series.journal.state import Arrival
from pipelines.series.journal.steps import Difference
from pipelines.series.opened import OpenSeries
from registry.tasks.bootstrap import Estimate, decimals
from registry.values.display import LEAST_TO_COMPARE, TOO_FEW, Result, beside_baselines, minute
from registry.values.version import Version


@dataclass(frozen=True)
class ListedBatch:
    """A batch of rows, or a change of labels."""

    batch: int
    """The batch's number, in order of arrival."""
    id: str
    arrived: str
    command: str
    status: str
    """`accepted`, `held`, `undone`, or `replaced` if it was held and all its rows have come again."""
    new: int = 0
    corrected: int = 0
    deleted: int = 0
    versions: tuple[int, ...] = ()
    """The versions that were trained while this was the newest of their period's batches."""
    note: str | None = None
    """Why the batch was held, or what it did to the labels."""

    @property
    def summary(self) -> str:
        """What it brought, in words."""
        counts = f"{self.new} new, {self.corrected} corrected and {self.deleted} deleted rows, by {self.command}."
        return self.note or "" if self.command == "labels" else counts


def listed(series: OpenSeries, arrival: Arrival, versions: Sequence[int] = ()) -> ListedBatch:
    """A batch as it is shown."""
    entry = arrival.entry
    fields: dict[str, Any] = {"command": "labels"} | entry.model_dump(
        include={"command", "new", "corrected", "deleted", "id"}
    )
    fields["note"] = arrival.cause
    return ListedBatch(arrival.batch, arrived=entry.time, status=arrival.status, versions=tuple(versions), **fields)


@dataclass(frozen=True, repr=False)
class Batches(Result):
    """What arrived when, what became of it, and the versions that it made."""

    batches: Sequence[ListedBatch]

    @staticmethod
    def of(series: OpenSeries) -> "Batches":
        """The batches of a series."""
        made = defaultdict[int, set[int]](set)
        for period, own in series.state.periods.items():
            for entry in own.versions:
                read = (arrival for arrival in reversed(own.arrivals) if arrival.was_read_by(entry, [period]))
                if (newest := next(read, None)) and (version := series.version_of(entry)) and version.number:
                    made[newest.batch].add(version.number)
        return Batches([listed(series, arrival, sorted(made[arrival.batch])) for arrival in series.state.arrivals])

    def to_dict(self) -> dict[str, Any]:
        return {"batches": self.records()}

    def records(self) -> list[dict[str, Any]]:
        return list(map(asdict, self.batches))

    def shown(self) -> list[dict[str, Any]]:
        return [
            {name: value for name, value in asdict(batch).items() if name not in ("id", "note")}
            | {"arrived": minute(batch.arrived), "versions": ", ".join(map(str, batch.versions)) or None}
            for batch in self.batches
        ]

    def notes(self) -> list[str]:
        return [f"{batch.batch}: {batch.note}" for batch in self.batches if batch.note] or (
            [] if self.batches else ["No rows are kept here yet."]
        )


@dataclass(frozen=True)
class UpdatedPeriod:
    """What was done for one period."""

    period: str
    action: str
    """`train`, `retrain`, `restore`, `retire` or `wait`."""
    new: int
    corrected: int
    deleted: int
    status: str
    """`promoted`, `staged`, `retired`, or `waiting`; in a dry run, `planned`."""
    version: int | None = None
    score: float | None = None
    """The version's score on the period's test split."""
    test_rows: int | None = None
    baselines: dict[str, float] = field(default_factory=dict)
    """What linear models scored on the same test split, when trained on the kept rows."""
    baseline_lead: tuple[float, float] | None = None
    """The 95% interval of the best of those scores, less the version's."""
    gain: Estimate | None = None
    """The version's gain over the model that was served for the period, on held-out rows."""
    reason: str | None = None
    """Why the version was staged, or what later rows showed."""
    missing: int | None = None
    """How many more rows a waiting period needs."""

    @property
    def shown_score(self) -> str | None:
        """The score as it is printed."""
        if self.score is None:
            return None
        too_few = self.test_rows is not None and self.test_rows < LEAST_TO_COMPARE
        return f"{decimals(self.score)} ({TOO_FEW})" if too_few else decimals(self.score)

    @staticmethod
    def of(
        period: str, action: str, difference: Difference, status: str, version: Version | None = None, **more: Any
    ) -> "UpdatedPeriod":
        """The summary of a step, and of the version that came of it."""
        if version:
            more |= {"version": version.number, "score": version.score}
            more |= version.origin.model_dump(include={"test_rows", "baselines", "baseline_lead"})
        return UpdatedPeriod(period, action, *difference[:3], status, **more)

    @staticmethod
    def judged(action: str, difference: Difference, version: Version, verdict: Verdict) -> "UpdatedPeriod":
        """The same for a version that has met the gate."""
        status = "staged" if verdict.objection else "promoted"
        return UpdatedPeriod.of(
            version.period, action, difference, status, version, gain=verdict.gain, reason=verdict.objection
        )


@dataclass(frozen=True, repr=False)
class UpdateReport(Result):
    """What a call found in some rows, and what it did about them."""

    task: str
    periods: Sequence[UpdatedPeriod] = ()
    batches: Sequence[ListedBatch] = ()
    """The batches that the call made, and the held or undone ones whose rows it was given again."""
    unlabelled: int = 0
    check: Check | None = None
    """The staleness check of the unlabelled rows, from the newest trained period on."""
    remarks: Sequence[str] = ()
    dry_run: bool = False
    alerts: Sequence[Alert] = ()
    """All that needs a person, whether or not this call caused it."""

    @property
    def trained(self) -> list[str]:
        """The periods that got a new version."""
        return [p.period for p in self.periods if p.status in ("promoted", "staged") and p.action != "restore"]

    @property
    def promoted(self) -> list[str]:
        """The periods that have another current version now."""
        return self._with("promoted")

    @property
    def staged(self) -> list[str]:
        """The periods whose new version did not go live."""
        return self._with("staged")

    @property
    def waiting(self) -> list[str]:
        """The periods with too few new rows to train on yet."""
        return self._with("waiting")

    @property
    def held(self) -> list[int]:
        """The numbers of the batches that were held."""
        return [batch.batch for batch in self.batches if batch.status == "held"]

    @property
    def stale(self) -> bool:
        """Whether the served model has probably lost more than `max_drop` on the unlabelled rows."""
        return self.check.stale if self.check else any(alert.kind == "stale" for alert in self.alerts)

    @property
    def exit_status(self) -> int:
        """4 if something waits for a person's decision, or else 3 if the model is staler than `max_drop`, or else 0."""
        return exit_status(self.alerts)

    def to_dict(self) -> dict[str, Any]:
        names = "task dry_run trained promoted staged waiting held stale exit_status unlabelled"
        return {name: getattr(self, name) for name in names.split()} | {
            "periods": [asdict(p) | {"gain": p.gain and p.gain.to_dict()} for p in self.periods],
            "batches": list(map(asdict, self.batches)),
            "check": self.check and self.check.to_dict(),
            "alerts": [alert._asdict() for alert in self.alerts],
            "notes": self.notes(),
        }

    def records(self) -> list[dict[str, Any]]:
        return [asdict(period) | {"gain": period.gain and period.gain.value} for period in self.periods]

    def shown(self) -> list[dict[str, Any]]:
        return [
            {"period": p.period, "action": p.action, "new rows": p.new, "corrected": p.corrected, "deleted": p.deleted}
            | {"version": p.version, "score": p.shown_score}
            | {"gain over the served model": p.gain, "status": p.status}
            for p in self.periods
        ]

    def notes(self) -> list[str]:
        notes = []
        for p in self.periods:
            if p.baselines and p.baseline_lead and p.action in ("train", "retrain"):
                notes.append(f"{p.period}: {beside_baselines(p.score or 0, p.baselines, p.baseline_lead)}")
            if p.action == "restore" and p.reason and not p.gain:
                notes.append(f"{p.period}: {p.reason}")
            if p.missing:
                notes.append(f"Waiting for more rows of {p.period}: at least {p.missing}. Those so far are kept.")
        if not (notes or self.periods):
            notes.append("Nothing new to train on: waiting for more labelled rows.")
        for reading in self.check.periods if self.check else ():
            figures = f"the text has moved by {reading.text_moved or 0:.2f}"
            if self.check and reading.reference is not None:
                figures = f"{self.check.metric} is about {reading.estimate}, and was {decimals(reading.reference)}"
            notes += [f"On {reading.rows} texts of {reading.period}, {figures}. To do: {reading.advice}"]
            notes += reading.notes()
        notes += [*self.remarks, *map(str, self.alerts)]
        return [*notes, "This was a dry run: nothing was kept or trained."] if self.dry_run else notes

    def _with(self, *statuses: str) -> list[str]:
        return list(dict.fromkeys(period.period for period in self.periods if period.status in statuses))
