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
_NIGHT = 20
_MOST_ROWS = 600
_RUNS = 10


def second_look(work: Path) -> Iterator[str]:
    """Each run has its own stream of rows."""
    rows = rows_by_year("cve")[_YEAR]
    known = rows[:_ROWS]
    to_measure = rows[_ROWS : _ROWS + 1500]
    stream = rows[_ROWS + 1500 :]
    with warnings.catch_warnings(action="ignore", category=RegistryWarning):
        started(known, 0, good := work / "good", "year")
        best = _accuracy(good, to_measure)
        gaps = {}
        for cap in (1500, 1200, 950, 750, 600, 450, 350):
            worse = _copy(good, work / str(cap))
            pipelines.train(known, task="task", registry=worse, promote="always", data={"max_rows": {"train": cap}})
            gaps[worse] = best - _accuracy(worse, to_measure)
        worse = min(gaps, key=lambda folder: abs(gaps[folder] - 8))
        yield f"{gaps[worse]:.1f} points worse, gave way after: {_rows_until_another(worse, stream, work)}"
        lesser = min(gaps, key=lambda folder: abs(gaps[folder] - 4))
        started(known, 0, staged := work / "staged", "year", int(lesser.name))
        with patch.object(Candidate, "verdict", return_value=Verdict("It was unlucky.")):
            pipelines.train(known, task="task", registry=staged, data={"max_rows": {"train": _ROWS}})
        # The gate's own rows would show at once what it was made to overlook, so only the later ones count.
        with patch.object(Candidate, "_held_out", lambda candidate, _: list(candidate.later)):
            yield f"{gaps[lesser]:.1f} points better, went live after: {_rows_until_another(staged, stream, work)}"


def _accuracy(folder: Path, rows: Rows) -> float:
    return Registry(folder).resolve("task", _YEAR).score(rows).accuracy or 0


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
