"""A new user's defaults against linear baselines, on real labels in their real proportions.

The last three periods are each hidden as the future. Results are kept under `.tvec/bench/natural`, so an interrupted
run goes on where it stopped, and several processes may share the work. `TVEC_BENCH_RUNS` is a pattern that picks some
runs. arXiv and Party need the paths of their corpora, in `TVEC_BENCH_ARXIV` and `TVEC_BENCH_PARTY`.
"""

import os
import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import combinations
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import pipelines
from benchmarks.harness import HOME, corpus_path, corpus_rows, cve_rows, shared
from pipelines.data.samples import Sample
from pipelines.evidence.inputs import registered
from pipelines.evidence.staleness import Checker
from pipelines.scoring.baselines import Baselines
from pipelines.series.opening import looking_at
from registry import Registry, RegistryWarning
from registry.api import backend_of
from registry.planning.query import Query
from registry.tasks.bootstrap import score
from registry.tasks.labelled import correct
from registry.values.display import table
from registry.values.period import Period

FOLDER = HOME / "natural"
_CHECKED = 300
Rows = list[dict[str, str]]


class Corpus(NamedTuple):
    """Five years of one source."""

    source: str
    labels: int | None
    """How many of the commonest are kept."""
    rows: int | None
    """For each year."""
    judged: int
    """The rows of a hidden year that are scored."""


FIRST_YEARS = {"cve": 2016, "arxiv": 2014, "party": 2021}
CORPORA = {
    "cve-500": Corpus("cve", 20, 500, 1000),
    "arxiv-500": Corpus("arxiv", 14, 500, 1000),
    "party-500": Corpus("party", None, 500, 1000),
    "cve-tail": Corpus("cve", None, 1000, 1000),
    "cve-all": Corpus("cve", 20, None, 2000),
    "party-all": Corpus("party", None, None, 2000),
}


def natural(work: Path) -> Iterator[str]:
    """Macro F1 and accuracy as means over the hidden years, and the minutes that training took."""
    runs: dict[str, Callable[[], dict[str, Any]]] = {}
    for name, corpus in CORPORA.items():
        if corpus.source != "cve" and not corpus_path(corpus.source):
            continue
        is_small = corpus.rows == 500
        runs |= {f"{name} ours {seed}": partial(_ours, name, seed) for seed in range(3 if is_small else 1)}
        runs[f"{name} baselines"] = partial(_baselines, name)
        if is_small:
            runs[f"{name} gap"] = partial(_gap, name)
            runs[f"{name} check"] = partial(_checked, name)
    wanted = re.compile(os.environ.get("TVEC_BENCH_RUNS", ""))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RegistryWarning)
        results = shared(FOLDER, {name: run for name, run in runs.items() if wanted.search(name)})
    checks = {name: results.pop(name)["pairs"] for name in list(results) if name.endswith(" check")}
    found: dict[tuple[str, str], list[list[float]]] = {}
    for name, models in results.items():
        for model, figures in models.items():
            found.setdefault((name.split()[0], model), []).append(figures)
    rows = [
        (*key, len(seeds), *(_spread(list(each)) for each in zip(*seeds, strict=True))) for key, seeds in found.items()
    ]
    yield from table(["series", "model", "seeds", "macro F1", "accuracy", "minutes"], rows).splitlines()
    yield from (f"{name}: {_staleness_line(np.array(pairs))}" for name, pairs in checks.items())


@cache
def years_of(corpus: Corpus) -> dict[int, tuple[Rows, Rows]]:
    """For each year: the rows to train on, and those to score when it is hidden."""
    first = FIRST_YEARS[corpus.source]
    rows = cve_rows() if corpus.source == "cve" else corpus_rows(corpus.source)
    rows = [
        {key: row[key] for key in ("date", "text", "label")} for row in rows if 0 <= int(row["date"][:4]) - first < 5
    ]
    kept = dict(Counter(row["label"] for row in rows).most_common(corpus.labels))
    years = {
        year: [r for r in rows if r["date"].startswith(str(year)) and r["label"] in kept]
        for year in range(first, first + 5)
    }
    return {year: (own[: corpus.rows], own[-corpus.judged :]) for year, own in years.items()}


