"""Does `resolve` beat the stale model? Each period of four real series is hidden in turn, and scored on its test split.

Finetunes and scores are kept under `.tvec/bench/quality`, so an interrupted run goes on where it stopped. Several
processes may share the work. The arXiv series needs `TVEC_BENCH_ARXIV`, the path of that corpus.
"""

import os
import shutil
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np
from filelock import FileLock

from benchmarks.harness import HOME, shared
from pipelines.data.samples import Splits
from pipelines.evidence import backtest
from pipelines.evidence.cases import NEAREST, PLAIN, Case, cases_of, retrained
from pipelines.evidence.estimates import estimated_accuracy
from pipelines.example_data import WEAKNESSES
from pipelines.project.bases import fetch_base, is_encoder, with_base_defaults
from pipelines.project.params import Task
from pipelines.project.splitting import split_task
from pipelines.scoring.profile import profile_of
from pipelines.scoring.scorer import Scorer
from pipelines.scoring.series import Terms, alone
from pipelines.scoring.study import Study
from pipelines.training.trainer import Trainer
from registry.files import read_json
from registry.planning import planner, rules
from registry.planning.query import Query
from registry.rows.sources import Source
from registry.tasks import kind
from registry.values.display import table
from registry.values.documents import overlaid
from registry.values.evidence import Evidence, Scope
from registry.values.index import Index
from registry.values.plan import Method, Plan
from registry.values.timeline import Timeline
from registry.weights.ingest.checkpoint import config_of

FOLDER = HOME / "quality"
ENCODER, GENERATOR = (kind(name).default_base for name in ("classification", "lm"))
_CVE = {"periods": ["2012", "2014", "2016", "2018", "2020"], "data": {"builtin": "cve"}}
_T5 = _CVE | {"base": GENERATOR, "training": {"learning_rate": 0.003, "dropout": False, "precision": "fp32"}}
_ENCODER = {
    "kind": "classification",
    "base": ENCODER,
    "input_tokens": 48,
    "data": {"max_rows": {"train": 400, "validation": 160, "test": 400}},
    "training": {"precision": "fp32"},
}
_ENCODER_TRAINING = {
    "lora": {"rank": 8, "targets": None},
    "epochs": 2,
    "learning_rate": 3e-3,
    "head_learning_rate": 1e-2,
    "balance": True,
    "token_dropout": None,
    "identity_pooler": False,
}
SERIES: dict[str, dict[str, Any]] = {
    "cve-minilm": overlaid(_ENCODER, _CVE | {"labels": list(WEAKNESSES)}),
    "arxiv-minilm": overlaid(
        _ENCODER,
        {
            "periods": ["2014", "2015", "2016", "2017", "2018"],
            "labels": ["cs.NI", "cs.DS", "cs.CL", "cs.CR", "cs.DC", "cs.LO", "cs.SI", "cs.SE"],
            "data": {"path": os.environ.get("TVEC_BENCH_ARXIV", "")},
        },
    ),
    "cve-t5": overlaid(
        _T5,
        {"kind": "classification", "prompt": "weakness: ", "labels": WEAKNESSES, "input_tokens": 48}
        | {"data": {"max_rows": {"train": 560, "validation": 96, "test": 280}, "balance": True}},
    ),
    "cve-lm-t5": overlaid(
        _T5,
        {"kind": "lm", "prompt": "lm:", "input_tokens": 16, "target_tokens": 32, "training": {"max_examples": 400}}
        | {"data": {"max_rows": {"train": 400, "validation": 32, "test": 80}}},
    ),
}
SEEDS = {name: (0, 1, 2) if fields["base"] == ENCODER else (0, 1) for name, fields in SERIES.items()}
STALE = "nearest, from the base"
CHAINED = "nearest, chained"
RESOLVED = "resolved"
RETRAINED = "retrained"
SCOPES: tuple[Scope, ...] = ("gap", "future")


def quality(work: Path) -> Iterator[str]:
    """Means over hidden periods and seeds, with the standard deviation between seeds."""
    names = [name for name, fields in SERIES.items() if fields["data"].get("path", True)]
    yield from (f"{name} is skipped: set TVEC_BENCH_ARXIV" for name in SERIES.keys() - names)
    runs = sorted(((name, seed) for name in names for seed in SEEDS[name]), key=lambda run: run[1])
    results = shared(FOLDER, {f"{name}-{seed}": partial(_measure, name, seed) for name, seed in runs})
    for name in names:
        seeds = [results[f"{name}-{seed}"] for seed in SEEDS[name]]
        rows = [
            [model, *(spread([np.mean(s[scope][model]) for s in seeds if model in s[scope]]) for scope in SCOPES)]
            for model in dict.fromkeys([*seeds[0]["gap"], *seeds[0]["future"]])
        ]
        yield from table([name, *SCOPES], rows).splitlines()
        yield f"chosen: {dict(Counter(method for s in seeds for method in s['chosen']))}"
        if pairs := [pair for s in seeds for pair in s["staleness"]]:
            yield staleness_line(np.array(pairs))


def spread(values: list[Any]) -> str | None:
    """A mean and its standard deviation."""
    return f"{np.mean(values):.1f} ± {np.std(values, ddof=len(values) > 1):.1f}" if values else None


