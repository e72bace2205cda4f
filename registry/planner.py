"""Choose the plan for a query: by force, by evidence, or by the first rule that applies."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from registry import rules
from registry.errors import InputError, ResolveError, some
from registry.evidence import Evidence, Scope
from registry.index import Index
from registry.names import LM
from registry.period import Period
from registry.plan import MAX_TERMS, Plan
from registry.query import Query
from registry.rules import Answer
from registry.vector import Series, Version

_NEEDS = {
    "exact": "a vector that contains the period",
    "soup": "shorter vectors that cover half of the period",
    "interpolate": "a vector on each side of the period",
    "analogy": "two different lm vectors of this domain and base, for the period and for the closest vector",
    "scale": "one coefficient, or evidence from `tvec backtest`",
    "fitted": "weights from `tvec tune`",
}


@dataclass(frozen=True)
class Choices:
    """The vectors that a period can be made from."""

    period: Period
    vectors: Sequence[Version]
    lm: Sequence[Version] = ()

    def by(self, method: str, coefficients: Sequence[float] | None = None) -> Answer | None:
        if method == "analogy":
            return rules.analogy(self.period, self.vectors, self.lm, coefficients)
        if method == "scale" and coefficients:
            return rules.scale(self.period, self.vectors, coefficients[0])
        if method in ("exact", "soup", "interpolate", "nearest"):
            answer: Answer | None = getattr(rules, method)(self.period, self.vectors)
            return answer
        return None

    def default(self, coefficients: Sequence[float] | None = None) -> Answer:
        order = ("exact", "soup", "interpolate", "analogy", "nearest")
        return next(answer for method in order if (answer := self.by(method, coefficients)))

    @property
    def scope(self) -> Scope | None:
        """The backtest that speaks for this period, if any does."""
        method = self.default().method
        if method == "interpolate":
            return "gap"
        later = all(v.span.position < self.period.position for v in self.vectors)
        return "future" if later and method in ("analogy", "nearest") else None

    def plan(self, answer: Answer, evidence: Evidence | None = None) -> Plan:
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


def plan(query: Query, index: Index, evidence_of: Callable[[Series], Sequence[Evidence]] = lambda _: ()) -> Plan:
    choices = choices_for(query, index)
    expected = 1 if query.method == "scale" else 3
    if query.coefficients and len(query.coefficients) != expected:
        raise InputError(
            f"{len(query.coefficients)} coefficients were given. An analogy takes three, and `scale` takes one."
        )
    answer = choices.by(query.method, query.coefficients) if query.method else choices.default(query.coefficients)
    if answer and query.coefficients and answer.method not in ("analogy", "scale"):
        raise InputError(
            f"{query.period} resolves by {answer.method}, which takes no coefficients. "
            "Leave them out, or force the method `analogy`."
        )
    if answer and (query.method or query.coefficients or answer.method == "exact"):
        return choices.plan(answer)
    if not query.coefficients:
        default = choices.default()
        recorded = evidence_of(choices.vectors[0].series)
        for evidence in sorted(recorded, key=lambda e: (e.scope == "period", e.created, e.id), reverse=True):
            hidden = query.as_of and evidence.data_end > query.as_of.end
            if hidden or query.method not in (None, evidence.method) or lapsed(evidence, index):
                continue
            if measured := _by_evidence(evidence, choices, default):
                return choices.plan(measured, evidence)
    if answer:
        return choices.plan(answer)
    raise ResolveError(
        f"The method {query.method!r} cannot give {query.period}: it needs {_NEEDS[str(query.method)]}. "
        f"{choices.vectors[0].name} has {some((v.period for v in choices.vectors), 12)}."
    )


def choices_for(query: Query, index: Index) -> Choices:
    period = query.needs_period()
    if not index.versions:
        raise ResolveError("The registry is empty. Fill it with `tvec add`, `tvec pull` or `dvc repro`.")

    def visible(series: Series) -> list[Version]:
        return [v for v in index.current(series) if not query.as_of or v.span.end <= query.as_of.end]

    candidates: Mapping[Series, Sequence[Version]] = {
        series: vectors for series in query.matching(index.series) if (vectors := visible(series))
    }
    if not candidates:
        remedy = f"as of {query.as_of}. Choose a later date" if query.as_of else "now. See `tvec history`"
        raise ResolveError(f"The task {query.task!r} has no current vector {remedy}.")
    series = query.series(candidates)
    return Choices(period, candidates[series], [] if series.task == LM else visible(lm_series(series)))


def lm_series(series: Series) -> Series:
    return Series(domain=series.domain, task=LM, base=series.base)


def lapsed(evidence: Evidence, index: Index) -> bool:
    """Whether a measured vector was replaced or retired. One that was merely never pulled does not count."""
    for measured in evidence.measured:
        series = evidence.series if measured.task == evidence.series.task else lm_series(evidence.series)
        versions = index.slots.get((series, measured.period), ())
        if versions and not any(v.current and v.vector == measured.vector for v in versions):
            return True
    return False


def _by_evidence(evidence: Evidence, choices: Choices, default: Answer) -> Answer | None:
    if default.method == "exact":
        return None
    if evidence.scope == "period":
        at_hand = {(v.task, v.period, v.vector) for v in (*choices.vectors, *choices.lm)}
        holds = (
            evidence.period == choices.period.name
            and evidence.default_terms == default.terms
            and all((t.task, t.period, t.vector) in at_hand for t in evidence.terms)
        )
        reason = f"No vector for {choices.period}; these weights were tuned for it."
        return Answer(evidence.method, evidence.terms, reason) if holds else None
    if evidence.scope != choices.scope or not evidence.saw(default.terms):
        return None
    return choices.by(evidence.method, evidence.coefficients)
