"""The resolved model for the three years between two trained ones, beside both ends and the calendar's sum.

Results are kept under `.tvec/bench/interpolation`, so an interrupted run goes on where it stopped. arXiv and Party need
the paths of their corpora, in `TVEC_BENCH_ARXIV` and `TVEC_BENCH_PARTY`.
"""

import warnings
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import pipelines
from benchmarks.harness import HOME, MINILM, corpus_path, shared
from benchmarks.natural import Corpus, years_of
from pipelines.data.samples import Sample
from pipelines.evidence.inputs import registered
from pipelines.scoring.series import Terms, alone
from registry import Registry, RegistryWarning
from registry.api import backend_of
from registry.planning.query import Query
from registry.tasks.bootstrap import Estimate
from registry.values.display import table

FOLDER = HOME / "interpolation"
_CORPORA = (Corpus("party", None, 2000, 600), Corpus("cve", 20, 2000, 600), Corpus("arxiv", 14, 2000, 600))
_PAPERS_RECIPE = {"base": "google-t5/t5-small", "training": {"start": "base", "method": "full"}}


def interpolation(work: Path) -> Iterator[str]:
    """Mean macro F1 over the years between. The gain is the resolved model's over the better end, with its interval."""
    runs = {
        f"{corpus.source}, MiniLM, from {start}": (corpus, {"base": MINILM, "training": {"start": start}})
        for corpus in _CORPORA
        for start in ("previous", "base")
    }
    runs["party, T5-small in full, from base"] = (_CORPORA[0]._replace(rows=4000), _PAPERS_RECIPE)
    possible = {name: run for name, run in runs.items() if run[0].source == "cve" or corpus_path(run[0].source)}
    with warnings.catch_warnings(action="ignore", category=RegistryWarning):
        results = shared(FOLDER, {name: partial(_gap, name, *run) for name, run in possible.items()})
    header = ["series", *next(iter(results.values()))]
    yield from table(header, [(name, *found.values()) for name, found in results.items()]).splitlines()


def _gap(name: str, corpus: Corpus, settings: dict[str, Any]) -> dict[str, Any]:
    years = years_of(corpus)
    first, *between, last = years
    registry = Registry(FOLDER / name.replace(", ", "-"))
    pipelines.train([*years[first][0], *years[last][0]], task="topic", registry=registry, promote="always", **settings)
    study = registered(backend_of(registry), Query("topic"))
    resolved = [registry.resolve("topic", year).plan.terms for year in between]
    models: dict[str, Sequence[Terms]] = {
        "earlier": [alone(study.vectors[0])] * len(between),
        "later": [alone(study.vectors[-1])] * len(between),
        "calendar": [registry.resolve("topic", year, method="interpolate").plan.terms for year in between],
        "resolved": resolved,
    }
    samples = [Sample(years[year][1]) for year in between]
    means = {model: np.mean(study.draws(zip(terms, samples, strict=True)), axis=0) for model, terms in models.items()}
    gain = Estimate.of(means["resolved"] - max(means["earlier"], means["later"], key=lambda draws: draws[0]))
    weights = [sum(term.weight for term in terms if term.period == str(last)) for terms in resolved]
    scores = {model: f"{draws[0]:.1f}" for model, draws in means.items()}
    return scores | {"gain": str(gain), "weights of the later": " ".join(f"{weight:g}" for weight in weights)}
