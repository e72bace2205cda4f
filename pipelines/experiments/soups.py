"""4.5, Table 3: one model for all periods, by averaging their vectors."""

from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np

from pipelines.experiments.findings import Finding, TextTable
from pipelines.scoring.series import Terms, alone
from pipelines.scoring.study import Study
from registry.planning.rules import term
from registry.tasks.bootstrap import Estimate


def run(study: Study) -> Finding:
    """Test the uniform and the greedy soup beside the best single vector."""
    validation, tests = ([study.sample(v.period, split) for v in study.vectors] for split in ("validation", "test"))

    def average(members: Sequence[int]) -> Terms:
        return [term(study.vectors[member], times / len(members)) for member, times in sorted(Counter(members).items())]

    def gain(members: Sequence[int]) -> float:
        return study.metric.sign * float(np.mean(study.scores((average(members), sample) for sample in validation)))

    everyone = range(len(study.vectors))
    study.counts((average([member]), sample) for member in everyone for sample in validation)
    members = greedy(everyone, gain)
    models = {
        "best single period": average(members[:1]),
        "uniform soup": average(everyone),
        "greedy soup": average(members),
    }
    for version in study.variants.get("all-periods", ()):
        models["trained on all periods"] = alone(version)
    means = {name: np.mean(study.draws((terms, test) for test in tests), axis=0) for name, terms in models.items()}
    rows = sum(len(test.rows) for test in tests)
    gains = {
        name: Estimate.of(study.metric.sign * (draws - means["best single period"]), rows)
        for name, draws in means.items()
    }
    plans = {
        name: study.plan(terms).model_copy(update={"method": "soup", "reason": name}) for name, terms in models.items()
    }
    verdicts = "; ".join(f"{name}, {found.verdict}" for name, found in list(gains.items())[1:])
    return Finding(
        title="Soups",
        paper="4.5",
        sentence=f"Over all periods, against the best single one ({study.vectors[members[0]].period}): {verdicts}.",
        values={
            "test": {name: Estimate.of(draws, rows) for name, draws in means.items()},
            "plans": {name: plans[f"{name} soup"].to_dict() for name in ("uniform", "greedy")},
        },
        tables=[
            TextTable(
                header=["model", f"mean test {study.metric.name}", "gain", "periods"],
                rows=[
                    [
                        name,
                        str(Estimate.of(means[name], rows)),
                        str(gains[name]),
                        ", ".join(t.period for t in terms),
                    ]
                    for name, terms in models.items()
                ],
            )
        ],
    )


def greedy(candidates: Sequence[int], gain: Callable[[Sequence[int]], float]) -> list[int]:
    """The members of a greedy soup.

    From the best alone to the worst, add each for as long as that helps. It may go in more than once.
    """
    ranked = sorted(candidates, key=lambda candidate: -gain([candidate]))
    members = ranked[:1]
    for candidate in ranked[1:]:
        while members.count(candidate) < len(ranked) and gain([*members, candidate]) > gain(members):
            members.append(candidate)
    return members
