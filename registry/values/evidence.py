"""Measured choices, which `resolve` prefers to its defaults for as long as they hold."""

import hashlib
from datetime import date
from functools import cached_property
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from registry.values.display import LEAST_TO_COMPARE
from registry.values.documents import Document, Value, is_none
from registry.values.names import Digest, Key
from registry.values.period import PeriodName
from registry.values.plan import COEFFICIENTS, Citation, Method, Term
from registry.values.version import Series

Scope = Literal["gap", "future", "period", "sum"]


class Measured(Value):
    """A vector that a measurement used, and where it stood."""

    task: Key
    period: PeriodName
    vector: Digest


class Evidence(Document):
    """What a backtest, a tuning or the trial of a sum chose, on which vectors, and how much that gained."""

    newest_format: ClassVar[int] = 2
    format: Literal[1, 2] = 1  # type: ignore[assignment]

    series: Series
    scope: Scope
    """A backtest speaks for gaps or for the future; tuning for one period; a trial for one default sum."""
    method: Method
    coefficients: tuple[float, ...] | None = None
    period: PeriodName | None = None
    terms: tuple[Term, ...] = ()
    default_terms: tuple[Term, ...] = ()
    """What the plain rules gave for `period` at the time."""
    instead: tuple[float | None, ...] = Field(default=(), exclude_if=lambda instead: not instead)
    """Where a sum gives way. For each equal stretch of a gap, a better weight of the later end than the calendar's,
    if there is one. A soup or an analogy has one entry, which is 0 if the nearest vector is better."""
    measured: tuple[Measured, ...]
    data_end: date
    """The day after the last one whose data was used."""
    metric: str
    examples: int
    gain: float
    interval: tuple[float, float]
    summary: str
    created: str
    details: dict[str, Any] = {}
    withdraws: Digest | None = Field(default=None, exclude_if=is_none)
    """The id of the evidence that this copy cancels. Deleting that evidence would not survive a pull."""

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if self.scope == "period":
            if not (self.period and self.terms):
                raise ValueError("evidence for one period needs that period and its terms")
        elif self.scope == "sum":
            if not (self.terms and self.instead):
                raise ValueError("the trial of a sum needs its terms and its result")
        elif len(self.coefficients or ()) != COEFFICIENTS.get(self.method, 0):
            raise ValueError(f"the coefficients do not fit the method {self.method}")
        return self

    @cached_property
    def id(self) -> str:
        """The hash of the evidence's bytes."""
        return hashlib.sha256(self.to_bytes()).hexdigest()

    @cached_property
    def citation(self) -> Citation:
        """What a plan says of it."""
        return Citation(id=self.id, **self.model_dump(include=set(Citation.model_fields)))

    @property
    def has_enough_rows(self) -> bool:
        """Whether the measurement is large enough to be recorded and followed."""
        return self.examples >= LEAST_TO_COMPARE

    @property
    def subject(self) -> str:
        """What the evidence speaks for, in words."""
        if self.scope == "sum":
            ends = (self.terms[0].period, self.terms[-1].period)
            sum_of = "interpolation" if self.method == "interpolate" else self.method
            return f"trial of the {sum_of} of {' to '.join(dict.fromkeys(ends))}"
        return {"gap": "backtest of gaps", "future": "backtest of the future"}.get(
            self.scope, f"tuning for {self.period}"
        )

    @property
    def is_backtest(self) -> bool:
        """Whether it speaks for a method, whatever the vectors."""
        return self.scope in ("gap", "future")

    def withdrawal(self) -> "Evidence":
        """The record that cancels it."""
        return Evidence.model_validate(self.model_dump() | {"withdraws": self.id, "details": {}})
