"""Hide each trained period in turn, resolve it from the rest, and set every way of doing that side by side.

Options are chosen on validation splits and confirmed on test splits. In the table, what is chosen for a hidden period
is chosen on cases that know nothing of it: neither its labels, nor a vector that descends from it.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from typing import cast

import numpy as np
from tqdm import tqdm

from pipelines.data.samples import Sample
from pipelines.evidence.cases import (
    INTERPOLATE,
    NEAREST,
    PLAIN,
    Case,
    GetTrainer,
    Option,
    cases_of,
    check_ancestry_is_known,
    retrained,
)
from pipelines.evidence.results import CHOSEN, OWN, RETRAINED, BacktestDetails, InPeriod, MethodRow
from pipelines.scoring.baselines import BASELINES, Baselines, closest
from pipelines.scoring.series import Terms, alone
from pipelines.scoring.study import Study
from registry.errors import InputError, warn
from registry.planning.rules import term
from registry.tasks.bootstrap import Draws, Estimate, decimals, resampled
from registry.tasks.comparison import PROMISING, outcome, over_periods
from registry.tasks.labelled import Labelled, tally
from registry.values.display import LEAST_TO_COMPARE, TOO_FEW, beside_baselines
from registry.values.evidence import Evidence, Measured, Scope
from registry.values.plan import Method
from registry.values.version import Version, now

_NEIGHBOURS = 36
_SCOPES: dict[Scope, str] = {"gap": "gaps", "future": "the future"}
_ADVICE = {
    "nearest": "Use the closest vector",
    "interpolate": "Interpolate between the vectors on each side",
    "recent": "Average the recent vectors",
    "scale": "Rescale the closest vector",
    "analogy": "Move the closest vector by the change in language",
}


def backtest(study: Study, trainer: GetTrainer, budget: int, retrain: bool = False) -> list[Evidence]:
    """The evidence for gaps and for the future. Of two for one scope, the later comes first in `resolve`."""
    findings = []
    trainer = cache(trainer)
    if retrain and not trainer():
        raise InputError("These vectors were imported, so there are no settings to retrain with. Leave out `retrain`.")
    check_ancestry_is_known(study)
    for scope in _SCOPES:
        cases = list(cases_of(study, scope, trainer, budget))
        if not cases:
            if scope == "gap" and len(study.periods) > 2 and study.vectors.newest.link:
                warn(
                    "Gaps are not backtested: each later vector descends from the hidden one, and "
                    "cannot be trained again."
                )
            continue
        plain = options_in(cases, PLAIN)
        details = _details(cases, scope, trainer if retrain else lambda: None)
        if decided(cases, plain, incumbent(study, scope)).name == "analogy":
            # For the periods that have no lm vector of their own.
            findings.append(evidence_of(cases, scope, [o for o in plain if o.name != "analogy"], details))
        findings.append(evidence_of(cases, scope, plain, details))
    if not findings:
        raise InputError(
            f"A backtest hides a period that has data and an earlier vector. {study.vectors[0].name} has none."
        )
    return findings


def incumbent(study: Study, scope: Scope) -> Option:
    """What stays unless another option is confirmed. Only vectors that build on each other are merged on trust."""
    halves = [term(version, 0.5) for version in study.vectors[-2:]]
    return INTERPOLATE if scope == "gap" and study.vectors.newest.link and study.can_build(halves) else NEAREST


def options_in(cases: Sequence[Case], options: Sequence[Option]) -> list[Option]:
    """The options that apply in some case."""
    return [option for option in options if any(option in case.plans for case in cases)]


def favourite(cases: Sequence[Case], options: Sequence[Option]) -> Option:
    """The best on validation splits. Without cases, the first."""
    return options[int(np.mean([case.validation_gains(options) for case in cases], axis=0).argmax()) if cases else 0]


def decided(cases: Sequence[Case], options: Sequence[Option], default: Option = NEAREST) -> Option:
    """The favourite, if the test splits confirm that it beats the default."""
    option = favourite(cases, [default, *options])
    gains = [case.gain(option) - case.gain(default) for case in cases]
    return option if gains and outcome(over_periods(gains), PROMISING) == "better" else default


def chosen_for(case: Case, cases: Sequence[Case], options: Sequence[Option], default: Option) -> Option:
    """What a backtest that knew nothing of a hidden period would have decided."""
    return decided(_blind_to(case, cases), options, default)


def measured(versions: Sequence[Version]) -> tuple[Measured, ...]:
    """These versions, as evidence names them."""
    return tuple(Measured(task=v.task, period=v.period, vector=v.vector) for v in versions)


def evidence_of(cases: Sequence[Case], scope: Scope, options: Sequence[Option], details: BacktestDetails) -> Evidence:
    """What these cases decide among these options."""
    study = cases[0].study
    option = decided(cases, options, incumbent(study, scope))
    gain = _mean_gain(cases, option)
    examples = sum(len(study.sample(case.hidden.period, "test").rows) for case in cases)
    periods = "1 hidden period" if len(cases) == 1 else f"{len(cases)} hidden periods"
    source = f"a backtest of {_SCOPES[scope]}, on {examples} test rows of {periods}"
    summary = f"{_verdict(cases, options, option)} That is from {source}.{_beside_linear(details)}"
    if examples < LEAST_TO_COMPARE:
        summary = f"There are {TOO_FEW} in {source}. Nothing is recorded."
    used = [*study.vectors, *filter(None, (study.lm.containing(version.span) for version in study.vectors))]
    return Evidence(
        series=study.vectors[0].series,
        scope=scope,
        method=cast(Method, option.name),
        coefficients=option.coefficients,
        measured=measured([*study.vectors, *study.lm]),
        data_end=max(version.span.end for version in used),
        metric=study.metric.name,
        examples=examples,
        gain=gain.value,
        interval=(gain.low, gain.high),
        summary=summary,
        created=now(),
        details=details.model_dump(mode="json"),
    )


def _verdict(cases: Sequence[Case], options: Sequence[Option], option: Option) -> str:
    advice = _ADVICE[option.name]
    metric = cases[0].study.metric.name
    if option != NEAREST:
        if option not in options:
            return f"{advice} ({option}), by default: there are too few periods to measure that."
        if (gain := _mean_gain(cases, option)).value < 0:
            return f"{advice} ({option}), by default: its gain of {gain} in {metric} is no clear loss to the closest."
        return f"{advice} ({option}): that gains {gain} in {metric} over the closest vector."
    if len(options) == 1:
        return f"{advice}. No merge applies."
    rival = favourite(cases, options[1:])
    lead = _mean_gain(cases, rival)
    result = (
        f"lost {decimals(-lead.value)} in {metric}"
        if lead.value < 0
        else f"gained {decimals(lead.value)} in {metric}, but not reliably"
    )
    return f"{advice}. No merge did better: the most promising, {rival}, {result}."


def _mean_gain(cases: Sequence[Case], option: Option) -> Estimate:
    return Estimate.of(np.mean([case.gain(option) for case in cases], axis=0))


def _blind_to(case: Case, cases: Sequence[Case]) -> list[Case]:
    """The cases that know nothing of this case's hidden period. In a long series, only the closest count."""
    place = bisect_left(cases, case.hidden.span, key=lambda other: other.hidden.span)
    nearby = cases[max(place - _NEIGHBOURS, 0) : place + _NEIGHBOURS + 1]
    return [other for other in nearby if other.knows_nothing_of(case.hidden.span)]


