"""What `check` found, as it is printed."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from registry.errors import some
from registry.tasks.bootstrap import Estimate, decimals
from registry.values.display import Result

NOTABLE_DROP = 3.0
"""The drop, in points of accuracy or percent of perplexity, at which a model counts as stale by default."""
_BLIND_SPOT = (
    "Without labels, this cannot see a change in what they mean. Label some random rows of the same table now and then."
)


@dataclass(frozen=True)
class CheckedPeriod:
    """How one period's text compares with the model's own."""

    period: str
    rows: int
    model: str
    """The model that is served for it: a period, or the formula of a sum."""
    text_moved: float | None
    """The distance between the mean texts.

    It is 0 for the same text, and 1 if they lie as far apart as single texts do. It is None where the
    model's own rows are not kept.
    """
    labels_moved: float | None = None
    """The share of answers, in percent, that would have to change to restore the labels' shares."""
    shares: dict[str, float] = field(default_factory=dict)
    reference: float | None = None
    """The model's score on its own period."""
    estimate: Estimate | None = None
    drop: float | None = None
    """Points of accuracy lost, or percent of perplexity gained."""
    advice: str = ""
    labelled: int = 0
    """How many labelled rows narrowed the estimate."""
    moved_labels: dict[str, float] = field(default_factory=dict)
    """The labels whose shares of the answers changed most, and beyond noise: by how many points."""
    moved_words: dict[str, float] = field(default_factory=dict)
    """The words whose shares of the texts changed most, and by how many points."""

    def notes(self) -> list[str]:
        """What moved, in words."""
        moves = {"Labels": self.moved_labels, "Words": self.moved_words}
        return [
            f"{what} that moved in {self.period}, in points: "
            f"{some((f'{name} {by:+.0f}' for name, by in moved.items()), 8)}."
            for what, moved in moves.items()
            if moved
        ]


@dataclass(frozen=True, repr=False)
class Check(Result):
    """A staleness check: how far each period's text has moved, the estimated score, and what to do."""

    task: str
    metric: str | None
    """`accuracy`, which is estimated; `perplexity`, which is measured; or None, for summaries."""
    periods: Sequence[CheckedPeriod]
    max_drop: float | None
    labels_bought: str | None
    """What a period's own labels gained in the backtest, if there is one."""
    to_label: Sequence[dict[str, Any]] = ()
    """The rows to label next, if any were asked for."""

    @property
    def stale(self) -> bool:
        """Whether any period's drop is over `max_drop`, or over 3 if none was given."""
        limit = NOTABLE_DROP if self.max_drop is None else self.max_drop
        return any(reading.drop is not None and reading.drop > limit for reading in self.periods)

    @property
    def exit_status(self) -> int:
        """3 if the model is staler than a `max_drop` that was given."""
        return 3 if self.max_drop is not None and self.stale else 0

    def to_dict(self) -> dict[str, Any]:
        periods = [asdict(r) | {"estimate": r.estimate and r.estimate._asdict()} for r in self.periods]
        return asdict(self) | {"periods": periods, "stale": self.stale, "to_label": len(self.to_label)}

    def records(self) -> list[dict[str, Any]]:
        return [
            {name: value for name, value in asdict(reading).items() if not isinstance(value, dict)}
            | dict(zip(("estimate", "low", "high"), reading.estimate or [None] * 3, strict=True))
            for reading in self.periods
        ]

    def shown(self) -> list[dict[str, Any]]:
        return [
            {
                "period": r.period,
                "rows": r.rows,
                "model": r.model,
                "text moved": None if r.text_moved is None else f"{r.text_moved:.2f}",
                "labels moved": None if r.labels_moved is None else f"{r.labels_moved:.0f}%",
                f"{self.metric or 'score'} then": None if r.reference is None else decimals(r.reference),
                "estimated now": r.estimate,
                "what to do": r.advice,
            }
            for r in self.periods
        ]

    def notes(self) -> list[str]:
        blind = self.metric == "accuracy" and not all(reading.labelled for reading in self.periods)
        moved = (note for reading in self.periods for note in reading.notes())
        return list(filter(None, [*moved, self.labels_bought, _BLIND_SPOT if blind else None]))
