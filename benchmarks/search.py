"""Replay the product's search on recorded sweeps: `python -m benchmarks.search SWEEPS.csv --json`."""

import statistics
from collections import defaultdict
from pathlib import Path

import numpy as np
import typer

from pipelines.experiments.analogy import STALE
from pipelines.experiments.score_tables import parse_number
from pipelines.scoring.search import search
from registry.cli.shell import Printed, command, run
from registry.data.tables.cells import cell_text, column_key
from registry.data.tables.read import read_table
from registry.errors import InputError, some, warn
from registry.values.labels import label_key

_POINT = ("a1", "a2", "a3")
_SWEEP = ("model", "task", "source_period", "target_period")


def main(file: Path, budget: int = 24) -> Printed:
    """Print the share of each sweep's best score that the search reaches. Higher scores are better."""
    sweeps: dict[tuple[str, ...], dict[tuple[float, ...], float]] = defaultdict(dict)
    for record in read_table(file, [*_POINT, "score"]):
        row = {column_key(name): value for name, value in record.cells.items()}
        *point, score = (parse_number(row.get(name)) for name in (*_POINT, "score"))
        if record.fault:
            raise InputError(f"Line {record.line} of {file} has {record.fault}.")
        if not np.isnan([*point, score]).any():
            sweeps[tuple(label_key(cell_text(row.get(name))) for name in _SWEEP)][tuple(point)] = score
    # A total, or a mistyped name, would count as a sweep that the search always wins.
    if strays := [name for name, sweep in sweeps.items() if len(sweep) == 1]:
        warn(f"Sweeps of one row are left out: {some(strays)}.")
        for name in strays:
            del sweeps[name]
    if not sweeps or min(max(sweep.values()) for sweep in sweeps.values()) <= 0:
        raise InputError(f"{file} needs sweeps whose best scores are above zero.")
    shares = []
    for sweep in sweeps.values():
        points = np.array(sorted(sweep))
        scores = [sweep[point] for point in sorted(sweep)]
        start = int(np.abs(points - STALE).sum(1).argmin())
        shares.append(max(search(points, start, scores.__getitem__, budget).values()) / max(scores))
    found = {"sweeps": len(shares), "budget": budget, "mean": statistics.mean(shares), "worst": min(shares)}
    return Printed(found, "{sweeps} sweeps, {budget} evaluations: mean {mean:.4f}, worst {worst:.4f}".format(**found))


if __name__ == "__main__":
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
    app.command()(command(main))
    run(app)
