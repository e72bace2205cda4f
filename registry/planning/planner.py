"""Choose the plan for a query: by force, by evidence, or by the first rule that applies."""

from collections.abc import Callable, Sequence
from datetime import date
from functools import cache

from registry.errors import InputError, ResolveError, some
from registry.planning.choices import Choices, plan_of
from registry.planning.query import Query
from registry.planning.rules import Answer
from registry.planning.trials import after_trial
from registry.values.evidence import Evidence
from registry.values.index import Index
from registry.values.names import LM, paper_hint
from registry.values.period import Period
from registry.values.plan import COEFFICIENTS, Plan
from registry.values.relabelling import SeriesRecord, label_map_of
from registry.values.timeline import Timeline
from registry.values.version import Series, Version

_NEEDS = {
    "exact": "a vector that contains the period",
    "soup": "shorter vectors that cover half of the period",
    "interpolate": "a vector on each side of the period",
    "analogy": "two different lm vectors of this domain and base, for the period and for the closest vector",
    "recent": "two or more earlier vectors",
    "scale": "one coefficient, or evidence from `tvec backtest`",
    "fitted": "weights from `tvec tune`",
}


class Planner:
    """Plans any number of queries from one state of a registry."""

    def __init__(
        self,
        index: Index,
        evidence_of: Callable[[Series], Sequence[SeriesRecord]] = lambda _: (),
        obstacle_to: Callable[[Plan], str | None] = lambda _: None,
    ) -> None:
        self.index = index
        self.records = cache(evidence_of)
        """A series' evidence and changes of labels."""
        self._obstacle_to = obstacle_to
        self._recorded = cache(self._read_evidence)
        self._vacant = cache(self._find_vacant)
        self.labels = cache(lambda series: label_map_of(self.records(series)))
        """What has become of a series' labels."""

    def plan(self, query: Query) -> Plan:
        """The plan for a query. What may surprise is in its `warnings`."""
        choices = self.choices(query)
        labels = self.labels(choices.vectors[0].series)
        plan = self._plan(query, choices).relabelled(labels)
        if plan.method not in ("exact", "nearest") and (obstacle := self._obstacle_to(plan)):
            if query.method or query.coefficients or not (closest := choices.by("nearest")):
                raise ResolveError(f"The method {plan.method!r} cannot give {choices.period}. {obstacle}")
            warning = f"The closest vector is used, since the method {plan.method} cannot apply. {obstacle}"
            plan = choices.plan(closest._replace(warnings=(warning, *closest.warnings))).relabelled(labels)
        if plan.method == "exact" and plan.terms[0].period == plan.period:
            return plan
        vacant = self._vacant(choices.vectors[0].series).overlapping(choices.period)
        if not (hidden := [v for v in vacant if not query.as_of or v.span.end <= query.as_of.end]):
            return plan
        return plan.model_copy(update={"warnings": (self._no_current(hidden[0]), *plan.warnings)})

    def plan_of(self, version: Version) -> Plan:
        """The plan that is one version, current or not, with its labels as they are called now."""
        return plan_of(version).relabelled(self.labels(version.series))

    def choices(self, query: Query) -> Choices:
        """The vectors that a query may use. Without a period, it is for today."""
        if query.task is None:
            query.needs_period()
        if not self.index.versions:
            remedy = paper_hint(query.task) or "Fill it with `tvec train`, `tvec add`, `tvec pull` or `dvc repro`."
            raise ResolveError(f"The registry is empty. {remedy}")

        def visible(series: Series) -> Timeline:
            if not (as_of := query.as_of):
                return self.index.current(series)
            ended = (v for v in self.index.current(series) if v.span.end <= as_of.end)
            return Timeline(v for v in ended if all(a.span.end <= as_of.end for a in self.index.ancestry([v])))

        matching = query.matching(self.index.series)
        if not (candidates := {series: vectors for series in matching if (vectors := visible(series))}):
            staged = [self._no_current(vacant.newest) for series in matching if (vacant := self._vacant(series))]
            remedy = f"as of {query.as_of}. Choose a later date." if query.as_of else "now. See `tvec history`."
            raise ResolveError(" ".join([f"The task {query.task!r} has no current vector {remedy}", *staged[:1]]))
        series = query.series(candidates)
        vectors = candidates[series]
        period = vectors.newest.span if query.latest else query.period or Period.parse(date.today())
        lm = Timeline() if series.task == LM else visible(lm_series(series))
        return Choices(period, vectors, lm)

    def evidence(self, series: Series, lapsed: bool = False) -> list[Evidence]:
        """A series' evidence that still holds, or has lapsed: tuning, backtests, then trials, each newest first."""
        return [evidence for evidence, replaced in self._recorded(series) if bool(replaced) == lapsed]

    def _plan(self, query: Query, choices: Choices) -> Plan:
        if query.coefficients and len(query.coefficients) != COEFFICIENTS.get(str(query.method), 3):
            raise InputError(
                f"{len(query.coefficients)} coefficients were given. An analogy takes three, and "
                f"`scale` or `recent` one."
            )
        answer = choices.by(query.method, query.coefficients) if query.method else choices.default(query.coefficients)
        if answer and query.coefficients and answer.method not in COEFFICIENTS:
            raise InputError(
                f"{choices.period} resolves by {answer.method}, which takes no coefficients. "
                "Leave them out, or force the method `analogy`."
            )
        if answer and (query.method or query.coefficients or answer.method == "exact"):
            return choices.plan(answer)
        lapses: list[str] = []
        default = choices.default()
        scope = choices.scope
        recorded = () if query.coefficients or default.method == "exact" else self._recorded(choices.vectors[0].series)
        for evidence, replaced in recorded:
            speaks = evidence.period == choices.period.name if evidence.period else evidence.scope == scope
            if _is_hidden(evidence, query) or not speaks or query.method not in (None, evidence.method):
                continue
            if replaced or not _covers(evidence, choices, default):
                lapses += [] if query.as_of else [_lapse(evidence, replaced)]
            elif measured := _by_evidence(evidence, choices):
                return choices.plan(measured._replace(warnings=(*lapses[:1], *measured.warnings)), evidence)
        if answer:
            trials = (e for e, replaced in recorded if not (replaced or _is_hidden(e, query)))
            answer, trial = after_trial(answer, choices, trials)
            return choices.plan(answer._replace(warnings=(*lapses[:1], *answer.warnings)), trial)
        raise ResolveError(
            f"The method {query.method!r} cannot give {choices.period}: it needs {_NEEDS[str(query.method)]}. "
            f"{choices.vectors[0].name} has {some((v.period for v in choices.vectors), 12)}."
        )

    def _read_evidence(self, series: Series) -> list[tuple[Evidence, list[str]]]:
        """What was not withdrawn, each with the periods whose measured vectors were since replaced or retired."""
        recorded = [record for record in self.records(series) if isinstance(record, Evidence)]
        withdrawn = {evidence.withdraws for evidence in recorded}
        standing = [evidence for evidence in recorded if not evidence.withdraws and evidence.id not in withdrawn]
        standing.sort(key=lambda e: (e.scope == "period", e.is_backtest, e.created, e.id), reverse=True)
        return [(evidence, self._replaced(evidence)) for evidence in standing]

    def _replaced(self, evidence: Evidence) -> list[str]:
        """A vector that was merely never pulled does not count. A backtest outlasts up to half of its vectors."""
        replaced = []
        for measured in evidence.measured:
            series = evidence.series if measured.task == evidence.series.task else lm_series(evidence.series)
            versions = self.index.slots.get((series, measured.period), ())
            if versions and not any(v.current and v.vector == measured.vector for v in versions):
                replaced.append(f"{measured.task} {measured.period}")
        return replaced if not evidence.is_backtest or len(replaced) > len(evidence.measured) / 2 else []

    def _find_vacant(self, series: Series) -> Timeline:
        """A kept version of each period that has no current one."""
        filled = {version.period for version in self.index.current(series)}
        kept = {v.period: v for v in self.index.series[series] if not v.retired and v.period not in filled}
        return Timeline.of(kept.values())

    def _no_current(self, kept: Version) -> str:
        names = [str(v.number or v.vector[:12]) for v in self.index.slots[kept.slot] if not v.retired]
        return (
            f"{kept.period} has no current version, so none of its own is used. It has version {some(names)}"
            f"{f' (flagged: {kept.flags[0]})' if kept.flags else ''}; "
            f'to use one, run `tvec promote "{kept.task}, {kept.period}@{names[-1]}"`.'
        )


