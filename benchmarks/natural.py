"""A new user's defaults against linear baselines, on real labels in their real proportions.

The last three periods are each hidden as the future. Results are kept under `.tvec/bench/natural`, so an interrupted
run goes on where it stopped, and several processes may share the work. `TVEC_BENCH_RUNS` is a pattern that picks some
runs, and arXiv needs `TVEC_BENCH_ARXIV`, the path of that corpus.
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
from benchmarks.harness import HOME, cve_rows, shared
from benchmarks.quality import spread, staleness_line
from pipelines.data.samples import Sample
from pipelines.evidence.inputs import registered
from pipelines.evidence.staleness import Checker
from pipelines.scoring.baselines import Baselines
from pipelines.upkeep.series import Upkeep
from registry import Registry, RegistryWarning
from registry.api import backend_of
from registry.planning.query import Query
from registry.rows.sampling import sampled
from registry.tables.read import read_table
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
    base: str | None = None


CORPORA = {
    "cve-500": Corpus("cve", 20, 500, 1000),
    "arxiv-500": Corpus("arxiv", 14, 500, 1000),
    "cve-tail": Corpus("cve", None, 1000, 1000),
    "cve-all": Corpus("cve", 20, None, 2000),
    "arxiv-all": Corpus("arxiv", 14, None, 2000),
    "cve-500-mpnet": Corpus("cve", 20, 500, 1000, "sentence-transformers/all-mpnet-base-v2"),
    "cve-500-roberta": Corpus("cve", 20, 500, 1000, "FacebookAI/roberta-base"),
}


def natural(work: Path) -> Iterator[str]:
    """Macro F1 and accuracy as the mean of the three futures, and the minutes that training for the last one took."""
    runs: dict[str, Callable[[], dict[str, Any]]] = {}
    for name, corpus in CORPORA.items():
        small = corpus.rows == 500 and not corpus.base
        runs |= {f"{name} ours {seed}": partial(_ours, name, seed) for seed in range(3 if small else 1)}
        runs |= {f"{name} baselines": partial(_baselines, name)} if not corpus.base else {}
        runs |= {f"{name} retrained {seed}": partial(_retrained, name, seed) for seed in range(3 * small)}
        runs |= {f"{name} analogy": partial(_analogy, name), f"{name} check": partial(_checked, name)} if small else {}
    wanted = re.compile(os.environ.get("TVEC_BENCH_RUNS") or ("" if os.environ.get("TVEC_BENCH_ARXIV") else "^cve"))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RegistryWarning)
        results = shared(FOLDER, {name: run for name, run in runs.items() if wanted.search(name)})
    checks = {name: results.pop(name)["pairs"] for name in list(results) if name.endswith(" check")}
    found: dict[tuple[str, str], list[list[float]]] = {}
    for name, models in results.items():
        for model, figures in models.items():
            found.setdefault((name.split()[0], model), []).append(figures)
    rows = [
        (*key, len(seeds), *(spread(list(each)) for each in zip(*seeds, strict=True))) for key, seeds in found.items()
    ]
    yield from table(["series", "model", "seeds", "macro F1", "accuracy", "minutes"], rows).splitlines()
    yield from (f"{name}: {staleness_line(np.array(pairs))}" for name, pairs in checks.items())


@cache
def _years(name: str) -> dict[int, tuple[Rows, Rows]]:
    """For each year: the rows to train on, and those to score when it is hidden."""
    corpus = CORPORA[name]
    if corpus.source == "cve":
        rows, first = cve_rows(), 2016
    else:
        rows, first = (
            sampled(record.cells for record in read_table(Path(os.environ["TVEC_BENCH_ARXIV"]), ["text"])),
            2014,
        )
    rows = [
        {key: row[key] for key in ("date", "text", "label")} for row in rows if 0 <= int(row["date"][:4]) - first < 5
    ]
    kept = dict(Counter(row["label"] for row in rows).most_common(corpus.labels))
    years = {
        year: [r for r in rows if r["date"].startswith(str(year)) and r["label"] in kept]
        for year in range(first, first + 5)
    }
    return {year: (own[: corpus.rows], own[-corpus.judged :]) for year, own in years.items()}


def _hidden(name: str) -> list[int]:
    return list(_years(name))[-3:]


def _before(name: str, hidden: int) -> Rows:
    return [row for year, (rows, _) in _years(name).items() if year < hidden for row in rows]


def _trained(name: str, seed: int, task: str, rows: Rows, base: str | None = None) -> tuple[Registry, float]:
    registry = Registry(FOLDER / f"{name}-{seed}")
    versions = pipelines.train(
        rows, task=task, registry=registry, training={"seed": seed}, base=base or CORPORA[name].base
    )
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


def _retrained(name: str, seed: int) -> dict[str, Any]:
    done = {
        year: _trained(name, seed, f"before{year}", [row | {"date": str(year - 1)} for row in _before(name, year)])
        for year in _hidden(name)
    }
    return {
        "retrained on all the past": [
            *_scored(name, lambda year: done[year][0].resolve(f"before{year}", year)),
            done[max(done)][1],
        ]
    }


def _analogy(name: str) -> dict[str, Any]:
    """With its default coefficients, and an `lm` vector from the raw text of each year, the hidden one too."""
    registry, _ = _chain(name)
    base = registry.list("topic")[0].origin.parameters["base"]
    _, minutes = _trained(
        name,
        0,
        "lm",
        [row for year, (rows, _) in _years(name).items() if year >= _hidden(name)[0] - 1 for row in rows],
        base=base,
    )

    def moved(year: int) -> Any:
        plan = registry.resolve("topic", year - 1).plan
        shifts = [
            registry.resolve("lm", y).plan.terms[0].model_copy(update={"weight": w})
            for y, w in ((year, 0.2), (year - 1, -0.2))
        ]
        return registry.build(plan.model_copy(update={"terms": (*plan.terms, *shifts)}))

    nearest = _scored(name, lambda year: registry.resolve("topic", year - 1))
    return {"the newest vector": [*nearest, 0], "that, moved by the analogy": [*_scored(name, moved), minutes]}


def _baselines(name: str) -> dict[str, Any]:
    """They get every row of the past, also those that we hold out."""
    registry, _ = _chain(name)
    study, found = registered(backend_of(registry), Query("topic")), dict[str, list[Any]]()
    baselines = Baselines(study)
    for hidden in _hidden(name):
        past = [Sample(rows) for year, (rows, _) in _years(name).items() if year < hidden]
        for model, counts in baselines.counts(past, Sample(_years(name)[hidden][1])).items():
            found.setdefault(model, []).append([score(study.kind, counts.sum(0)), 100 * correct(counts).mean()])
    return {model: [*np.mean(figures, 0).tolist(), 0] for model, figures in found.items()}


def _checked(name: str) -> dict[str, Any]:
    """What `check` makes of each later year's raw text, after each year's training, beside the true accuracy."""
    registry, _ = _chain(name)
    backend, pairs = backend_of(registry), []
    kept = Upkeep.of(backend, Query("topic"), FOLDER / f"{name}-check").splits
    for known, later in combinations(_years(name), 2):
        query, rows = Query.of(task="topic", as_of=known), _years(name)[later][1][:_CHECKED]
        checker = Checker(backend.planner(), query, registered(backend, query), kept)
        (reading,) = checker.check({Period.parse(later): [{"text": row["text"]} for row in rows]}).periods
        true = registry.resolve("topic", later, as_of=known).score(rows).accuracy
        pairs.append([reading.reference, true, *(reading.estimate or ())])
    return {"pairs": pairs}
