"""The vectors that a period can be made from, and the rule that applies when nothing was measured."""

from collections.abc import Sequence
from dataclasses import dataclass

from registry.errors import ResolveError
from registry.planning import rules
from registry.planning.rules import Answer
from registry.values.evidence import Evidence, Scope
from registry.values.period import Period
from registry.values.plan import MAX_TERMS, Plan
from registry.values.timeline import Timeline
from registry.values.version import Version


@dataclass(frozen=True)
class Choices:
    """A period, with the vectors of its task and of language modelling that it may use."""

    period: Period
    vectors: Timeline
    lm: Timeline = Timeline()  # noqa: RUF009 - it is immutable

    def by(self, method: str, coefficients: Sequence[float] | None = None) -> Answer | None:
        """One rule's answer, or None if it does not apply."""
        if method == "analogy":
            return rules.analogy(self.period, self.vectors, self.lm, coefficients)
        if method == "scale" and coefficients:
            return rules.scale(self.period, self.vectors, coefficients[0])
        if method == "recent":
            return rules.recent(self.period, self.vectors, *coefficients or ())
        if method in ("exact", "soup", "interpolate", "nearest"):
            answer: Answer | None = getattr(rules, method)(self.period, self.vectors)
            return answer
        return None

    def default(self, coefficients: Sequence[float] | None = None) -> Answer:
        """The answer of the first rule that applies. Past the end of a chain, that is its newest vector."""
        last = self.vectors.before(self.period)
        beyond = "nearest" if last and last.link and not coefficients else "analogy"
        order = ("exact", "soup", "interpolate", beyond, "nearest")
        return next(answer for method in order if (answer := self.by(method, coefficients)))

    @property
    def scope(self) -> Scope | None:
        """The backtest that speaks for this period, if any does."""
        method = self.default().method
        if method == "interpolate":
            return "gap"
        return "future" if method not in ("exact", "soup") and not self.vectors.after(self.period) else None

    def plan(self, answer: Answer, evidence: Evidence | None = None) -> Plan:
        """An answer as a plan, which cites the evidence for it."""
        if len(answer.terms) > MAX_TERMS:
            raise ResolveError(f"{self.period} needs more than {MAX_TERMS} vectors. Ask for a shorter period.")
        first = self.vectors[0]
        return Plan(
            domain=first.domain,
            task=first.task,
            variant=first.variant,
            period=self.period.name,
            base=first.base,
            evidence=evidence.citation if evidence else None,
            **answer._asdict(),
        )


def plan_of(version: Version) -> Plan:
    """The plan that is one version as it is, current or not."""
    reason = f"Version {version.number or version.vector[:12]} was asked for; it is {version.status}."
    return Choices(version.span, Timeline([version])).plan(Answer("exact", (rules.term(version, 1),), reason))
