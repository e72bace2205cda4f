"""The stages that measure: every vector on every period, the experiments, and the backtest."""

from dataclasses import replace
from functools import partial

from pipelines import experiments
from pipelines.project.layout import Project
from pipelines.project.params import RESEEDED, BacktestSettings
from pipelines.scoring.matrix import Matrix
from pipelines.scoring.study import Study
from pipelines.training.trainer import Trainer
from registry.errors import warn
from registry.store.files import write_file, write_json
from registry.tasks import kind
from registry.tasks.labelled import Labelled
from registry.values.display import table


def evaluate(project: Project, entry: str) -> None:
    """Score every vector on the test split of every period."""
    matrix = Study.of(project, entry).matrix()
    matrix.save(project.matrix(entry))
    scores = {a.name: {b.name: matrix.cells[a, b].score for b in matrix.tested} for a in matrix.trained}
    # DVC sorts its columns by name, so this one leads: the newest vector on its own period.
    latest = {f"latest_{matrix.metric}": matrix.cells[max(matrix.trained), max(matrix.trained)].score}
    write_json(project.results(entry) / "metrics.json", latest | {matrix.metric: scores})
    lines = [(name, *(f"{score:.1f}" for score in row.values())) for name, row in scores.items()]
    if isinstance(task_kind := kind(project.task(entry).kind), Labelled):
        lines.append((task_kind.baseline_name, *(f"{score:.1f}" for score in matrix.grid("commonest_label")[0])))
    print(table((f"{matrix.metric} of, on", *matrix.tested), lines))
    for period in matrix.trained:
        for flag in matrix.flags(period):
            warn(f"The model of {entry} for {period} is flagged. {flag}")


def experiment(project: Project, entry: str, name: str) -> None:
    """Run one of the paper's experiments."""
    with_lm = name == "analogy"
    study = partial(Study.of, project, entry, with_lm=with_lm)
    twice = RESEEDED in project.task(entry).variants
    finding = experiments.run(name, study, partial(Matrix.of_project, project, entry), twice)
    write_json(project.results(entry) / f"{name}.json", finding.model_dump(mode="json"))
    print(finding.sentence)


def backtest(project: Project, entry: str) -> None:
    """Backtest a task's outputs. The evidence reaches the registry with its vectors, in the last stage."""
    from pipelines.evidence import backtest as backtesting
    from pipelines.evidence.inputs import with_splits
    from pipelines.evidence.results import Backtest, BacktestOutput

    study = Study.of(project, entry, with_lm=True)
    settings = project.task(entry).backtest or BacktestSettings()
    study = with_splits(study, study.splits, settings.rows)
    drafts = study.scorer.objects
    found = []
    if len(study.vectors) > 1:
        trainer = replace(Trainer.of(project, entry, drafts), splits=study.splits, changes=study.changes)
        found = backtesting.backtest(study, lambda: trainer, settings.budget, settings.retrain)
    write_file(project.results(entry) / "backtest.json", BacktestOutput(evidence=found).to_bytes())
    print(Backtest.of(found) if found else f"{entry} has one period, so there is nothing to backtest yet.")
