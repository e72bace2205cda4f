"""Hide each trained period in turn, resolve it from the rest, and score the result.

Options are chosen on validation splits and confirmed on test splits. In the table, what is chosen for a hidden
period is chosen on the other periods alone, so none of its labels are used.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

import numpy as np
from tqdm import tqdm

from pipelines.bootstrap import Draws, Estimate
from pipelines.evidence.placing import APPROACHES, Placing
from pipelines.study import Study, Terms, alone
from registry.errors import InputError
from registry.evidence import Evidence, Measured, Scope
from registry.importing import now
from registry.plan import Method
from registry.planner import Choices
from registry.rules import UNTESTED_COEFFICIENTS, containing
from registry.vector import Version


class Option(NamedTuple):
    """A method of `resolve`, or an approach to fitting weights from text."""

    name: str
    coefficients: tuple[float, ...] | None = None

    def __str__(self) -> str:
        return APPROACHES.get(self.name, self.name) + (f" {list(self.coefficients)}" if self.coefficients else "")


NEAREST = Option("nearest")
PLAIN = [
    NEAREST,
    Option("interpolate"),
    *(Option("scale", (factor,)) for factor in (0.9, 0.8, 1.1, 1.2)),
    *(
        Option("analogy", a)
        for a in (UNTESTED_COEFFICIENTS, (1, 0.1, 0.1), (1, 0.4, 0.4), (1, 0.1, 0), (1.2, 0.2, 0.2))
    ),
]
FITTED = [Option(name) for name in APPROACHES]


@dataclass
class Case:
    """One hidden period."""

    study: Study
    hidden: Version
    plans: dict[Option, Terms]
    _draws: dict[Option | None, Draws] = field(default_factory=dict)

    def validation_gains(self, options: Sequence[Option]) -> list[float]:
        sample = self.study.sample(self.hidden.period, "validation")
        stale, *scores = self.study.scores((self.terms(option), sample) for option in (NEAREST, *options))
        return [self.study.metric.sign * (score - stale) for score in scores]

    def test(self, option: Option | None) -> Draws:
        """None is the hidden vector itself."""
        if option not in self._draws:
            (self._draws[option],) = self.study.draws(
                [(self.terms(option), self.study.sample(self.hidden.period, "test"))]
            )
        return self._draws[option]

    def gain(self, option: Option | None) -> Draws:
        return np.asarray(self.study.metric.sign * (self.test(option) - self.test(NEAREST)))

    def terms(self, option: Option | None) -> Terms:
        return self.plans.get(option, self.plans[NEAREST]) if option else alone(self.hidden)


def backtest(study: Study, hideable: Sequence[Version], budget: int) -> list[Evidence]:
    findings = []
    scopes: tuple[Scope, ...] = ("gap", "future")
    for scope in scopes:
        hidden = tqdm(hideable, f"Backtesting ({scope})", leave=False)
        if cases := [case for version in hidden if (case := _case(study, version, scope, budget))]:
            findings.append(_evidence(study, scope, cases))
    if not findings:
        raise InputError(
            f"A backtest hides a period that has data and an earlier vector. {study.vectors[0].name} has none."
        )
    return findings


def favourite(cases: Sequence[Case], options: Sequence[Option]) -> Option:
    """The best on validation splits. Without cases, the first."""
    return options[int(np.mean([case.validation_gains(options) for case in cases], axis=0).argmax()) if cases else 0]


def confirmed(cases: Sequence[Case], option: Option) -> bool:
    """On test splits: better than `nearest` on average, and worse in no period, both beyond noise."""
    gains = [case.gain(option) for case in cases]
    return bool(gains) and Estimate.of(np.mean(gains, axis=0)).low > 0 and all(Estimate.of(g).high >= 0 for g in gains)


def decided(cases: Sequence[Case], options: Sequence[Option]) -> Option:
    option = favourite(cases, options)
    return option if confirmed(cases, option) else NEAREST


def measured(versions: Sequence[Version]) -> tuple[Measured, ...]:
    return tuple(Measured(task=v.task, period=v.period, vector=v.vector) for v in versions)


def _case(study: Study, hidden: Version, scope: Scope, budget: int) -> Case | None:
    period = hidden.span
    # A vector that overlaps the hidden period has seen its data.
    vectors = [
        v for v in study.vectors if v.span.end <= period.start or (scope == "gap" and v.span.start >= period.end)
    ]
    choices = Choices(period, vectors, [v for v in study.lm if scope == "gap" or v.span.start < period.end])
    if not vectors or choices.scope != scope:
        return None
    plans: dict[Option, Terms] = {o: answer.terms for o in PLAIN if (answer := choices.by(o.name, o.coefficients))}
    placing, texts = Placing(study, choices), study.sample(hidden.period, "validation").texts()
    plans |= {Option(name): placing.terms(placing.weights(name, texts, budget)) for name in placing.approaches}
    return Case(study, hidden, plans)


def _evidence(study: Study, scope: Scope, cases: Sequence[Case]) -> Evidence:
    plain, fitted = ([o for o in options if any(o in case.plans for case in cases)] for options in (PLAIN, FITTED))
    families = {o.name: [other for other in (*plain, *fitted) if other.name == o.name] for o in (*plain, *fitted)}
    others = [[other for other in cases if other is not case] for case in cases]
    rows = {
        APPROACHES.get(name, name): [favourite(rest, options) for rest in others] for name, options in families.items()
    }
    rows["chosen, without text"] = [decided(rest, plain) for rest in others]
    if fitted:
        rows["chosen, with raw text"] = [_with_text(rest, plain, fitted) for rest in others]
    table = [_row(name, cases, options) for name, options in rows.items()]
    table.append(_row("hidden vector", cases, [None] * len(cases)))

    option, rival = decided(cases, plain), favourite(cases, plain[1:])
    gain = Estimate.of(np.mean([case.gain(option) for case in cases], axis=0))
    examples = sum(len(study.sample(case.hidden.period, "test").rows) for case in cases)
    outcome = f"{option} beat nearest by {gain} in {study.metric.name}"
    if option == NEAREST:
        lead = Estimate.of(np.mean([case.gain(rival) for case in cases], axis=0))
        outcome = f"nothing was shown to beat nearest in {study.metric.name}; "
        outcome += f"the best other on validation, {rival}, gained {lead}"
        outcome += ", but not in every period" * (lead.low > 0 and not confirmed(cases, rival))
    text = _with_text(cases, plain, fitted) if fitted else option
    used = [*study.vectors, *filter(None, (containing(version.span, study.lm) for version in study.vectors))]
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
        summary=f"In a backtest of {'gaps' if scope == 'gap' else 'the future'}, on {examples} test rows of "
        f"{len(cases)} hidden {'period' if len(cases) == 1 else 'periods'}, {outcome}.",
        created=now(),
        details={
            "periods": [case.hidden.period for case in cases],
            "table": table,
            "text_tried": bool(fitted),
            "text_approach": text.name if text in fitted else None,
            "text_gain": list(Estimate.of(np.mean([case.gain(text) for case in cases], axis=0))),
        },
    )


def _with_text(cases: Sequence[Case], plain: Sequence[Option], fitted: Sequence[Option]) -> Option:
    option = decided(cases, [*plain, *fitted])
    return decided(cases, plain) if option == NEAREST else option


def _row(name: str, cases: Sequence[Case], options: Sequence[Option | None]) -> dict[str, Any]:
    pairs = list(zip(cases, options, strict=True))
    gain, gap = (
        np.mean([case.gain(o) for case, o in pairs], axis=0),
        np.mean([case.gain(None) for case in cases], axis=0),
    )
    return {
        "method": name,
        "score": float(np.mean([case.test(option)[0] for case, option in pairs])),
        "gain": list(Estimate.of(gain)),
        # A share of a gap that may be zero means nothing.
        "gap_closed": list(Estimate.of(gain / np.maximum(gap, 1e-9))) if Estimate.of(gap).low > 0 else None,
        "periods": {
            case.hidden.period: {
                "gain": list(Estimate.of(case.gain(option))),
                "terms": [[t.task, t.period, t.weight] for t in case.terms(option)],
            }
            for case, option in pairs
        },
    }
