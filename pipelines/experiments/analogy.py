"""4.4, A.6: later periods from the first task vector, moved by the change between two `lm` vectors."""

from itertools import product

import numpy as np

from pipelines.experiments.findings import Curves, Finding, TextTable
from pipelines.scoring.search import SCALES, SHIFTS, best, search
from pipelines.scoring.series import Terms, alone
from pipelines.scoring.study import Study
from registry.planning import rules
from registry.tasks.bootstrap import Draws, Estimate
from registry.values.period import Period
from registry.values.timeline import Timeline

STALE = (1.0, 0.0, 0.0)
_GRIDS = {
    "analogy": list(product(SCALES, SHIFTS, SHIFTS)),
    "task addition": list(product(SCALES, SHIFTS, [0.0])),
    "scaling only": list(product(SCALES, [0.0], [0.0])),
}


def run(study: Study) -> Finding:
    """Search the analogy's coefficients for each later period, and test them beside the first vector."""
    source = study.vectors[0]
    targets = [
        period
        for period in study.periods
        if period.start >= source.span.end and rules.analogy(period, Timeline([source]), study.lm, STALE)
    ]
    if not targets:
        sentence = f"This needs lm vectors for {source.period} and for a later period."
        return Finding(title="Analogy", paper="4.4, A.6", sentence=sentence)
    chosen = {name: [_tune(study, p, grid, study.evaluation.budget) for p in targets] for name, grid in _GRIDS.items()}
    tests = [study.sample(period.name, "test") for period in targets]

    def tested(settings: list[tuple[float, ...]]) -> Draws:
        return np.array(study.draws((_terms(study, p, a), t) for p, a, t in zip(targets, settings, tests, strict=True)))

    stale = np.array(study.draws((alone(source), test) for test in tests))
    scores = {f"{name} (tuned)": tested(settings) for name, settings in chosen.items()}
    scores[f"untuned {rules.UNTESTED_COEFFICIENTS}"] = tested([rules.UNTESTED_COEFFICIENTS] * len(targets))
    gains = {name: study.metric.sign * (draws - stale) for name, draws in scores.items()}
    sizes = [len(test.rows) for test in tests]
    tuned, _, scaled, untuned = (Estimate.of(gain.mean(0), sum(sizes)) for gain in gains.values())
    columns = {f"{source.period} vector": stale, **scores}
    return Finding(
        title="Analogy",
        paper="4.4, A.6",
        sentence=f"Tuned on each target period's labels, the analogy is {tuned.verdict} against the {source.period} "
        f"vector: a mean gain of {tuned}, where scaling alone gains {scaled}. "
        f"Untuned, it is {untuned.verdict}: {untuned}.",
        values={
            "periods": [period.name for period in targets],
            "coefficients": chosen,
            "test": {name: list(map(Estimate.of, rows, sizes)) for name, rows in columns.items()},
        },
        figures=[
            Curves(
                title=f"gain over the {source.period} vector, on test splits",
                x_label="target period",
                y_label=study.metric.name,
                x=[float(period.position) / 12 - 0.5 for period in targets],
                lines={name: gain[:, 0].tolist() for name, gain in gains.items()},
            )
        ],
        tables=[
            TextTable(
                header=["target", *columns, "analogy's a1, a2, a3"],
                rows=[
                    [
                        p.name,
                        *(str(Estimate.of(rows[n], sizes[n])) for rows in columns.values()),
                        str(chosen["analogy"][n]),
                    ]
                    for n, p in enumerate(targets)
                ],
            )
        ],
    )


def _terms(study: Study, period: Period, coefficients: tuple[float, ...]) -> Terms:
    answer = rules.analogy(period, Timeline(study.vectors[:1]), study.lm, coefficients)
    assert answer
    return answer.terms


def _tune(study: Study, period: Period, grid: list[tuple[float, float, float]], budget: int) -> tuple[float, ...]:
    """The best of the paper's grid on the validation split. A budget as large as the grid sweeps all of it."""
    sample = study.sample(period.name, "validation")
    if budget >= len(grid):
        study.counts((_terms(study, period, point), sample) for point in grid)
    start = int(np.abs(np.subtract(grid, STALE)).sum(1).argmin())

    def gain(row: int) -> float:
        return study.metric.sign * study.scores([(_terms(study, period, grid[row]), sample)])[0]

    return grid[best(search(np.array(grid), start, gain, budget))]
