"""Measured choices, which `resolve` prefers to its defaults for as long as they hold."""

import hashlib
from collections.abc import Iterable
from datetime import date
from typing import Any, Literal, Self

from pydantic import model_validator

from registry.documents import Document, Value
from registry.names import Digest, Key
from registry.period import PeriodName
from registry.plan import Citation, Method, Term
from registry.vector import Series

Scope = Literal["gap", "future", "period"]


class Measured(Value):
    """A vector that a measurement used, and where it stood."""

    task: Key
    period: PeriodName
    vector: Digest


class Evidence(Document):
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
    details: dict[str, Any] = {}  # noqa: RUF012

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if self.scope == "period":
            if not (self.period and self.terms):
                raise ValueError("evidence for one period needs that period and its terms")
        elif len(self.coefficients or ()) != {"analogy": 3, "scale": 1}.get(self.method, 0):
            raise ValueError(f"the coefficients do not fit the method {self.method}")
        return self

    @property
    def id(self) -> str:
        return hashlib.sha256(self.to_bytes()).hexdigest()

    @property
    def citation(self) -> Citation:
        return Citation(id=self.id, **self.model_dump(include=set(Citation.model_fields)))

    def saw(self, terms: Iterable[Term]) -> bool:
        seen = {(m.task, m.period, m.vector) for m in self.measured}
        return all((term.task, term.period, term.vector) in seen for term in terms)