def _details(cases: Sequence[Case], scope: Scope, trainer: GetTrainer) -> BacktestDetails:
    plain = options_in(cases, PLAIN)
    default = incumbent(cases[0].study, scope)
    for case in tqdm(cases, "Validating", leave=False, delay=1, disable=None):
        case.validation_gains(plain)
    picks = {
        name: [favourite(_blind_to(case, cases), [o for o in plain if o.name == name]) for case in cases]
        for name in dict.fromkeys(option.name for option in plain)
    }
    picks[CHOSEN] = [chosen_for(case, cases, plain, default) for case in cases]
    table: list[MethodRow] = []
    lead = None
    if isinstance(kind := cases[0].study.kind, Labelled):
        table.append(_baseline(cases, kind))
        linear = _linear(cases, scope)
        unpriced = {"examples": None, "seconds": None}
        table += [_row(name, cases, [()] * len(cases), own).model_copy(update=unpriced) for name, own in linear.items()]
        if linear:
            best = max((np.mean(own, 0) for own in linear.values()), key=lambda draws: draws[0])
            ours = np.mean([case.test(case.terms(pick)) for case, pick in zip(cases, picks[CHOSEN], strict=True)], 0)
            lead = Estimate.of(best - ours)[1:]
    for name, options in tqdm(picks.items(), "Comparing", leave=False, delay=1, disable=None):
        table.append(_row(name, cases, [case.terms(option) for case, option in zip(cases, options, strict=True)]))
    if found := trainer():
        again = [retrained(case, found) for case in cases]
        if all(again):
            table.append(_trained_row(RETRAINED, cases, list(filter(None, again))))
        else:
            warn("Retraining is left out, since the data lacks the training rows of some periods.")
    table.append(_trained_row(OWN, cases, [case.hidden for case in cases]))
    return BacktestDetails(periods=[case.hidden.period for case in cases], table=table, baseline_lead=lead)


