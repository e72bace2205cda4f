"""The evaluation stage: every vector on the test split of every period."""

from pipelines.bootstrap import Estimate
from pipelines.data.tables import write_table
from pipelines.scoring import Scorer
from pipelines.study import alone, study_of
from pipelines.trained import Trained
from registry.cli.shell import table
from registry.files import write_json
from registry.weights.geometry import cosines, total


def evaluate(trained: Trained, entry: str, scorer: Scorer) -> None:
    project, study = trained.project, study_of(trained, entry, scorer)
    periods, names = (
        [period.name for period in project.task(entry).all_periods],
        [v.period for v in study.vectors],
    )
    estimates = estimate_all(trained, entry, scorer)
    similar = cosines(total(study.gram(study.vectors).values(), len(names)))
    rows = [
        {
            "train_period": trained_on,
            "eval_period": period,
            study.metric.name: found.value,
            "low": found.low,
            "high": found.high,
            "cosine": similar[names.index(trained_on), names.index(period)] if period in names else None,
        }
        for (trained_on, period), found in estimates.items()
    ]
    write_table(project.results(entry) / "scores.csv", rows)
    scores = {name: {period: estimates[name, period].value for period in periods} for name in names}
    write_json(project.results(entry) / "metrics.json", {study.metric.name: scores})
    lines = [(name, *(f"{score:.1f}" for score in row.values())) for name, row in scores.items()]
    print(table((f"{study.metric.name} of, on", *periods), lines))


def estimate_all(trained: Trained, entry: str, scorer: Scorer) -> dict[tuple[str, str], Estimate]:
    study = study_of(trained, entry, scorer)
    cells = [(version, period.name) for version in study.vectors for period in trained.project.task(entry).all_periods]
    draws = study.draws((alone(version), study.sample(period, "test")) for version, period in cells)
    return {(version.period, period): Estimate.of(d) for (version, period), d in zip(cells, draws, strict=True)}
