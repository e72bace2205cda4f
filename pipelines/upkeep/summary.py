"""What `update` did, as it is printed."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from pipelines.evidence.check_result import Check
from pipelines.upkeep.steps import Action
from registry.tasks.bootstrap import Estimate, decimals
from registry.values.display import Result, beside_baselines

STALE, STAGED = 3, 4
"""Exit statuses, apart from those of mistakes."""


@dataclass(frozen=True)
class UpdatedPeriod:
    """What was done for one period."""

    period: str
    action: Action
    new: int
    corrected: int
    status: str
    """`promoted`, `staged` or `waiting`; in a dry run, `planned`."""
    version: int | None = None
    score: float | None = None
    """On the period's test split."""
    gain: Estimate | None = None
    """Over the model that was served for the period, on held-out rows."""
    reason: str | None = None
    """Why it was staged."""
    baselines: dict[str, float] = field(default_factory=dict)
    """What linear models scored on the same test split, when trained on the rows in hand."""


@dataclass(frozen=True, repr=False)
class UpdateReport(Result):
    """What `update` found in some rows, and what it did about them."""

    task: str
    periods: Sequence[UpdatedPeriod] = ()
    unlabelled: int = 0
    check: Check | None = None
    """Of the unlabelled rows, from the newest trained period on."""
    remarks: Sequence[str] = ()
    dry_run: bool = False

    @property
    def trained(self) -> list[str]:
        """The periods that got a new version."""
        return self._with("promoted", "staged")

    @property
    def promoted(self) -> list[str]:
        """Those whose new version went live."""
        return self._with("promoted")

    @property
    def staged(self) -> list[str]:
        """Those whose new version did not."""
        return self._with("staged")

    @property
    def waiting(self) -> list[str]:
        """The periods with too few new rows to train on yet."""
        return self._with("waiting")

    @property
    def stale(self) -> bool:
        """Whether the served model has probably lost more than `max_drop` on the unlabelled rows."""
        return bool(self.check and self.check.stale)

    @property
    def exit_status(self) -> int:
        """4 if a version was staged, or else 3 if the model is stale, or else 0."""
        return STAGED if self.staged else STALE if self.stale else 0

    def to_dict(self) -> dict[str, Any]:
        names = ("task", "dry_run", "trained", "promoted", "staged", "waiting", "stale", "exit_status", "unlabelled")
        periods = [asdict(p) | {"gain": p.gain and p.gain._asdict()} for p in self.periods]
        fields = {"periods": periods, "check": self.check and self.check.to_dict(), "notes": self.notes()}
        return {name: getattr(self, name) for name in names} | fields

    def records(self) -> list[dict[str, Any]]:
        return [asdict(period) | {"gain": period.gain and period.gain.value} for period in self.periods]

    def shown(self) -> list[dict[str, Any]]:
        return [
            {"period": p.period, "action": p.action, "new rows": p.new, "corrected": p.corrected, "version": p.version}
            | {"score": None if p.score is None else decimals(p.score), "gain over the served model": p.gain}
            | {"status": p.status}
            for p in self.periods
        ]

    def notes(self) -> list[str]:
        notes = [
            f"{p.period} is staged as version {p.version}. {p.reason}" for p in self.periods if p.status == "staged"
        ]
        notes += [f"{p.period}: {beside_baselines(p.score or 0, p.baselines)}" for p in self.periods if p.baselines]
        if self.waiting:
            notes.append(
                f"Waiting for more rows of {', '.join(self.waiting)}. The registry keeps no text, so give these again "
                "with the next ones."
            )
        if not self.periods:
            notes.append("Nothing new to train on: waiting for more labelled rows.")
        for reading in self.check.periods if self.check else ():
            figures = f"the text has moved by {reading.text_moved:.2f}"
            if self.check and reading.reference is not None:
                figures = f"{self.check.metric} is about {reading.estimate}, and was {decimals(reading.reference)}"
            notes += [
                f"On {reading.rows} texts of {reading.period}, {figures}. To do: {reading.advice}",
                *reading.notes(),
            ]
        return [*notes, *self.remarks, *["This was a dry run: nothing was trained or checked."] * self.dry_run]

    def _with(self, *statuses: str) -> list[str]:
        return [period.period for period in self.periods if period.status in statuses]