def trainer_for(name: str, seed: int, **training: object) -> Trainer:
    """A series with this benchmark's settings, its data split and its base fetched."""
    config = config_of(SERIES[name]["base"])
    settings = (_ENCODER_TRAINING if is_encoder(config) else {}) | {"seed": seed, **training}
    fields = overlaid(SERIES[name], {"name": name, "domain": "bench", "training": settings})
    task = with_base_defaults(Task.model_validate(fields), config)
    folder = FOLDER / name
    with FileLock(FOLDER / f"{name}.lock"):
        if not (folder / "splits" / "labels.json").exists():
            shutil.rmtree(folder, ignore_errors=True)
            fetch_base(task.base, folder / "base", link=True)
            split_task(task, Source(task.data), folder / "splits", name)
    spec = task.spec(read_json(folder / "splits" / "labels.json")["labels"])
    return Trainer(task, spec, folder / "base", Splits(folder / "splits"), FOLDER)


def study_for(trainer: Trainer) -> Study:
    """Train the series, as far as that is still to do."""
    vectors = Timeline()
    for period in trainer.task.periods:
        vectors = Timeline([*vectors, *trainer.finish(trainer.job(period, after=vectors)).versions])
    scorer = Scorer(trainer.drafts, FOLDER / "scores")
    periods = [version.span for version in vectors]
    return Study(vectors, Timeline(), trainer.spec, scorer, trainer.task, trainer.splits, periods)


def from_the_base(trainer: Trainer, study: Study) -> Timeline:
    """Each period trained alone. The first of a chain already was."""
    jobs = [trainer.job(f"{version.period} alone", [version.period]) for version in study.vectors[1:]]
    return Timeline([study.vectors[0], *(trainer.read(trainer.train(job)).versions[0] for job in jobs)])


def _measure(name: str, seed: int) -> dict[str, Any]:
    trainer = trainer_for(name, seed)
    study = study_for(trainer)
    apart = from_the_base(trainer, study)
    result = dict[str, Any](chosen=[])
    for scope in SCOPES:
        cases = list(cases_of(study, scope, lambda: trainer))
        scores = defaultdict(list)
        for case in cases:
            others = Timeline(version for version in apart if version.span != case.hidden.span)
            plan = _resolved(case, cases, scope)
            models: dict[str, Terms] = {STALE: alone(others.before(case.hidden.span) or others[0])}
            if scope == "gap" and (midpoint := rules.interpolate(case.hidden.span, others)):
                models["midpoint, from the base"] = midpoint.terms
            models |= {CHAINED: case.terms(NEAREST), RESOLVED: plan.terms}
            if trainer.task.base.model == ENCODER and (again := retrained(case, trainer)):
                models[RETRAINED] = alone(again)
            for model, terms in (models | {"the period's own, chained": alone(case.hidden)}).items():
                scores[model].append(float(case.test(terms)[0]))
            result["chosen"].append(f"{scope}: {plan.method}")
        result[scope] = scores
    return result | {"staleness": list(_staleness(study)) if study.spec.labels else []}


def _resolved(case: Case, cases: list[Case], scope: Scope) -> Plan:
    """What the planner gives in a registry that lacks the period, after a backtest that knew nothing of it."""
    index = Index().with_versions(version.but(current=True) for version in case.choices.vectors)
    blind = [other for other in cases if other.knows_nothing_of(case.hidden.span)]
    evidence = []
    if blind:
        options = backtest.options_in(blind, PLAIN)
        option = backtest.decided(blind, options, backtest.incumbent(case.study, scope))
        evidence = [
            Evidence(
                series=case.hidden.series,
                scope=scope,
                method=cast(Method, option.name),
                coefficients=option.coefficients,
                measured=backtest.measured(case.choices.vectors),
                data_end=case.hidden.span.start,
                metric=case.study.metric.name,
                examples=0,
                gain=0,
                interval=(0, 0),
                summary="",
                created="",
            )
        ]
    return planner.Planner(index, lambda _: evidence).plan(Query(case.hidden.task, case.hidden.span))


def _staleness(study: Study) -> Iterator[list[float]]:
    """For each vector and later period: its own accuracy, its accuracy there, and the estimate with its range."""
    for number, version in enumerate(study.vectors):
        before = profile_of(study, alone(version), [study.sample(version.period, s) for s in ("validation", "test")])
        for later in study.vectors[number + 1 :]:
            after = profile_of(study, alone(version), [study.sample(later.period, "test")], before.temperature)
            yield [before.accuracy or 0, after.accuracy or 0, *estimated_accuracy(before, after)]


def staleness_line(pairs: Any) -> str:
    """How well accuracy was estimated. A pair has the old and the true accuracy, then the estimate and its range."""
    own, true, estimate, low, high = pairs.T
    return (
        f"estimated accuracy, {len(pairs)} pairs: off by {np.abs(estimate - true).mean():.1f} points on average and "
        f"{np.abs(estimate - true).max():.1f} at worst, against {np.abs(own - true).mean():.1f} for "
        f"assuming no change; "
        f"{np.mean((low <= true) & (true <= high)):.0%} within the range"
    )
