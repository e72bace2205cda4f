"""How many rows it takes to overturn the gate: for a worse version that got past it, and a better one that did not.

The two versions are of one period of CVE, and the worse has learnt from fewer rows. Nothing is trained after them, so
only the second look can change what is live.
"""

import random
import shutil
import warnings
from collections.abc import Iterator
from pathlib import Path
from unittest.mock import patch

import pipelines
from benchmarks.year import Rows, rows_by_year, started
from pipelines.series.gate.candidate import Candidate
from pipelines.series.gate.comparing import Verdict
from pipelines.series.opened import OpenSeries
from registry import Registry, RegistryWarning

_YEAR = 2016
_ROWS = 2500
_CAPS = (600, 500, 400, 300, 200)
_NIGHT = 20
_MOST_ROWS = 600
_RUNS = 10


def second_look(work: Path) -> Iterator[str]:
    """Each run draws its own stream from the rows on which the two versions' gap is measured."""
    rows = rows_by_year("cve")[_YEAR]
    known = rows[:_ROWS]
    stream = rows[_ROWS:]
    with warnings.catch_warnings(action="ignore", category=RegistryWarning):
        started(known, 0, work / "good", "year")
        worse = {}
        staged = {}
        for cap in _CAPS:
            folder = _copy(work / "good", work / f"worse-{cap}")
            pipelines.train(known, task="task", registry=folder, promote="always", data={"max_rows": {"train": cap}})
            worse[-_gain(folder, stream)] = folder
            started(known, 0, folder := work / f"staged-{cap}", "year", cap)
            with patch.object(Candidate, "verdict", return_value=Verdict("It was unlucky.")):
                pipelines.train(known, task="task", registry=folder, data={"max_rows": {"train": _ROWS}})
            staged[_gain(folder, stream)] = folder
        gap = min(worse, key=lambda points: abs(points - 8))
        yield f"{gap:.1f} points worse, gave way after: {_rows_until_another(worse[gap], stream, work)}"
        gap = min(staged, key=lambda points: abs(points - 4))
        # The gate's own rows would show at once what it was made to overlook, so only the later ones count.
        with patch.object(Candidate, "_held_out", lambda candidate, _: list(candidate.later)):
            yield f"{gap:.1f} points better, went live after: {_rows_until_another(staged[gap], stream, work)}"


def _gain(folder: Path, rows: Rows) -> float:
    """The second version's accuracy, less the first's."""
    first, second = (Registry(folder).resolve(f"task, {_YEAR}@{n}").score(rows).accuracy or 0 for n in (1, 2))
    return second - first


def _copy(source: Path, target: Path) -> Path:
    for suffix in ("", "-rows"):
        shutil.rmtree(f"{target}{suffix}", ignore_errors=True)
        shutil.copytree(f"{source}{suffix}", f"{target}{suffix}")
    return target


def _rows_until_another(source: Path, stream: Rows, work: Path) -> list[int | None]:
    found = []
    with patch.object(OpenSeries, "least_changes", return_value=len(stream)):
        for run in range(_RUNS):
            folder = _copy(source, work / "run")
            rows = random.Random(run).sample(stream, _MOST_ROWS)
            ends = range(_NIGHT, _MOST_ROWS + 1, _NIGHT)
            reports = ((end, pipelines.update("task", rows[end - _NIGHT : end], registry=folder)) for end in ends)
            found.append(next((end for end, report in reports if report.promoted), None))
    return found
