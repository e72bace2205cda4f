"""The paper's Figure 5, on a task that drifts: the years between two vectors, at each weight between them.

It needs the path of the press releases in `TVEC_BENCH_PARTY`, and draws `docs/interpolation.png`.
"""

import warnings
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import pipelines
from benchmarks.harness import HOME, MINILM, corpus_path, corpus_rows, shared
from registry import Registry, RegistryWarning
from registry.values.display import table

FOLDER = HOME / "figure"
FIGURE = Path(__file__).parents[1] / "docs/interpolation.png"
FIRST = 2021
LAST = 2025
WEIGHTS = [step / 8 for step in range(9)]
"""Those of the last year's vector."""
_TRAINED_ROWS = 3000
_SCORED_ROWS = 2000
_TITLES = {"previous": f"{LAST} goes on from {FIRST} (our default)", "base": "Both start from the base (the paper)"}


def figure(work: Path) -> Iterator[str]:
    """Macro F1 of each year between the two, for vectors that are chained and for ones that are not."""
    if not corpus_path("party"):
        yield "TVEC_BENCH_PARTY is not set."
        return
    with warnings.catch_warnings(action="ignore", category=RegistryWarning):
        sweeps = shared(FOLDER, {start: partial(_sweep, start) for start in _TITLES})
    rows = [
        (start, year, *(f"{score:.1f}" for score in scores))
        for start, years in sweeps.items()
        for year, scores in years.items()
    ]
    yield from table(["start", "year", *WEIGHTS], rows).splitlines()
    _draw(sweeps)


def _sweep(start: str) -> dict[str, Any]:
    rows = corpus_rows("party")
    years = {year: [row for row in rows if row["date"].startswith(str(year))] for year in range(FIRST, LAST + 1)}
    registry = Registry(FOLDER / start)
    ends = years[FIRST][:_TRAINED_ROWS] + years[LAST][:_TRAINED_ROWS]
    pipelines.train(ends, task="party", base=MINILM, registry=registry, training={"start": start}, promote="always")
    plan = registry.resolve("party", FIRST + 1, method="interpolate").plan
    scores: dict[str, list[float]] = {str(year): [] for year in range(FIRST + 1, LAST)}
    for weight in WEIGHTS:
        shares = {str(FIRST): 1 - weight, str(LAST): weight}
        terms = tuple(term.model_copy(update={"weight": shares[term.period]}) for term in plan.terms)
        model = registry.build(plan.model_copy(update={"terms": terms}))
        for year, found in scores.items():
            found.append(model.score(years[int(year)][:_SCORED_ROWS]).score)
    return scores


def _draw(sweeps: Mapping[str, Mapping[str, list[float]]]) -> None:
    from matplotlib.figure import Figure

    drawing = Figure(figsize=(8, 3.2), dpi=100, layout="constrained")
    panels = drawing.subplots(1, len(sweeps), sharey=True, squeeze=False)[0]
    for axes, (start, years) in zip(panels, sweeps.items(), strict=True):
        for year, scores in years.items():
            (line,) = axes.plot(WEIGHTS, scores, label=year)
            by_the_calendar = (int(year) - FIRST) / (LAST - FIRST)
            axes.plot(by_the_calendar, scores[WEIGHTS.index(by_the_calendar)], "o", color=line.get_color())
        axes.set(title=_TITLES[start], xlabel=f"weight of {LAST}; the rest is {FIRST}'s")
    panels[0].set_ylabel("macro F1")
    panels[0].legend(title="tested on", frameon=False)
    drawing.savefig(FIGURE)
