"""Gather what the page says of each task."""

import shlex
from collections.abc import Sequence
from typing import NamedTuple

from pipelines.data.samples import Splits
from pipelines.evidence.results import BacktestOutput
from pipelines.experiments import misalignment, seasonality, similarity
from pipelines.experiments.findings import Finding
from pipelines.project.layout import Project
from pipelines.report import advice
from pipelines.scoring.matrix import Matrix
from pipelines.scoring.study import Study
from pipelines.training.jobs import read_run
from registry.backend import Backend
from registry.errors import InputError
from registry.files import read_at_most
from registry.rows.file_names import SPLITS
from registry.tasks import kind
from registry.tasks.labelled import Labelled
from registry.values.display import beside_baselines
from registry.values.evidence import Evidence
from registry.values.labels import same_label
from registry.values.period import Period


class TaskSection(NamedTuple):
    """One task's part of the page."""

    name: str
    standing: str
    advice: advice.Advice | None
    findings: Sequence[Finding]
    experiments: Sequence[Finding]


def of_table(name: str, matrix: Matrix) -> TaskSection:
    """From anyone's table of scores."""
    experiments = [experiment.of_matrix(matrix) for experiment in (misalignment, seasonality, similarity)]
    return TaskSection(name, advice.standing(matrix), None, [advice.decay(matrix)], experiments)


def of_task(project: Project, entry: str, backend: Backend | None) -> TaskSection:
    """From a project's results. With a backend, backtests that were run by hand count too."""
    task, matrix = project.task(entry), Matrix.of_project(project, entry)
    paths = [project.results(entry) / f"{name}.json" for name in task.experiments if name != "misalignment"]
    if missing := [path for path in paths if not path.is_file()]:
        raise InputError(f"There is no {missing[0]} yet. Run `dvc repro`.")
    evidence = [*BacktestOutput.of_project(project, entry), *(_recorded(project, entry, backend) if backend else ())]
    findings = [advice.decay(matrix), *advice.backtest_table(evidence)]
    if isinstance(kind(task.kind), Labelled) and (shares := _shares(project, entry)):
        findings.append(advice.label_shares(shares, task.data.balance))
    shared = sum(other.name == task.name and other.domain != task.domain for other in project.params.tasks.values())
    named = shlex.join([task.name, *(["--domain", task.domain] if shared else [])])
    stored = [Finding.parse(read_at_most(path, Finding.limit), path) for path in paths]
    return TaskSection(
        entry,
        " ".join(filter(None, [advice.standing(matrix), _beside_baselines(project, entry, matrix)])),
        advice.recommendation(
            named, matrix, evidence, _out_of_service(project, entry, matrix, backend) if backend else None
        ),
        findings,
        [misalignment.of_matrix(matrix), *stored],
    )


def _beside_baselines(project: Project, entry: str, matrix: Matrix) -> str | None:
    """On the newest text, with all the rows that the latest model descends from."""
    if not isinstance(kind(project.task(entry).kind), Labelled):
        return None
    latest, newest = matrix.trained[-1], matrix.tested[-1]
    study = Study.of(project, entry)
    found = study.beside_baselines(study.vectors.newest, project.task(entry).periods, newest.name)
    score = matrix.cells[latest, newest].score
    return beside_baselines(score, found.baselines, found.baseline_lead) if found.baselines else None


def _out_of_service(project: Project, entry: str, matrix: Matrix, backend: Backend) -> str | None:
    task, folder = project.task(entry), project.vectors(entry) / matrix.trained[-1].name
    versions = [v for v in backend.index().versions if (v.domain, v.task) == (task.domain, task.name)]
    own = [version for version in versions if version.origin.job == read_run(folder).key]
    if not own or any(other.current and own[0].vector in other.ids for other in versions):
        return None
    return "it was retired." if own[0].retired else own[0].origin.staged or "another version has taken its place."


def _recorded(project: Project, entry: str, backend: Backend) -> list[Evidence]:
    task, planner = project.task(entry), backend.planner(backend.index())
    own = [s for s in planner.index.series if (s.domain, s.task, s.variant) == (task.domain, task.name, None)]
    return [evidence for series in own for evidence in planner.evidence(series)]


def _shares(project: Project, entry: str) -> dict[Period, dict[str, float]]:
    shares = {}
    spelled = {same_label(label): label for label in project.spec(entry).labels}
    for period in project.task(entry).all_periods:
        splits = Splits(project.splits(entry), dict.fromkeys(SPLITS, 10_000))
        if counts := kind(project.task(entry).kind).label_counts(splits.rows(period.name, *SPLITS)):
            shares[period] = {spelled.get(label, label): 100 * n / counts.total() for label, n in counts.items()}
    return shares
