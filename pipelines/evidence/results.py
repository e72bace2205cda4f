"""What backtests and tuning give back, and store in the `details` of their evidence."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import ConfigDict

from pipelines.project.layout import Project
from registry.store.files import read_at_most
from registry.tasks.bootstrap import Estimate, decimals
from registry.values.display import Result
from registry.values.documents import Document, Value
from registry.values.evidence import Evidence
from registry.values.plan import Plan

CHOSEN = "chosen"
RETRAINED = "retrained on all earlier periods"
OWN = "hidden vector"
"""Names of rows: what `resolve` would have given, one finetune on all the past, and the hidden period's own."""


class InPeriod(Value):
    """One row of a backtest, in one hidden period."""

    gain: Estimate
    terms: list[tuple[str, str, float]]


class MethodRow(Value):
    """One way of handling a hidden period, averaged over all of them."""

    method: str
    score: float
    interval: tuple[float, float] | None = None
    gain: Estimate
    """The method's gain over `nearest`."""
    gap_closed: Estimate | None
    """The method's gain, as a share of the hidden vector's."""
    examples: float | None = None
    """The training examples that the method needs for each new period, beyond the vectors that exist."""
    seconds: float | None = None
    rows: float | None = None
    """The rows that those examples are made from."""
    periods: dict[str, InPeriod]

    @property
    def cost(self) -> str | None:
        """The training that the method needs for each new period, in words, if that is known."""
        if not self.examples:
            return None if self.examples is None else "none"
        amount = f"{self.rows:.0f} rows" if self.rows else f"{self.examples:.0f} examples"
        return f"{amount}, {self.seconds:.0f} s"


class BacktestDetails(Value):
    """A backtest's table."""

    model_config = ConfigDict(extra="ignore")

    periods: list[str] = []
    table: list[MethodRow] = []
    baseline_lead: tuple[float, float] | None = None
    """The 95% interval of the best linear model's score, less that of the chosen method."""

    @staticmethod
    def of(evidence: Evidence | None) -> "BacktestDetails":
        """The details of a backtest's evidence. Other evidence has empty details."""
        return BacktestDetails.model_validate(evidence.details if evidence and evidence.is_backtest else {})

    def row(self, method: str) -> MethodRow | None:
        """The first row of that name, whatever follows a comma."""
        return next((row for row in self.table if row.method.partition(",")[0] == method), None)


class TuningDetails(Value):
    """How the weights for one period were fitted."""

    labelled: bool
    evaluations: int
    candidate_gain: Estimate


class BacktestOutput(Document):
    """A backtest stage's output."""

    evidence: list[Evidence]

    @staticmethod
    def of_project(project: Project, entry: str) -> list[Evidence]:
        """What a task's backtest stage found, if it has one."""
        path = project.results(entry) / "backtest.json"
        found = project.task(entry).backtest and path.is_file()
        return BacktestOutput.parse(read_at_most(path, BacktestOutput.limit), path).evidence if found else []


@dataclass(frozen=True, repr=False)
class Backtest(Result):
    """A table of every way to resolve a hidden period, and the verdict that `resolve` now follows."""

    evidence: Sequence[Evidence]
    """The evidence for gaps, and that for the future."""

    @staticmethod
    def of(evidence: Sequence[Evidence]) -> "Backtest":
        """The backtest that consists of the newest evidence for each scope."""
        newest = {e.scope: e for e in sorted(evidence, key=lambda e: e.created) if e.is_backtest}
        return Backtest([newest[scope] for scope in sorted(newest, reverse=True)])

    def to_dict(self) -> dict[str, Any]:
        return {e.scope: {"id": e.id, **e.model_dump(mode="json")} for e in self.evidence}

    def records(self) -> list[dict[str, Any]]:
        return [
            {"hidden_as": e.scope, "method": row.method, "metric": e.metric, "score": row.score}
            | dict(zip(("low", "high"), row.interval or (None, None), strict=True))
            | dict(zip(("gain", "gain_low", "gain_high"), row.gain, strict=True))
            | {"training_examples": row.examples, "training_seconds": row.seconds}
            for e, row in self._rows()
        ]

    def shown(self) -> list[dict[str, Any]]:
        return [
            {
                "hidden as": e.scope,
                "method": row.method,
                e.metric: str(Estimate(row.score, *row.interval).on(e.examples))
                if row.interval
                else decimals(row.score),
                "gain over nearest": str(row.gain.on(e.examples)),
                "training for a new period": row.cost,
            }
            for e, row in self._rows()
        ]

    def notes(self) -> list[str]:
        return [evidence.summary for evidence in self.evidence]

    def _rows(self) -> list[tuple[Evidence, MethodRow]]:
        return [(e, row) for e in self.evidence for row in BacktestDetails.of(e).table]


@dataclass(frozen=True, repr=False)
class Tuning(Result):
    """What tuning found for one period, and the plan that `resolve` gives for it now."""

    evidence: Evidence
    recorded: bool
    """Whether the gain was confirmed. If not, nothing was changed."""
    plan: Plan

    def to_dict(self) -> dict[str, Any]:
        fields = self.evidence.model_dump(mode="json") | {"recorded": self.recorded, "plan": self.plan.to_dict()}
        return {"id": self.evidence.id if self.recorded else None, **fields}

    def records(self) -> list[dict[str, Any]]:
        return [{"task": term.task, "period": term.period, "weight": term.weight} for term in self.plan.terms]

    def shown(self) -> list[dict[str, Any]]:
        return []

    def notes(self) -> list[str]:
        return [str(self.plan), *([] if self.recorded else [self.evidence.summary])]