def _years(name: str) -> dict[int, tuple[Rows, Rows]]:
    return years_of(CORPORA[name])


def _hidden(name: str) -> list[int]:
    return list(_years(name))[-3:]


def _before(name: str, hidden: int) -> Rows:
    return [row for year, (rows, _) in _years(name).items() if year < hidden for row in rows]


def _trained(name: str, seed: int, task: str, rows: Rows) -> tuple[Registry, float]:
    registry = Registry(FOLDER / f"{name}-{seed}")
    versions = pipelines.train(rows, task=task, registry=registry, training={"seed": seed})
    return registry, sum(version.lineage["seconds"] for version in versions) / 60


def _chain(name: str, seed: int = 0) -> tuple[Registry, float]:
    """The series of every year but the last, which the runs of one seed share."""
    return _trained(name, seed, "topic", _before(name, _hidden(name)[-1]))


def _scored(name: str, model_for: Callable[[int], Any]) -> list[float]:
    scores = [model_for(year).score(_years(name)[year][1]) for year in _hidden(name)]
    return [float(np.mean([s.score for s in scores])), float(np.mean([s.accuracy for s in scores]))]


def _ours(name: str, seed: int) -> dict[str, Any]:
    registry, minutes = _chain(name, seed)
    return {"resolved": [*_scored(name, lambda year: registry.resolve("topic", year, as_of=year - 1)), minutes]}


def _gap(name: str) -> dict[str, Any]:
    """The second year, from a chain of only the first and the third."""
    first, gap, third = list(_years(name))[:3]
    registry, _ = _trained(name, 0, "gap", [*_years(name)[first][0], *_years(name)[third][0]])
    periods = {"interpolated": gap, "the vector before": first, "the vector after": third}
    scores = {model: registry.resolve("gap", period).score(_years(name)[gap][1]) for model, period in periods.items()}
    return {f"in a gap: {model}": [found.score, found.accuracy, 0] for model, found in scores.items()}


def _baselines(name: str) -> dict[str, Any]:
    """They get every row of the past, also those that we hold out."""
    registry, _ = _chain(name)
    study = registered(backend_of(registry), Query("topic"))
    found: dict[str, list[Any]] = {}
    baselines = Baselines(study)
    for hidden in _hidden(name):
        past = [Sample(rows) for year, (rows, _) in _years(name).items() if year < hidden]
        for model, counts in baselines.counts(past, Sample(_years(name)[hidden][1])).items():
            found.setdefault(model, []).append([score(study.kind, counts.sum(0)), 100 * correct(counts).mean()])
    return {model: [*np.mean(figures, 0).tolist(), 0] for model, figures in found.items()}


def _checked(name: str) -> dict[str, Any]:
    """What `check` makes of each later year's raw text, after each year's training, beside the true accuracy."""
    registry, _ = _chain(name)
    backend = backend_of(registry)
    pairs = []
    with looking_at(backend, Query("topic"), FOLDER / f"{name}-check") as series:
        kept = series.rows().splits
    for known, later in combinations(_years(name), 2):
        query = Query.of(task="topic", as_of=known)
        rows = _years(name)[later][1][:_CHECKED]
        checker = Checker(backend.planner(), query, registered(backend, query), kept)
        (reading,) = checker.check({Period.parse(later): [{"text": row["text"]} for row in rows]}).periods
        true = registry.resolve("topic", later, as_of=known).score(rows).accuracy
        pairs.append([reading.reference, true, *(reading.estimate or ())])
    return {"pairs": pairs}


def _spread(values: list[float]) -> str:
    """A mean and its standard deviation."""
    return f"{np.mean(values):.1f} ± {np.std(values, ddof=min(1, len(values) - 1)):.1f}"


def _staleness_line(pairs: Any) -> str:
    """How well accuracy was estimated. A pair has the old and the true accuracy, then the estimate and its range."""
    own, true, estimate, low, high = pairs.T
    return (
        f"estimated accuracy, {len(pairs)} pairs: off by {np.abs(estimate - true).mean():.1f} points on average and "
        f"{np.abs(estimate - true).max():.1f} at worst, against {np.abs(own - true).mean():.1f} for "
        f"assuming no change; "
        f"{np.mean((low <= true) & (true <= high)):.0%} within the range"
    )
