"""Measured choices, which `resolve` prefers to its defaults for as long as they hold."""

import hashlib
from datetime import date
from functools import cached_property
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from registry.values.display import LEAST_TO_COMPARE
from registry.values.documents import Document, Value, is_none
from registry.values.names import Digest, Key
from registry.values.period import PeriodName
from registry.values.plan import COEFFICIENTS, Citation, Method, Term
from registry.values.version import Series

Scope = Literal["gap", "future", "period"]


class Measured(Value):
    """A vector that a measurement used, and where it stood."""

    task: Key
    period: PeriodName
    vector: Digest


class Evidence(Document):
    """What a backtest or a tuning chose, on which vectors, and how much that gained."""

    series: Series
    scope: Scope
    """A backtest speaks for gaps or for the future; tuning speaks for one period."""
    method: Method
    coefficients: tuple[float, ...] | None = None
    period: PeriodName | None = None
    terms: tuple[Term, ...] = ()
    default_terms: tuple[Term, ...] = ()
    """What the plain rules gave for `period` at the time."""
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
        return {"gap": "backtest of gaps", "future": "backtest of the future"}.get(
            self.scope, f"tuning for {self.period}"
        )

    def withdrawal(self) -> "Evidence":
        """The record that cancels it."""
        return Evidence.model_validate(self.model_dump() | {"withdraws": self.id, "details": {}})
