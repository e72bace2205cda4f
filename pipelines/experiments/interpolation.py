"""4.3, Table 2: the periods between the first and the last, from those two vectors alone."""

import numpy as np

from pipelines.experiments.findings import Curves, Finding, TextTable
from pipelines.scoring.series import Terms, alone
from pipelines.scoring.study import Study
from registry.planning.rules import term
from registry.tasks.bootstrap import Estimate

_TUNED = "α tuned on each period's validation rows"


def run(study: Study) -> Finding:
    """Sweep between the first vector and the last, and test on the periods between them."""
    steps = study.evaluation.steps
    first = study.vectors[0]
    last = study.vectors[-1]
    between = [period for period in study.periods if first.span.position < period.position < last.span.position]
    own = [alone(version) for version in study.vectors if version.span in between]
    if not between:
        return Finding(title="Interpolation", paper="4.3", sentence="This needs three or more periods.")

    def mix(alpha: float) -> Terms:
        return term(first, alpha), term(last, 1 - alpha)

    alphas = [step / steps for step in range(steps + 1)]
    sweep = np.reshape(
        study.scores((mix(alpha), study.sample(p.name, "validation")) for p in between for alpha in alphas),
        (len(between), -1),
    )
    best = [alphas[column] for column in (study.metric.sign * sweep).argmax(1)]
    methods = {
        f"first vector ({first.period})": [alone(first)] * len(between),
        f"last vector ({last.period})": [alone(last)] * len(between),
        "half of each": [mix(0.5)] * len(between),
        "α by the calendar": [mix(float(p.distance(last.span) / first.span.distance(last.span))) for p in between],
        _TUNED: [mix(alpha) for alpha in best],
    }
    if len(own) == len(between):
        methods["the period's own vector"] = own
    tests = [study.sample(period.name, "test") for period in between]
    means = {name: np.mean(study.draws(zip(plans, tests, strict=True)), axis=0) for name, plans in methods.items()}
    end = max(list(means.values())[:2], key=lambda draws: study.metric.sign * draws[0])
    rows = sum(len(test.rows) for test in tests)
    half, tuned = (Estimate.of(study.metric.sign * (means[name] - end), rows) for name in ("half of each", _TUNED))
    return Finding(
        title="Interpolation",
        paper="4.3",
        sentence=f"On the periods between {first.period} and {last.period}, half of each vector is {half.verdict} "
        f"against the better end: a gain of {half}. With α tuned on each period's own labels, the gain is {tuned}.",
        values={
            "test": {name: Estimate.of(draws, rows) for name, draws in means.items()},
            "best_alpha": {period.name: alpha for period, alpha in zip(between, best, strict=True)},
        },
        figures=[
            Curves(
                title="interpolation sweep, on validation splits",
                x_label=f"α, the weight of {first.period}",
                y_label=study.metric.name,
                x=alphas,
                lines={period.name: row for period, row in zip(between, sweep.tolist(), strict=True)},
            )
        ],
        tables=[
            TextTable(
                header=["model", f"mean test {study.metric.name}"],
                rows=[[n, str(Estimate.of(d, rows))] for n, d in means.items()],
            )
        ],
    )
