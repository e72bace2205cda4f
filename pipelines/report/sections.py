"""Gather what the page says of each task."""

import shlex
from collections.abc import Sequence

from pipelines.data.samples import Splits
from pipelines.evidence.results import BacktestOutput
from pipelines.experiments import misalignment, seasonality, similarity
from pipelines.experiments import run as run_experiment
from pipelines.experiments.findings import Finding
from pipelines.project.layout import Project
from pipelines.project.params import RESEEDED
from pipelines.report import advice
from pipelines.report.changed import what_changed
from pipelines.report.methods import methods
from pipelines.report.page import TaskSection
from pipelines.scoring.matrix import Matrix
from pipelines.scoring.scorer import Scorer
from pipelines.scoring.study import Study
from registry.backend import Backend
from registry.data.file_names import SPLITS
from registry.errors import InputError
from registry.planning.planner import Planner
from registry.planning.query import Query
from registry.store.files import read_at_most
from registry.tasks import kind
from registry.tasks.labelled import Labelled
from registry.values.display import beside_baselines
from registry.values.index import Index
from registry.values.labels import same_label
from registry.values.period import Period
from registry.values.plan import Plan
from registry.values.version import Version
from registry.weights.ingest.draft import Drafts


def of_table(name: str, matrix: Matrix) -> TaskSection:
    """The section for anyone's table of scores."""
    experiments = [experiment.of_matrix(matrix) for experiment in (misalignment, seasonality, similarity)]
    standing = advice.standing(advice.ServedModel.latest_of(matrix), matrix)
    return TaskSection(name, standing, None, [advice.decay(matrix)], experiments)


def of_task(project: Project, entry: str, backend: Backend) -> TaskSection:
    """The section for one of a project's tasks. An output that is yet to be registered is taken to go live."""
    task = project.task(entry)
    matrix = Matrix.of_project(project, entry)
    paths = [project.results(entry) / f"{name}.json" for name in task.experiments if name != "misalignment"]
    if missing := [path for path in paths if not path.is_file()]:
        raise InputError(f"There is no {missing[0]} yet. Run `dvc repro`.")
    study = Study.of(project, entry, Scorer(Drafts(backend.objects), project.scores))
    series = study.vectors[0].series
    index = backend.index()
    index = index.with_versions(version.but(current=True) for version in study.vectors if not index.find(version))
    backtests = BacktestOutput.of_project(project, entry)
    recorded = backend.planner(index).records(series)
    planner = Planner(index, lambda _: [*recorded, *(each for each in backtests if each.has_enough_rows)])
    standing = [evidence for evidence in planner.evidence(series) if evidence.is_backtest]
    others = [version for version in index.current(series) if version.span not in matrix.trained]
    findings = [advice.decay(matrix, others), *advice.backtest_table(standing or backtests)]
    if isinstance(kind(task.kind), Labelled) and (shares := _shares(project, entry)):
        findings.append(advice.label_shares(shares, task.data.balance))
    findings += what_changed(study)
    served = advice.ServedModel.latest_of(matrix)
    comparison = None
    if current := index.current(series):
        plan = planner.plan(Query(series.task, domain=series.domain, base=series.base))
        served = _served(study, plan, matrix)
        comparison = _beside_baselines(study, plan, served, [version.period for version in current])
    is_ambiguous = any(
        other.name == task.name and other.domain != task.domain for other in project.params.tasks.values()
    )
    named = shlex.join([task.name, *(["--domain", task.domain] if is_ambiguous else [])])
    stored = [Finding.parse(read_at_most(path, Finding.limit), path) for path in paths]
    return TaskSection(
        entry,
        " ".join(filter(None, [advice.standing(served, matrix), comparison])),
        advice.recommendation(named, served, matrix, _why_not_served(study.vectors.newest, index)),
        findings,
        [run_experiment("misalignment", lambda: study, lambda: matrix, RESEEDED in task.variants), *stored],
        methods(project, entry, study),
    )


def _served(study: Study, plan: Plan, matrix: Matrix) -> advice.ServedModel:
    period = max(Period.parse(term.period) for term in plan.terms if term.task == plan.task)
    newest = matrix.tested[-1]
    own = study.cell(plan.terms, period) if period in matrix.tested else None
    later = study.cell(plan.terms, newest) if newest > period else None
    what = f"of {period}" if len(plan.terms) == 1 else plan.formula
    return advice.ServedModel(f"The served model, {what},", period, own, later, own.flags if own else ())


def _beside_baselines(study: Study, plan: Plan, served: advice.ServedModel, trained: Sequence[str]) -> str | None:
    """The served model beside linear ones, on the newest text. They learn from the periods that it descends from."""
    cell = served.later or served.own
    if not cell or cell.is_too_small or not all(study.splits.has(period, "train") for period in trained):
        return None
    found = study.beside_baselines(plan.terms, trained, study.periods[-1].name)
    return beside_baselines(cell.score, found.baselines, found.baseline_lead) if found.baselines else None


def _why_not_served(latest: Version, index: Index) -> str | None:
    """What keeps a project's latest vector out of service, unless it is current."""
    versions = index.slots.get(latest.slot, ())
    own = next((version for version in versions if version.vector == latest.vector), None)
    if not own or any(version.current and own.vector in version.ids for version in versions):
        return None
    if any(version.current for version in versions[versions.index(own) :]):
        return None
    return "it was retired." if own.retired else own.origin.staged or "another version has taken its place."


def _shares(project: Project, entry: str) -> dict[Period, dict[str, float]]:
    shares = {}
    spelled = {same_label(label): label for label in project.spec(entry).labels}
    for period in project.task(entry).all_periods:
        splits = Splits(project.splits(entry), dict.fromkeys(SPLITS, 10_000))
        if counts := kind(project.task(entry).kind).label_counts(splits.rows(period.name, *SPLITS)):
            shares[period] = {spelled.get(label, label): 100 * n / counts.total() for label, n in counts.items()}
    return shares
