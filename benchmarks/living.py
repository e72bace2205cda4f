"""CVE played forward from 2012 to 2020 through `update` alone, beside training once on the finished table.

Each call gets only what has just arrived. A tenth of the rows come a year late, and a few come with a wrong label that
is corrected two years on. The state is kept under `.tvec/bench/living`, so an interrupted run goes on where it stopped,
and a second process takes the other half of the work.
"""

import random
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

import pipelines
from benchmarks.harness import HOME, MINILM, cve_rows, shared
from pipelines.series.opening import looking_at
from registry import Registry, RegistryWarning
from registry.api import backend_of
from registry.planning.query import Query
from registry.store.files import read_json, write_json
from registry.values.display import table
from registry.values.documents import digest

FOLDER = HOME / "living"
YEARS = range(2012, 2021)
ROWS = 1000
THIN = {2015: 50, 2018: 200}
JUDGED = 1000
LATE = 0.1
WRONG = 0.03
LATER = 500
"""How many rows of the next year come after training once."""
RENAMES = {2016: {"CWE-79": "cross-site scripting"}, 2019: {"CWE-119": "memory", "CWE-787": "memory"}}
"""Declared before that year's rows arrive. The second is a merge."""
Rows = list[dict[str, str]]


def living(work: Path) -> Iterator[str]:
    """For each step, the served model's accuracy on the next year's rows, before and after. Then both ways' ends."""
    with warnings.catch_warnings(action="ignore", category=RegistryWarning):
        found = shared(FOLDER, {"trained once": _once, "played forward": _forward})
    rows = [
        (s["name"], s["did"], f"{s['before']:.1f}", f"{s['after']:.1f}", f"{s['after'] - s['before']:+.1f}")
        for s in found["played forward"]["steps"]
    ]
    yield from table(["step", "did", "doing nothing", "served", "gain"], rows).splitlines()
    for name, end in found.items():
        yield f"{name}: accuracy {end['accuracy']:.1f}, macro F1 {end['macro_f1']:.1f}, {end['labels']} labels"
        if "later" in end:
            yield f"  after {LATER} rows of the next year: accuracy {end['later']:.1f}"
    yield f"different tables of kept rows among all runs: {len({end['kept'] for end in found.values()})}"


@cache
def _years() -> dict[int, tuple[Rows, Rows]]:
    """For each year: the rows that get labels, and others to judge on."""
    found = defaultdict(list)
    for row in cve_rows():
        found[int(row["date"][:4])].append(row)
    return {year: (rows[: THIN.get(year, ROWS)], rows[-2 * JUDGED :]) for year, rows in found.items()}


def _name(label: str, year: int) -> str:
    return next((names[label] for since, names in RENAMES.items() if since <= year and label in names), label)


def _named(rows: Rows, year: int) -> Rows:
    return [row | {"label": _name(row["label"], year)} for row in rows]


def _arrivals() -> dict[int, Rows]:
    """What each call gets. One more, after the last year, brings what was still on its way."""
    rng = random.Random(0)
    found = defaultdict[int, Rows](list)
    for year in YEARS:
        for row in (rows := _years()[year][0]):
            if (luck := rng.random()) < WRONG:
                found[year].append(row | {"label": rng.choice(rows)["label"]})
            found[min(year + (2 if luck < WRONG else luck < WRONG + LATE), YEARS.stop)].append(row)
    return {year: _named(rows, year) for year, rows in sorted(found.items())}


def _forward() -> dict[str, Any]:
    registry = Registry(FOLDER / "forward")
    path = FOLDER / "progress.json"
    arrivals = _arrivals()
    progress: dict[str, Any] = read_json(path) if path.exists() else {"steps": []}

    def take(name: str, year: int, action: Callable[[], str]) -> None:
        if name in (step["name"] for step in progress["steps"] if "after" in step):
            return
        judged = _years()[min(year + 1, YEARS.stop)][1][-JUDGED:]
        if name not in (step["name"] for step in progress["steps"]):
            progress["steps"].append({"name": name, "before": _accuracy(registry, judged, year)})
            write_json(path, progress)
        progress["steps"][-1] |= {"did": action(), "after": _accuracy(registry, judged, year)}
        write_json(path, progress)

    def update(year: int) -> str:
        report = pipelines.update("weakness", arrivals[year], registry=registry)
        steps = (f"{p.period} {p.action} {p.new}+{p.corrected} {p.status}" for p in report.periods)
        return "; ".join([*steps, *(f"batch {number} held" for number in report.held)])

    def relabel(year: int) -> str:
        return pipelines.relabel("weakness", rename=RENAMES[year], registry=registry).notes()[0]

    if not progress["steps"]:
        pipelines.train(arrivals[YEARS[0]], task="weakness", base=MINILM, registry=registry)
    for year in list(arrivals)[1:]:
        if year in RENAMES:
            take(f"labels of {year}", year, partial(relabel, year))
        take(str(year) if year in YEARS else "stragglers", year, partial(update, year))
    return {"steps": progress["steps"], **_end(registry)}


def _once() -> dict[str, Any]:
    registry = Registry(FOLDER / "once")
    rows = [row for year in YEARS for row in _years()[year][0]]
    pipelines.train(_named(rows, YEARS.stop), task="weakness", base=MINILM, registry=registry)
    end = _end(registry)
    pipelines.update("weakness", _named(_years()[YEARS.stop][0][:LATER], YEARS.stop), registry=registry)
    return end | {"later": _end(registry)["accuracy"]}


def _accuracy(registry: Registry, rows: Sequence[dict[str, str]], year: int) -> float:
    """Answers and labels are both read by their names of that year, so doing nothing is not blamed for a rename."""
    answers = registry.resolve("weakness", rows[0]["date"][:4]).predict([row["text"] for row in rows])
    return float(
        100 * np.mean([_name(a, year) == _name(row["label"], year) for a, row in zip(answers, rows, strict=True)])
    )


def _end(registry: Registry) -> dict[str, Any]:
    found = registry.resolve("weakness", YEARS.stop)
    score = found.score(_named(_years()[YEARS.stop][1], YEARS.stop))
    with looking_at(backend_of(registry), Query("weakness")) as series:
        kept = series.rows().used
    return {
        "accuracy": score.accuracy,
        "macro_f1": score.score,
        "labels": len(found.task.labels if found.task else ()),
        "kept": digest(sorted(kept[["date", "text", "label", "split"]].to_numpy().tolist())),
    }
