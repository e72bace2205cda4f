"""A plan: `base + Σ weight·vector`, and why. It names vectors by id, so it replays exactly."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from registry.values.documents import MIB, Document, Value, digest, is_none
from registry.values.labels import LabelMap
from registry.values.names import Digest, Key, Slug
from registry.values.period import PeriodName

Method = Literal["exact", "soup", "interpolate", "analogy", "nearest", "recent", "scale", "fitted"]
COEFFICIENTS = {"analogy": 3, "scale": 1, "recent": 1}
"""How many each method takes."""
MAX_TERMS = 1000


class Term(Value):
    """One vector of a plan, with its weight."""

    vector: Digest
    task: Key
    period: PeriodName
    weight: Annotated[float, Field(strict=True)]
    only: tuple[str, ...] | None = Field(default=None, exclude_if=is_none)
    """Limit the term to the tensors with these names."""


class Citation(Value):
    """The measurement behind a plan."""

    id: Digest
    metric: str
    examples: int
    gain: float
    """The gain over the plan that it was compared with, in the metric's units. Positive is better."""
    interval: tuple[float, float]
    summary: str


class Plan(Document):
    """The recipe for a model: a base and weighted vectors, with the reason for that choice."""

    limit: ClassVar[int] = 4 * MIB
    newest_format: ClassVar[int] = 2
    format: Literal[1, 2] = 1  # type: ignore[assignment]

    domain: Key
    task: Key
    variant: Slug | None = Field(default=None, exclude_if=is_none)
    period: PeriodName
    method: Method
    base: Digest
    terms: Annotated[tuple[Term, ...], Field(min_length=1, max_length=MAX_TERMS)]
    reason: str = ""
    evidence: Citation | None = None
    labels: LabelMap = Field(default=LabelMap(), exclude_if=lambda labels: not labels)
    """What had become of the series' labels when the plan was made."""
    warnings: tuple[str, ...] = Field(default=(), exclude=True)

    def relabelled(self, labels: LabelMap) -> "Plan":
        """The same sum, answering with these names."""
        return self.model_copy(update={"labels": labels, "format": 2}) if labels else self

    def to_dict(self) -> dict[str, Any]:
        """The plan as plain JSON values, which `Registry.build` takes."""
        return self.model_dump(mode="json")

    @property
    def model_id(self) -> str:
        """A short hash that is equal for plans that give the same model, whatever their dates."""
        terms = [(term.vector, term.weight, term.only, term.task == self.task) for term in self.terms if term.weight]
        return digest([self.base, sorted(map(digest, terms)), self.labels.model_dump()])[:12]

    @property
    def formula(self) -> str:
        """The sum as text, as in `base + 0.5 topic@2014 + 0.5 topic@2016`."""
        terms = (f"{'-' if t.weight < 0 else '+'} {abs(t.weight):.4g} {t.task}@{t.period}" for t in self.terms)
        return "base " + " ".join(terms)

    def __str__(self) -> str:
        lines = [f"{self.domain}.{self.task}, {self.period}: {self.method}", self.formula, self.reason]
        if self.evidence:
            lines.append(self.evidence.summary)
        return "\n  ".join(filter(None, lines))
