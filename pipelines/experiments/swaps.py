"""A.7, Table 5: the first model on the last period, with some of its parameters taken from the last model."""

from pipelines.experiments.findings import Finding, TextTable
from pipelines.scoring.series import Terms, alone
from pipelines.scoring.study import Study
from registry.planning.rules import term
from registry.tasks.bootstrap import Estimate, decimals
from registry.weights import geometry


def run(study: Study) -> Finding:
    """Swap each group of parameters in turn, and test on the last period."""
    first = study.vectors[0]
    last = study.vectors[-1]
    changed = set(study.gram([first, last]))
    groups = {
        group: {name for name in changed if geometry.group_of(name) == group}
        for group in ("feed-forward", "attention", "embeddings")
    }
    groups["non-embedding"] = changed - groups["embeddings"]

    def swapped(names: set[str]) -> Terms:
        if not names or names == changed:
            return alone(last if names else first)
        shares = ((first, changed - names), (last, names))
        return [term(version, 1).model_copy(update={"only": tuple(sorted(only))}) for version, only in shares]

    models = {
        "none": alone(first),
        **{group: swapped(names) for group, names in groups.items()},
        "all": alone(last),
    }
    draws = dict(
        zip(
            models,
            study.draws((terms, study.sample(last.period, "test")) for terms in models.values()),
            strict=True,
        )
    )
    rows = len(study.sample(last.period, "test").rows)
    gains = {name: Estimate.of(study.metric.sign * (found - draws["none"]), rows) for name, found in draws.items()}
    parts = [
        f"{group} gains {decimals(gains[group].value)}" for group, names in groups.items() if names and names != changed
    ]
    detail = f"Alone, {', '.join(parts)}." if parts else "Training changed one group only, so no swap is partial."
    return Finding(
        title="Parameter swaps",
        paper="A.7",
        sentence=f"On {last.period}, swapping all of {first.period}'s parameters gains {gains['all']}. {detail}",
        values={"test": {name: Estimate.of(found, rows) for name, found in draws.items()}},
        tables=[
            TextTable(
                header=[f"taken from {last.period}", f"test {study.metric.name}", "gain"],
                rows=[[name, str(Estimate.of(found, rows)), str(gains[name])] for name, found in draws.items()],
            )
        ],
    )