def lm_series(series: Series) -> Series:
    """The language-modelling series of the same domain and base."""
    return Series(domain=series.domain, task=LM, base=series.base)


def _is_hidden(evidence: Evidence, query: Query) -> bool:
    return bool(query.as_of and evidence.data_end > query.as_of.end)


def _covers(evidence: Evidence, choices: Choices, default: Answer) -> bool:
    """Whether tuned weights were found among the vectors that the period would use now. A method suits any."""
    if evidence.scope != "period":
        return True
    at_hand = {(v.task, v.period, v.vector) for v in (*choices.vectors, *choices.lm)}
    return evidence.default_terms == default.terms and all(
        (term.task, term.period, term.vector) in at_hand for term in evidence.terms
    )


def _by_evidence(evidence: Evidence, choices: Choices) -> Answer | None:
    if evidence.scope == "period":
        return Answer(
            evidence.method, evidence.terms, f"No vector for {choices.period}; these weights were tuned for it."
        )
    # An analogy is backtested with the hidden period's own lm vector, so it says nothing of a period without one.
    if evidence.method == "analogy" and not choices.lm.containing(choices.period):
        return None
    return choices.by(evidence.method, evidence.coefficients)


def _lapse(evidence: Evidence, replaced: Sequence[str]) -> str:
    cause = f"the vector for {some(replaced, 3)} was replaced" if replaced else "there are vectors that it did not see"
    again = (
        f'tune "{evidence.series.task}, {evidence.period}"' if evidence.period else f"backtest {evidence.series.task}"
    )
    return (
        f"The {evidence.subject} has lapsed, since {cause}. Run `tvec {again}` again, "
        f"or `tvec withdraw {evidence.id[:12]}`."
    )