def _baseline(cases: Sequence[Case], kind: Labelled) -> MethodRow:
    """The table's row for a fixed answer, which is taken from the closest period's labels, not the hidden one's."""
    draws = []
    for case in cases:
        study = case.study
        stale = case.terms(NEAREST)
        test = study.sample(case.hidden.period, "test")
        known = study.sample(stale[0].period, "test") if study.splits.has(stale[0].period, "test") else test
        truth = kind.truth(kind.columns(study.spec.labels, known.rows), [*known.rows, *test.rows])
        always = np.tile(kind.baseline(truth[: len(known.rows)]), (len(test.rows), 1))
        draws.append(resampled(kind, tally(truth[len(known.rows) :], always), test.id))
    return _row(kind.baseline_name, cases, [()] * len(cases), draws)


def _linear(cases: Sequence[Case], scope: Scope) -> dict[str, list[Draws]]:
    """Each linear model's score in each case. It learns from the earlier periods, and for a gap from later ones too."""
    study = cases[0].study
    draws = defaultdict[str, list[Draws]](list)
    baselines = Baselines(study)
    rows = cache(lambda period: Sample(study.splits.rows(period, "train", "validation")))
    for case in tqdm(cases, "Fitting baselines", leave=False, delay=1, disable=None):
        hidden = case.hidden.span
        test = study.sample(case.hidden.period, "test")
        spans = [
            v.span
            for v in study.vectors
            if v.span.end <= hidden.start or (scope == "gap" and v.span.start >= hidden.end)
        ]
        train = closest(rows(span.name) for span in sorted(spans, key=lambda span: abs(span.start - hidden.start)))
        for name, counts in baselines.counts(train, test).items():
            draws[name].append(resampled(study.kind, counts, test.id))
    return {name: own for name, own in draws.items() if len(own) == len(cases)}


def _beside_linear(details: BacktestDetails) -> str:
    scores = {row.method: row.score for row in details.table if row.method in BASELINES}
    ours = details.row(CHOSEN)
    return f" {beside_baselines(ours.score, scores, details.baseline_lead)}" if scores and ours else ""


def _trained_row(name: str, cases: Sequence[Case], versions: Sequence[Version]) -> MethodRow:
    costs = [[getattr(version.origin, unit) for version in versions] for unit in ("examples", "seconds", "rows")]
    examples, seconds, rows = (None if None in cost else float(np.mean(cost)) for cost in costs)
    return _row(name, cases, list(map(alone, versions))).model_copy(
        update={"examples": examples, "seconds": seconds, "rows": rows}
    )


def _row(name: str, cases: Sequence[Case], plans: Sequence[Terms], draws: Sequence[Draws] = ()) -> MethodRow:
    sign = cases[0].study.metric.sign
    scores = np.array(draws or [case.test(terms) for case, terms in zip(cases, plans, strict=True)])
    stale = np.array([case.test(case.terms(NEAREST)) for case in cases])
    own = np.array([case.test(alone(case.hidden)) for case in cases])
    gains = sign * (scores - stale)
    gap = sign * (own - stale).mean(0)
    score = Estimate.of(scores.mean(0))
    return MethodRow(
        method=name,
        score=score.value,
        interval=(score.low, score.high),
        gain=Estimate.of(gains.mean(0)),
        # A share of a gap that may be zero means nothing.
        gap_closed=Estimate.of(gains.mean(0) / np.maximum(gap, 1e-9)) if Estimate.of(gap).low > 0 else None,
        examples=0,
        seconds=0,
        periods={
            case.hidden.period: InPeriod(gain=Estimate.of(gain), terms=[(t.task, t.period, t.weight) for t in terms])
            for case, gain, terms in zip(cases, gains, plans, strict=True)
        },
    )
